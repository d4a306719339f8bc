"""Sound tokenizers that shardmill does not read, and what to use in their place."""

import re
from pathlib import Path

from prep.core.errors import UsageError

# The same vocabularies as a tokenizer.json on the Hub.
_TIKTOKEN_ENCODINGS = {
    "r50k_base": "openai-community/gpt2",
    "p50k_base": "Xenova/text-davinci-003",
    "p50k_edit": "Xenova/text-davinci-003",
    "cl100k_base": "Xenova/gpt-4",
    "o200k_base": "Xenova/gpt-4o",
    "o200k_harmony": "openai/gpt-oss-20b",
}
_RANKS = re.compile(rb"([A-Za-z0-9+/]+=* \d+\r?\n){2}")
_TEKKEN = re.compile(rb'"token_bytes"\s*:\s*"')


def check_name(name: str) -> None:
    if repository := _TIKTOKEN_ENCODINGS.get(name):
        raise UsageError(
            f"{name} is a tiktoken encoding, and shardmill does not read those. The Hub has its "
            f"vocabulary as a tokenizer.json: use --tokenizer {repository}."
        )


def check_format(path: Path, data: bytes, given: str) -> None:
    if data.startswith(b"version https://git-lfs"):
        raise UsageError(f"{path} is a Git LFS pointer, not a tokenizer. Run `git lfs pull`.")
    if _RANKS.match(data):
        repository = _TIKTOKEN_ENCODINGS.get(path.stem)
        instead = (
            f"--tokenizer {repository}" if repository else "the model's Hub id or tokenizer.json"
        )
        raise UsageError(
            f"{path} is a tiktoken rank file. It lacks the rule that splits text and the special "
            f"tokens, so shardmill cannot use it. Give {instead} instead."
        )
    if _TEKKEN.search(data, endpos=1 << 20):
        raise UsageError(
            f"{path} is in Mistral's tekken format, which shardmill does not read. Give the "
            "model's tokenizer.json if it has one. Or convert it once, and give the new folder:\n"
            + conversion_command(given, ", bos_token='<s>', eos_token='</s>'")
        )


def conversion_command(name: str, options: str = "") -> str:
    source = str(Path(name).parent) if Path(name).is_file() else name
    return (
        f"  transformers.AutoTokenizer.from_pretrained({source!r}{options})"
        ".save_pretrained('converted')"
    )

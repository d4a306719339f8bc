"""From a tokenizer's name to its files: a file, a folder or a Hub repository."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from prep.core.errors import UsageError
from prep.tokenization import hub
from prep.tokenization.chat import TEMPLATE_FILES
from prep.tokenization.markers import decoder_from_file
from prep.tokenization.tokenizer import CONFIG, DEFINITION, MODEL

# In each list, an earlier file takes precedence over a later one.
VOCABULARIES = (DEFINITION, "tokenizer.model", "spiece.model", "sentencepiece.bpe.model")
CONFIGS = (CONFIG, "special_tokens_map.json", "config.json")
_ADDED_TOKENS = "added_tokens.json"
_TEKKEN = "tekken.json"  # Looked for only so that the refusal can name its format.

_ACCEPTED = 'a Hub id, a folder, a tokenizer.json, a SentencePiece .model, or "bytes"'


@dataclass(frozen=True)
class TokenizerFiles:
    name: str  # Goes into the manifest, so it never holds a local folder's path.
    path: Path  # A tokenizer.json or a SentencePiece model.
    config: dict[str, Any] = field(default_factory=dict)  # Its configuration files, merged.
    folder: Path | None = None  # Where those are.


def is_hub_id(name: str) -> bool:
    path = Path(name)
    is_path = path.is_absolute() or path.exists() or path.suffix in (".json", ".model")
    return name != "bytes" and not is_path


def locate(name: str, revision: str | None, with_template: bool = False) -> TokenizerFiles:
    path = Path(name)
    if is_hub_id(name):
        _check_name(name)
        templates = list(TEMPLATE_FILES.values()) if with_template else []
        configs = (*CONFIGS, _ADDED_TOKENS, *templates)
        # Without the template's file, a chat model would be taken for a base model.
        folder = hub.snapshot(name, revision, (*VOCABULARIES, _TEKKEN), configs, templates[:1])
        return _in_folder(folder, name, name)
    if revision:
        raise UsageError(f"tokenizer.revision is for Hub ids, and {name} is a path. Remove it.")
    if path.is_dir():
        return _in_folder(path, path.absolute().name, name)
    if not path.exists():
        raise UsageError(f"Tokenizer {name} does not exist. Give {_ACCEPTED}.")
    # If the file has another name, the config files beside it may belong to another tokenizer.
    if path.name not in (DEFINITION, MODEL):
        return TokenizerFiles(path.name, path)
    return TokenizerFiles(path.name, path, _merged_config(path.parent), path.parent)


def read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read the tokenizer file {path}: {error.strerror}.") from error


def _in_folder(folder: Path, name: str, given: str) -> TokenizerFiles:
    config = _merged_config(folder)
    if _needs_remote_code(config):
        raise UsageError(
            f"Tokenizer {given} needs remote code (auto_map in its configuration), which "
            "shardmill never runs. If you trust that code, convert the tokenizer once:\n"
            f"{conversion_command(given, ', trust_remote_code=True')}\n"
            "Then give the path of the tokenizer.json or .model file in converted/, after "
            "checking that this file alone gives the ids you expect."
        )
    candidates = [folder / file for file in (MODEL, *VOCABULARIES, _TEKKEN)]
    for path in (*candidates, *sorted(folder.glob("*.tiktoken"))):
        if path.is_file():
            return TokenizerFiles(name, path, config, folder)
    raise UsageError(
        f"Tokenizer {given} has no tokenizer.json and no SentencePiece model. If it is in an "
        f"older format, convert it once and give the new folder:\n{conversion_command(given)}"
    )


def _needs_remote_code(config: dict[str, Any]) -> bool:
    classes = config.get("auto_map") or {}
    return isinstance(classes, list) or "AutoTokenizer" in classes


def _merged_config(folder: Path) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for path in (folder / file for file in reversed(CONFIGS)):
        if path.is_file():
            config = _read_json_object(path)
            merged |= {key: value for key, value in config.items() if value is not None}
    if "added_tokens_decoder" not in merged and (path := folder / _ADDED_TOKENS).is_file():
        merged["added_tokens_decoder"] = decoder_from_file(_read_json_object(path), merged)
    return merged


def _read_json_object(path: Path) -> dict[str, Any]:
    # The standard library, since a config.json may hold Infinity.
    try:
        return dict(json.loads(read(path)))
    except (ValueError, TypeError) as error:
        raise UsageError(f"{path} is not a JSON object ({error}). Repair or remove it.") from error


# Sound tokenizers that shardmill does not read, and what to use in their place.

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
_TEKKEN_TOKEN = re.compile(rb'"token_bytes"\s*:\s*"')


def _check_name(name: str) -> None:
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
    if _TEKKEN_TOKEN.search(data, endpos=1 << 20):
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

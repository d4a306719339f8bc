"""From a tokenizer's name to its files: a file, a folder or a Hub repository."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from prep.errors import UsageError
from prep.tokenization import hub
from prep.tokenization.tokenizer import CONFIG, DEFINITION, MODEL

# Both in order of precedence.
VOCABULARIES = (DEFINITION, "tokenizer.model", "spiece.model", "sentencepiece.bpe.model")
CONFIGS = (CONFIG, "special_tokens_map.json", "config.json")

_KINDS = 'a Hub id, a folder, a tokenizer.json, a SentencePiece .model, or "bytes"'


@dataclass(frozen=True)
class Located:
    name: str  # For the manifest, so never a local directory.
    path: Path  # A tokenizer.json or a SentencePiece model.
    config: dict[str, Any] = field(default_factory=dict)  # Its configuration files, merged.


def locate(name: str, revision: str | None) -> Located:
    path = Path(name)
    if not (path.is_absolute() or path.exists() or path.suffix in (".json", ".model")):
        return _in_folder(hub.snapshot(name, revision, VOCABULARIES, CONFIGS), name, name)
    if revision:
        raise UsageError(f"tokenizer.revision is for Hub ids, and {name} is a path. Remove it.")
    if path.is_dir():
        return _in_folder(path, path.absolute().name, name)
    if not path.exists():
        raise UsageError(f"Tokenizer {name} does not exist. Give {_KINDS}.")
    # Configuration beside a file of any other name may well belong to something else.
    configured = path.name in (DEFINITION, MODEL)
    return Located(path.name, path, _config(path.parent) if configured else {})


def read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read the tokenizer file {path}: {error.strerror}.") from error


def _in_folder(folder: Path, name: str, given: str) -> Located:
    config = _config(folder)
    if _needs_remote_code(config):
        raise UsageError(
            f"Tokenizer {given} needs remote code (auto_map in its configuration), which "
            "shardmill never runs. If you trust that code, convert the tokenizer once:\n"
            f"{_conversion(given, ', trust_remote_code=True')}\n"
            "Then give the path of the tokenizer.json or .model file in converted/, after "
            "checking that this file alone gives the ids you expect."
        )
    for path in (folder / file for file in (MODEL, *VOCABULARIES)):
        if path.is_file():
            return Located(name, path, config)
    raise UsageError(
        f"Tokenizer {given} has no tokenizer.json and no SentencePiece model. If it is in an "
        f"older format, convert it once and give the new folder:\n{_conversion(given)}"
    )


def _needs_remote_code(config: dict[str, Any]) -> bool:
    classes = config.get("auto_map") or {}
    return isinstance(classes, list) or "AutoTokenizer" in classes


def _conversion(name: str, options: str = "") -> str:
    return (
        f"  transformers.AutoTokenizer.from_pretrained({name!r}{options})"
        ".save_pretrained('converted')"
    )


def _config(folder: Path) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for path in (folder / file for file in reversed(CONFIGS)):
        if path.is_file():
            merged |= {key: value for key, value in _table(path).items() if value is not None}
    return merged


def _table(path: Path) -> dict[str, Any]:
    # The standard library, since a config.json may hold Infinity.
    try:
        return dict(json.loads(read(path)))
    except (ValueError, TypeError) as error:
        raise UsageError(f"{path} is not a JSON object ({error}). Repair or remove it.") from error

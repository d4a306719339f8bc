"""What the trainer reads from a tokenizer's folder. The files are JSON, so it needs no library."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from prep.dataset import Dataset
from trainer.run.datasets import DatasetRef
from trainer.run.folder import unreadable


def only_adds_tokens(before: Path, after: Path) -> bool:
    """Whether the tokenizer in `after` has all the tokens of that in `before`, at the same ids."""
    old, new = _vocabulary(before), _vocabulary(after)
    return bool(old) and old.items() <= new.items()


def chat_template(folder: Path) -> str | None:
    """Its text. If there are several, as for tools, their JSON."""
    found = _read(folder / "tokenizer_config.json").get("chat_template")
    return json.dumps(found) if isinstance(found, list) else found


def dataset_for_saving(datasets: Sequence[DatasetRef]) -> Dataset:
    """The one whose tokenizer is saved with the model. One of conversations has the template."""
    opened = [ref.open() for ref in datasets]
    return next((dataset for dataset in opened if dataset.manifest.masked), opened[0])


def _vocabulary(folder: Path) -> dict[int, str]:
    definition = _read(folder / "tokenizer.json")
    vocab = definition.get("model", {}).get("vocab", {})
    if isinstance(vocab, list):  # A unigram model lists each token with its score.
        vocab = {token: number for number, (token, _) in enumerate(vocab)}
    added = {token["content"]: token["id"] for token in definition.get("added_tokens", ())}
    return {number: token for token, number in (added | vocab).items()}


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (OSError, ValueError, TypeError) as error:
        raise unreadable(path, error) from error

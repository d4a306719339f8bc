"""What the trainer reads from a tokenizer's folder. The files are JSON, so it needs no library."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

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


def template_bos(folder: Path) -> int | None:
    """The id of BOS, if the chat template prints it. A dataset of conversations records none."""
    if "bos_token" not in (chat_template(folder) or ""):
        return None
    bos = _read(folder / "tokenizer_config.json").get("bos_token")
    return next((number for number, token in _vocabulary(folder).items() if token == bos), None)


def dataset_for_saving(datasets: Sequence[DatasetRef]) -> Dataset:
    """The one whose tokenizer is saved with the model. One of conversations has the template."""
    opened = [ref.open() for ref in datasets]
    return next((dataset for dataset in opened if dataset.manifest.masked), opened[0])


def files_for_saving(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """A dataset's tokenizer, with a configuration that says which markers it adds to a prompt.

    transformers goes by the template in tokenizer.json, but llama.cpp would guess. A dataset's own
    files cannot gain these keys, since they are part of its version.
    """
    if "tokenizer_config.json" not in files:
        return dict(files)
    adds_bos = bool(json.loads(files["tokenizer.json"]).get("post_processor"))
    config = json.loads(files["tokenizer_config.json"])
    config |= {"add_bos_token": adds_bos, "add_eos_token": False}
    text = json.dumps(config, indent=2, sort_keys=True) + "\n"
    return {**files, "tokenizer_config.json": text.encode()}


@cache
def token_bytes(folder: Path) -> NDArray[np.int64]:
    """The bytes of text that each id stands for. A special token stands for none."""
    definition, vocabulary = _read(folder / "tokenizer.json"), _vocabulary(folder)
    by_byte = "ByteLevel" in json.dumps(
        [definition.get("pre_tokenizer"), definition.get("decoder")]
    )
    sizes = np.zeros(max(vocabulary) + 1, np.int64)
    for number, token in vocabulary.items():
        text = re.sub(r"\A<0x\w\w>\Z|▁", " ", token)  # SentencePiece's bytes, and its space.
        sizes[number] = len(token) if by_byte else len(text.encode())
    for added in definition.get("added_tokens", ()):
        sizes[added["id"]] = 0 if added["special"] else len(added["content"].encode())
    return sizes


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

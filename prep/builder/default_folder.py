"""Keeps two inputs with one name, such as en/train.jsonl and de/train.jsonl, out of one folder."""

import os

import numpy as np

from prep.core.errors import UsageError
from prep.core.printable import one_line
from prep.dataset.index import DOCS
from prep.dataset.manifest import Manifest
from prep.dataset.versions import read_optional
from prep.recipe.loading import NamedAfterInput, Recipe
from prep.store import Store

_FILE = "input.txt"
_COMMON_NAMES = ("train", "data", "corpus", "dataset", "input", "text")


def check_input(recipe: Recipe, store: Store) -> None:
    """An input that is no longer where it was is taken to have moved."""
    if isinstance(recipe, NamedAfterInput) and not recipe.out_is_given:
        last = _recorded(store) or recipe.input
        if last != recipe.input and (not os.path.isabs(last) or os.path.exists(last)):
            raise _taken(recipe, f"was built from {one_line(last)}")


def record_input(recipe: Recipe, store: Store, current: Manifest | None, new: Manifest) -> None:
    if not isinstance(recipe, NamedAfterInput) or (last := _recorded(store)) == recipe.input:
        return
    # Earlier releases left no record, so the documents are all there is to go by.
    in_doubt = not (last or recipe.out_is_given) and os.path.basename(recipe.out) in _COMMON_NAMES
    if in_doubt and current:
        before, now = _first_documents(current, store), _first_documents(new, store)
        if len(before & now) < min(len(before), len(now)) / 10:
            raise _taken(recipe, "holds other documents")
    store.put(_FILE, os.fsencode(recipe.input))


def _recorded(store: Store) -> str:
    return os.fsdecode(read_optional(store, _FILE) or b"")


def _first_documents(manifest: Manifest, store: Store) -> set[int]:
    data = store.read(manifest.splits["train"].shards[0].docs) or b""
    return set(np.frombuffer(data, DOCS, len(data) // DOCS.itemsize)["hash"][:, 0].tolist())


def _taken(recipe: NamedAfterInput, why: str) -> UsageError:
    return UsageError(
        f"{one_line(recipe.out)} {why}. Give {one_line(recipe.input)} a folder of its own with "
        "--out. To replace that dataset instead, give its folder to --out once."
    )

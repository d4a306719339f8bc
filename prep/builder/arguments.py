"""What `prep.build` was given: paths or data, and a tokenizer's name or a loaded one."""

import glob
import logging
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

from prep.core.errors import UsageError
from prep.core.formats import has_corpus_suffix
from prep.core.printable import one_line, some_of
from prep.readers.in_memory import is_instance, is_table
from prep.recipe.loading import Recipe, is_recipe, recipe_for_data
from prep.recipe.mix import MixRecipe, load_any_recipe
from prep.sources.split_names import VALIDATION_NAMES
from prep.store import is_url

log = logging.getLogger(__name__)

_SAMPLE = 100
_PROSE = re.compile(r"\n|([^\s/]+ +){3}[^/]+\Z")  # Several lines, or four words at its end.
_FOR_TEXTS = 'If these are texts and not paths, give them as records: [{"text": ...}, ...].'


def recipe_for(source: Any, overrides: Mapping[str, Any]) -> Recipe | MixRecipe:
    given = _paths_or_data(source)
    if not isinstance(given, list):
        with_val = overrides.get("source.val_fraction") is None
        return recipe_for_data(_splits_of(given, with_val), overrides)
    if len(given) > 1:
        for path in filter(_is_missing, given):
            raise UsageError(f"{one_line(path[:200])} does not exist.\n{_FOR_TEXTS}")
    return load_any_recipe(given, overrides)


def _is_missing(path: str) -> bool:
    path = os.path.expanduser(path)
    exists = os.path.lexists(path) or os.path.isdir(path.rpartition("@")[0])
    return not (exists or is_url(path) or is_recipe(path) or glob.has_magic(path))


def _paths_or_data(source: Any) -> list[str] | Any:
    """A list of paths as one of `str`. Any other result is data, and never a list."""
    if isinstance(source, str | os.PathLike):
        return [os.fspath(source)]
    if hasattr(source, "manifest") and hasattr(source, "store"):  # From `prep.open_dataset`.
        location = source.store.location
        folder = location.with_credentials().removesuffix(location.query)
        return [f"{folder}@{source.version}{location.query}"]
    if isinstance(source, Mapping) or is_table(source) or _is_from_datasets(source):
        return source
    if isinstance(source, bytes) or not isinstance(source, Iterable):
        raise UsageError(
            f"Cannot build from a {type(source).__name__}. Give a recipe, paths, a Dataset, a "
            "DataFrame, an Arrow table, or an iterable of records or texts."
        )
    items = iter(source)
    start = list(islice(items, _SAMPLE))
    items, is_list = chain(start, items), isinstance(source, list | tuple)
    if start and all(isinstance(item, str | os.PathLike) for item in start):
        has_paths = any(isinstance(item, os.PathLike) for item in start)
        are_paths = has_paths or sum(map(_is_like_path, start)) >= len(start) / 2
        if are_paths or (is_list and not _are_texts(start)):
            return list(map(os.fspath, items))
    if isinstance(source, set | frozenset):
        raise UsageError("A set has another order in every run. Give sorted(...) of it.")
    return items


def _is_from_datasets(source: Any) -> bool:
    return any(is_instance(source, "datasets", name) for name in ("Dataset", "IterableDataset"))


def _is_like_path(text: str) -> bool:
    if "\n" in text or "\0" in text:
        return False
    is_named = has_corpus_suffix(text) and not _PROSE.search(text)
    return is_named or ("/" in text and " " not in text) or os.path.exists(text)


def _are_texts(strings: list[str]) -> bool:
    """A list of strings names paths, unless it plainly cannot. A typo must not become a corpus."""
    return sum(bool(_PROSE.search(text)) and not _is_like_path(text) for text in strings) > 1


def _splits_of(data: Any, with_val: bool) -> dict[str, Any]:
    """As in a folder: a `DatasetDict` gives its train and validation splits, and no other."""
    if not isinstance(data, Mapping):
        return {"train": data}
    if "train" not in data:
        raise UsageError(
            f'The data has no split "train" (found: {some_of(list(map(str, data))) or "none"}). '
            "Give the one to train on, as in data[NAME]. For a dict of columns, give "
            "pyarrow.table(data)."
        )
    val = [name for name in VALIDATION_NAMES if with_val and name in data][:1]
    if left_out := [str(name) for name in data if name not in ("train", *val)]:
        log.info("Of the data's splits, these are not read: %s.", some_of(left_out))
    splits = {"train": data["train"]} | ({"val": data[val[0]]} if val else {})
    for name, each in splits.items():
        if not isinstance(each, Iterator) and isinstance(_paths_or_data(each), list):
            raise UsageError(
                f"The data's split {name} must hold records. To read files, give their paths as "
                f"the source, and as source.val. {_FOR_TEXTS}"
            )
    return splits


@contextmanager
def tokenizer_name(tokenizer: Any) -> Iterator[str]:
    """A loaded tokenizer is saved to a folder, which lasts until the block ends."""
    if isinstance(tokenizer, str | os.PathLike):
        yield os.fspath(tokenizer)
        return
    with tempfile.TemporaryDirectory(prefix="shardmill-") as temporary:
        # The folder's name becomes the tokenizer's name in the manifest.
        name = Path(getattr(tokenizer, "name_or_path", "")).name.strip(".") or "tokenizer"
        (folder := Path(temporary, name)).mkdir()
        if hasattr(tokenizer, "save_pretrained"):
            tokenizer.save_pretrained(folder)
        elif hasattr(tokenizer, "to_str"):
            (folder / "tokenizer.json").write_text(tokenizer.to_str(), encoding="utf-8")
        elif hasattr(tokenizer, "serialized_model_proto"):
            (folder / "tokenizer.model").write_bytes(tokenizer.serialized_model_proto())
        else:
            raise UsageError(
                f"A {type(tokenizer).__name__} cannot be saved as a tokenizer. Give a Hub id, a "
                "path, or an object from transformers, tokenizers or sentencepiece."
            )
        yield str(folder)

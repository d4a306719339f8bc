"""What `prep.build` was given: paths or data, and a tokenizer's name or a loaded one."""

import glob
import io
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
from prep.core.printable import one_line, some_of
from prep.readers.in_memory import is_instance, is_table
from prep.recipe.loading import Recipe, is_recipe, recipe_for_data
from prep.recipe.mix import MixRecipe, load_any_recipe
from prep.sources.split_names import VALIDATION_NAMES
from prep.store import is_url

log = logging.getLogger(__name__)

_SAMPLE = 100
_PROSE = re.compile(r"\n|([^\s/]+ +){3}[^/]+\Z|[^/]{256}")  # Lines, four words, or too long.
# It starts as a path or a URL does, has a slash and no space, or ends in a suffix or a slash.
_LIKE_PATH = re.compile(r"^[~.]*/|^\w+://|^[^\s/]*/\S*$|\.[A-Za-z]\w{0,7}$|/$")
_FOR_TEXTS = 'If these are texts and not paths, give them as records: [{"text": ...}, ...].'


def recipe_for(source: Any, overrides: Mapping[str, Any]) -> Recipe | MixRecipe:
    given = _paths_or_data(source)
    if not isinstance(given, list):
        with_val = overrides.get("source.val_fraction") is None
        return recipe_for_data(_splits_of(given, with_val), overrides)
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
    if is_instance(source, "pandas", "Series"):  # It may be a table's column of paths.
        names = [each for each in source.head(_SAMPLE) if isinstance(each, str)]
        is_of_paths = sum(map(_is_like_path, names)) > len(names) / 2
        return _paths_or_data(list(source)) if is_of_paths else source
    if isinstance(source, Mapping) or is_table(source) or _is_from_datasets(source):
        return source
    if isinstance(source, io.IOBase):  # Its lines may be JSON or CSV, and would pass for texts.
        raise UsageError("Cannot build from an open file. Give its path, or its records.")
    if isinstance(source, bytes) or not isinstance(source, Iterable):
        raise UsageError(
            f"Cannot build from a {type(source).__name__}. Give a recipe, paths, a Dataset, a "
            "DataFrame, an Arrow table, or an iterable of records or texts."
        )
    items = iter(source)
    start = list(islice(items, _SAMPLE))
    items = chain(start, items)
    strings = [item for item in start if isinstance(item, str | os.PathLike)]
    gaps = sum(item is None or isinstance(item, float) for item in start)  # pandas has NaN.
    if strings and len(strings) + gaps == len(start) and not _are_texts(strings):
        # Only these are checked, since `items` may have no end. A single one may be a Hub id.
        for path in filter(_is_missing, map(_as_path, start)) if len(start) > 1 else ():
            raise UsageError(f"{one_line(path[:200])} does not exist.\n{_FOR_TEXTS}")
        return list(map(_as_path, items))
    if isinstance(source, set | frozenset):
        raise UsageError("A set has another order in every run. Give sorted(...) of it.")
    return items


def _as_path(item: object) -> str:
    return os.fspath(item) if isinstance(item, os.PathLike) else str(item)


def _is_from_datasets(source: Any) -> bool:
    return any(is_instance(source, "datasets", name) for name in ("Dataset", "IterableDataset"))


def _is_like_path(text: str) -> bool:
    text = text.strip()
    is_one_line = "\n" not in text and "\0" not in text
    return is_one_line and bool(_LIKE_PATH.search(text) or os.path.exists(text))


def _are_texts(strings: list[Any]) -> bool:
    """Strings name paths, unless they plainly cannot. A typo must not become a corpus."""
    if not all(isinstance(each, str) for each in strings):
        return False
    others = [each for each in strings if not _is_like_path(each)]
    prose = sum(bool(_PROSE.search(each.strip()[-1000:])) for each in others)
    return prose > max(1, len(strings) - len(others))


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
    splits = {name: _paths_or_data(each) for name, each in splits.items()}
    for name, each in splits.items():
        if isinstance(each, list):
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

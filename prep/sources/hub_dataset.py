"""The splits of `source.hub`, from the Hub or from a local copy.

The dataset's card gives the config: its files, and how to read them. `datasets` then decides which
files belong to which split, as it does for `load_dataset`. It is shown a folder of empty files with
the repository's names, so that it needs no network, and a clone resolves exactly as the Hub does.
"""

import csv
import json
import logging
import os
import posixpath
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from prep.core.errors import DataError, TryLater, UsageError
from prep.core.user_cache import memoized
from prep.recipe.settings import SourceSettings
from prep.sources import local, paths, remote
from prep.sources.file import Listing, SourceFile
from prep.sources.folders import FileFilter
from prep.sources.split_names import FRONT_MATTER, VALIDATION_NAMES
from prep.store import FileInfo
from prep.store.hub import Hub, NoSuchDataset

log = logging.getLogger(__name__)

_Splits = dict[str, list[SourceFile]]
_Resolved = tuple[dict[str, dict[str, FileInfo]], dict[str, Any]]  # Splits; the card's settings.

# What a card can pass to `datasets` that changes the rows or their text, with the defaults.
_PARAMETERS: dict[str, Any] = {
    **dict.fromkeys(("filters", "field", "column_names", "names", "delimiter", "dialect")),
    **dict.fromkeys(("skiprows", "nrows", "comment", "escapechar", "lineterminator")),
    "na_values": None,
    "skipinitialspace": False,
    "sample_by": "line",
    "keep_linebreaks": False,
    "encoding": "utf-8",
    "sep": ",",
    "header": "infer",
    "skipfooter": 0,
    "quoting": 0,
    "quotechar": '"',
    "doublequote": True,
}


@dataclass(frozen=True)
class Config:
    """An entry under `configs` in the dataset's card. Without one, file names decide."""

    data_dir: str | None = None
    data_files: Any = None
    settings: dict[str, Any] = field(default_factory=dict)  # How to read it, as [source] keys.

    @property
    def folder(self) -> str:
        """The deepest folder that holds all of its files."""
        literal = [re.split(r"[*?\[]", pattern)[0] for pattern in _patterns(self.data_files)]
        folders = [
            posixpath.normpath(posixpath.join("/", self.data_dir or "", posixpath.dirname(start)))
            for start in literal or [""]
        ]
        return posixpath.commonpath(folders).strip("/")


def list_dataset(name: str, chooser: FileFilter) -> Listing:
    settings = chooser.settings
    if settings.copy:
        return _list_copy(name, settings.copy, chooser)
    try:
        repository = Hub.of_dataset(name, settings.revision).repository_at_commit()
        commit = repository.parts.revision
        # Finding the splits takes seconds, mostly to import `datasets`, and a commit never changes.
        key = repr((name, commit, settings.config)).encode()
        resolve = partial(_resolve, repository, settings.config)
        listed, from_card = memoized("configs", [key], _Resolved, resolve)
        available = {split: remote.hub_files(repository, found) for split, found in listed.items()}
        chosen = _choose(name, available, chooser)
        if (first := chosen["train"][0]).pinned:
            remote.require_access(repository, first.path)
    except NoSuchDataset as error:
        raise UsageError(
            f"{error} SOURCE= (--source) reads a local copy, and `make demo` needs no dataset."
        ) from None
    except TryLater as error:
        raise TryLater(
            f"{error}\nTry again later, or read a local file or clone with SOURCE=PATH (--source). "
            "`make demo` needs no network."
        ) from None
    return Listing(chosen, commit, card_settings=_unless_set(from_card, settings))


def _resolve(repository: Hub, config_name: str | None) -> _Resolved:
    def text_of(path: str) -> str:
        return (repository.read(path) or b"").decode(errors="replace")

    name = repository.parts.repository
    config = _choose_config(name, config_name, text_of)
    listed = repository.list(config.folder)
    splits = _files_by_split(name, config, listed)
    by_split = {split: {path: listed[path] for path in found} for split, found in splits.items()}
    return by_split, config.settings


def _unless_set(from_card: dict[str, Any], own: SourceSettings) -> dict[str, Any]:
    """The recipe's own settings come before the card's."""
    return {
        key: value
        for key, value in from_card.items()
        if not (getattr(own, key) or (key == "text_mode" and own.separator))
    }


def _list_copy(name: str, copy: str, chooser: FileFilter) -> Listing:
    settings = chooser.settings
    if not os.path.isdir(copy) or os.path.exists(os.path.join(copy, "dataset_dict.json")):
        val = tuple(filter(_is_path, settings.val))
        if len(val) < len(settings.val) and not os.path.isdir(copy):
            log.info("SOURCE has no validation split, so a share of it is held out.")
        return Listing(paths.list_splits([copy], val, chooser))

    def text_of(path: str) -> str | None:
        with suppress(OSError):
            return Path(copy, path).read_text(encoding="utf-8", errors="replace")
        return None

    files = {os.path.relpath(file.url, copy): file for file in local.walk(copy, chooser)}
    # Without a card there are no configs, and the folder is taken to hold the one wanted.
    wanted = settings.config if text_of("README.md") else None
    config = _choose_config(name, wanted, text_of)
    resolved = _files_by_split(name, config, files)
    available = {
        split: [replace(files[path], path=local.escape_name(path)) for path in found]
        for split, found in resolved.items()
    }
    chosen = _choose(copy, available, chooser)
    return Listing(chosen, card_settings=_unless_set(config.settings, settings))


def _choose(name: str, available: _Splits, chooser: FileFilter) -> _Splits:
    settings = chooser.settings

    def files_of(wanted: Sequence[str], key: str) -> list[SourceFile]:
        if wanted and all(map(_is_path, wanted)):
            return paths.list_split(wanted, chooser)
        for split in wanted:
            if not available.get(split):
                raise UsageError(
                    f'{name} has no split "{split}". Its splits are: {", ".join(available)}. '
                    f"Choose with --set source.{key}=NAME."
                )
        files = {file.path: file for split in wanted for file in available[split]}
        if kept := chooser.without_excluded("", [files[path] for path in sorted(files)]):
            return kept
        raise UsageError(f"source.exclude leaves no file of {name} for the {key} split.")

    train, val = settings.train or ("train",), settings.val
    if not val and settings.val_fraction is None:
        val = tuple(one for one in VALIDATION_NAMES if one in available and one not in train)[:1]
    return {key: files_of(names, key) for key, names in (("train", train), ("val", val)) if names}


def _is_path(entry: str) -> bool:
    """`--val` may name a file even when the training split comes from the Hub."""
    return "/" in entry or ("." in entry and os.path.exists(entry))


def _choose_config(name: str, wanted: str | None, text_of: Callable[[str], str | None]) -> Config:
    import yaml

    card = FRONT_MATTER.match(text_of("README.md") or "")
    try:
        metadata = (yaml.safe_load(card[1]) or {}) if card else {}
        metadata |= yaml.safe_load(text_of(".huggingface.yaml") or "") or {}
        configs = {str(one["config_name"]): one for one in metadata.get("configs") or ()}
    except (yaml.YAMLError, TypeError, KeyError):
        raise DataError(f"{name}: the list of configs in its README.md cannot be read.") from None
    configs = configs or {"default": {}}
    defaults = (key for key, one in configs.items() if key == "default" or one.get("default"))
    chosen = wanted or next(iter(configs) if len(configs) == 1 else defaults, None)
    if chosen not in configs:
        problem = f'has no config "{wanted}"' if wanted else "has no default config"
        raise UsageError(
            f"{name} {problem}. Its configs are: {', '.join(configs)}. "
            "Choose one with --set source.config=NAME."
        )
    entry = configs[chosen]
    config = Config(entry.get("data_dir"), entry.get("data_files"), _as_settings(name, entry))
    for pattern in (config.data_dir or "", *_patterns(config.data_files)):
        if _leaves_repository(pattern):
            raise DataError(f"{name}: its card names files outside the dataset. List them by URL.")
    return config


def _as_settings(name: str, entry: dict[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for parameter, default in _PARAMETERS.items():
        value = entry.get(parameter, default)
        if value == default:
            continue
        if parameter in ("sep", "delimiter") and isinstance(value, str) and len(value) == 1:
            settings["delimiter"] = value
        elif parameter == "sample_by" and value in ("paragraph", "document"):
            settings["text_mode"] = "file" if value == "document" else value
        elif parameter == "encoding" and isinstance(value, str):
            settings["encoding"] = value
        elif parameter == "field" and isinstance(value, str):
            settings["records"] = value
        elif parameter in ("column_names", "names") and _names_headerless_table(entry, value):
            settings["columns"] = tuple(value)
        elif (parameter, value) == ("quoting", csv.QUOTE_NONE):
            settings["quoting"] = "none"
        elif (parameter, value) == ("header", None) and "columns" in settings:
            continue
        elif (parameter, value) != ("header", 0):
            raise DataError(
                f"The card of {name} sets `{parameter}` to {value!r}, which shardmill cannot "
                "apply, so it would not read the rows that `load_dataset` gives. Save those with "
                "load_dataset(...)['train'].to_parquet('train.parquet'), and build from that file."
            )
    return settings


def _names_headerless_table(entry: dict[str, Any], names: Any) -> bool:
    """With a row number for `header`, the names would replace those of the file's own header."""
    is_names = isinstance(names, list) and all(isinstance(name, str) for name in names)
    return is_names and entry.get("header") in (None, "infer")


def _files_by_split(name: str, config: Config, names: Iterable[str]) -> dict[str, list[str]]:
    import datasets

    names = [path for path in names if not _leaves_repository(path)]
    advice = f"Name its files instead, as in hf://datasets/{name}/FOLDER/*.jsonl."
    if not (config.data_dir or config.data_files) and f"{posixpath.basename(name)}.py" in names:
        raise DataError(f"{name} is defined by a loading script, which is not run. {advice}")
    with tempfile.TemporaryDirectory(prefix="shardmill-") as scratch:
        root = Path(scratch).resolve() / "repository"
        root.mkdir()
        for path in names:
            if path not in (".huggingface.yaml", "dataset_infos.json", "repository.py"):
                (root / path).parent.mkdir(parents=True, exist_ok=True)
                (root / path).touch()
        entry = {"data_dir": config.data_dir, "data_files": config.data_files}
        entry = {key: value for key, value in entry.items() if value is not None}
        card = json.dumps({"configs": [{"config_name": "default", **entry}]} if entry else {})
        (root / "README.md").write_text(f"---\n{card}\n---\n")
        try:
            builder = datasets.load_dataset_builder(str(root), cache_dir=f"{scratch}/cache")
        except Exception as error:  # It raises many kinds of error, even `zipfile`'s.
            detail = str(error).replace(str(root), name).partition("\n")[0][:300].rstrip(".")
            raise DataError(f"Cannot find the splits of {name} ({detail}). {advice}") from None
        return {
            str(split): sorted({os.path.relpath(file, root) for file in files})
            for split, files in builder.config.data_files.items()
        }


def _patterns(data_files: Any) -> Iterator[str]:
    if isinstance(data_files, str):
        yield data_files
    elif isinstance(data_files, dict):
        for key, value in data_files.items():
            yield from _patterns(value if key != "split" else None)
    elif isinstance(data_files, list):
        for item in data_files:
            yield from _patterns(item)


def _leaves_repository(path: str) -> bool:
    return path.startswith("/") or "://" in path or ".." in path.split("/")

"""The splits of `source.hub`, from the Hub or from a local copy."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from prep.core.errors import TryLater, UsageError
from prep.core.user_cache import memoized
from prep.recipe.settings import SourceSettings
from prep.sources import hub, local, paths, splits
from prep.sources.file import Listing, SourceFile
from prep.sources.folders import FileFilter
from prep.sources.split_names import VALIDATION_NAMES

log = logging.getLogger(__name__)


_Splits = dict[str, list[SourceFile]]
_Resolved = tuple[dict[str, list[hub.Entry]], dict[str, Any]]  # Splits, and the card's settings.


def list_dataset(name: str, chooser: FileFilter) -> Listing:
    settings = chooser.settings
    if settings.copy:
        return _list_copy(name, settings.copy, chooser)
    try:
        repository = hub.open_repository(name, settings.revision)
        # Finding the splits takes seconds, mostly to import `datasets`, and a commit never changes.
        key = repr((name, repository.commit, settings.config)).encode()
        resolve = partial(_resolve, repository, settings.config)
        entries, from_card = memoized("configs", [key], _Resolved, resolve)
        available = {split: list(map(repository.file, found)) for split, found in entries.items()}
        chosen = _choose(name, available, chooser)
        if (first := chosen["train"][0]).pinned:
            repository.require_access(first.path)
    except TryLater as error:
        raise TryLater(
            f"{error}\nTry again later, or read a local file or clone with SOURCE=PATH (--source). "
            "`make demo` needs no network."
        ) from None
    return Listing(chosen, repository.commit, card_settings=_unless_set(from_card, settings))


def _resolve(repository: hub.Repository, config_name: str | None) -> _Resolved:
    config = splits.choose_config(repository.name, config_name, repository.text)
    entries = {entry.path: entry for entry in repository.entries(config.folder)}
    resolved = splits.resolve(repository.name, config, entries)
    by_split = {split: [entries[path] for path in found] for split, found in resolved.items()}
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
    config = splits.choose_config(name, wanted, text_of)
    resolved = splits.resolve(name, config, files)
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

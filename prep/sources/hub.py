"""Datasets on the Hugging Face Hub, and local copies of them."""

import hashlib
import logging
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import msgspec

from prep.errors import TryLater, UsageError
from prep.settings import SourceSettings
from prep.sources import folders, hub_api, hub_splits, local, paths
from prep.sources.cache import cache_path, write_whole
from prep.sources.file import Listing, SourceFile
from prep.sources.hub_api import Entry, Repository

log = logging.getLogger(__name__)

_VALIDATION_NAMES = ("validation", "valid", "val", "dev")
_URL = re.compile(
    r"hf://datasets/(?P<name>[^/@]+/[^/@]+)"
    r"(@(?P<revision>refs/(convert|pr)/[^/]+|[^/]+))?(/(?P<path>.*))?"
)

_Splits = dict[str, list[SourceFile]]


def list_dataset(settings: SourceSettings, exclude: str) -> Listing:
    assert settings.hub
    name = settings.hub
    if settings.copy:
        return Listing(_list_copy(name, settings.copy, settings, exclude))
    with _with_ways_out():
        repository = hub_api.pin(name, settings.revision)
        entries = _resolve(repository, settings.config)
        available = {split: list(map(repository.file, found)) for split, found in entries.items()}
        splits = _choose(name, available, settings, exclude)
        if (first := splits["train"][0]).pinned:
            repository.require_access(first.path)
    return Listing(splits, repository.commit)


def find(url: str, settings: SourceSettings) -> tuple[str, list[SourceFile]]:
    """The files that an hf:// URL names: one file, a folder or a pattern."""
    from fsspec.utils import glob_translate

    parts = _URL.fullmatch(url)
    if not parts:
        raise UsageError("Write a Hub URL as hf://datasets/OWNER/NAME[@REVISION]/PATH.")
    name, pattern = parts["name"], (parts["path"] or "").strip("/")
    repository = hub_api.pin(name, parts["revision"] and unquote(parts["revision"]))
    root = posixpath.dirname(re.split(r"[*?\[]", pattern)[0])
    listed = repository.entries(root)
    visible = [one for one in listed if not folders.is_hidden(one.path.removeprefix(root))]
    inside = [one for one in visible if not pattern or one.path.startswith(pattern + "/")]
    matcher = re.compile(glob_translate(pattern or "*"))
    found = [one for one in listed if one.path == pattern] or inside
    found = found or [one for one in visible if matcher.match(one.path)]
    if not found:
        raise UsageError(f"{url} matches no file.")
    repository.require_access(found[0].path)
    files = [replace(repository.file(one), path=f"{name}/{one.path}") for one in found]
    if inside or pattern.endswith("*"):
        files = folders.choose(files, settings)
    return f"hf://{name}/{pattern if inside else root}".rstrip("/"), files


@contextmanager
def _with_ways_out() -> Iterator[None]:
    try:
        yield
    except TryLater as error:
        raise TryLater(
            f"{error}\nTry again later, or read a local file or clone with SOURCE=PATH (--source). "
            "`make demo` needs no network."
        ) from None


def _resolve(repository: Repository, config_name: str | None) -> dict[str, list[Entry]]:
    """A commit never changes, so the answer is kept: it costs seconds, mostly for imports."""
    key = hashlib.sha256(repr((repository.name, repository.commit, config_name)).encode())
    kept = cache_path(f"splits/{key.hexdigest()[:32]}.json")
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(kept.read_bytes(), type=dict[str, list[Entry]])
    config = hub_splits.choose_config(repository.name, config_name, repository.text)
    entries = {entry.path: entry for entry in repository.entries(config.folder)}
    resolved = hub_splits.resolve(repository.name, config, entries)
    splits = {split: [entries[path] for path in found] for split, found in resolved.items()}
    with suppress(OSError):
        write_whole(kept, msgspec.json.encode(splits))
    return splits


def _list_copy(name: str, copy: str, settings: SourceSettings, exclude: str) -> _Splits:
    if not os.path.isdir(copy) or os.path.exists(os.path.join(copy, "dataset_dict.json")):
        val = tuple(filter(_is_path, settings.val))
        if len(val) < len(settings.val) and not os.path.isdir(copy):
            log.info("SOURCE has no validation split, so a share of it is held out.")
        return paths.list_splits(replace(settings, train=(copy,), val=val), exclude)

    def text_of(path: str) -> str | None:
        with suppress(OSError):
            return Path(copy, path).read_text(encoding="utf-8", errors="replace")
        return None

    files = {os.path.relpath(file.url, copy): file for file in local.walk(copy, exclude)}
    # Without a card there are no configs, and the folder is taken to hold the one wanted.
    wanted = settings.config if text_of("README.md") else None
    resolved = hub_splits.resolve(name, hub_splits.choose_config(name, wanted, text_of), files)
    available = {
        split: [replace(files[path], path=local.printable(path)) for path in found]
        for split, found in resolved.items()
    }
    return _choose(copy, available, settings, exclude)


def _choose(name: str, available: _Splits, settings: SourceSettings, exclude: str) -> _Splits:
    def files_of(wanted: Sequence[str], key: str) -> list[SourceFile]:
        if wanted and all(map(_is_path, wanted)):
            return paths.list_split(wanted, settings, exclude)
        for split in wanted:
            if not available.get(split):
                raise UsageError(
                    f'{name} has no split "{split}". Its splits are: {", ".join(available)}. '
                    f"Choose with --set source.{key}=NAME."
                )
        files = {file.path: file for split in wanted for file in available[split]}
        return [files[path] for path in sorted(files)]

    train, val = settings.train or ("train",), settings.val
    if not val and settings.val_fraction is None:
        val = tuple(one for one in _VALIDATION_NAMES if one in available and one not in train)[:1]
    splits = {"train": files_of(train, "train")}
    if val:
        splits["val"] = files_of(val, "val")
    return splits


def _is_path(entry: str) -> bool:
    """`--val` may name a file even when the training split comes from the Hub."""
    return "/" in entry or ("." in entry and os.path.exists(entry))

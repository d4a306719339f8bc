"""What changed since the version before."""

import json
import logging
from dataclasses import asdict, dataclass
from typing import Any

from prep.core.errors import ShardmillError
from prep.dataset import Dataset
from prep.dataset.manifest import Manifest, SplitInfo, version_path
from prep.dataset.packing import PackSettings
from prep.store import Store, open_store
from prep.versions.history import History

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SplitChange:
    documents: int
    tokens: int
    shards_added: int
    shards_removed: int


@dataclass(frozen=True)
class Changes:
    """Counts are differences: this version's less the previous one's."""

    previous: str
    splits: dict[str, SplitChange]
    dropped: dict[str, int]
    files_added: list[str]
    files_removed: list[str]
    settings: dict[str, tuple[Any, Any]]  # Key -> its value before and now.


def find_changes(dataset: Dataset) -> Changes | None:
    if isinstance(dataset.path, str) and not dataset.path.startswith("s3://"):
        return None  # Nothing builds there, so it is a copy of one version.
    try:
        store = open_store(str(dataset.path))
        previous = _previous_version(dataset, store)
        if previous is None:
            return None
        name = version_path(previous)
        old = Manifest.parse(_read(store, name), f"{store.url}/{name}")
        return _compare(old, dataset.manifest, store)
    except (OSError, ValueError, ShardmillError) as error:
        # gc may be removing it just now, and the rest of the report holds without it.
        log.warning(f"Cannot compare with the previous version: {error}")
        return None


def _previous_version(dataset: Dataset, store: Store) -> str | None:
    history = History(store)
    earlier = history.before(dataset.version) if history[dataset.version].made else []
    return next((entry.version for entry in earlier if entry.made), None)


def _compare(old: Manifest, new: Manifest, store: Store) -> Changes:
    dropped_before, dropped = old.records.dropped, new.records.dropped
    files_before, files = _source_files(old, store), _source_files(new, store)
    settings_before, settings = _settings(old), _settings(new)
    return Changes(
        previous=old.version,
        splits={name: _compare_split(old.splits[name], new.splits[name]) for name in new.splits},
        dropped={
            reason: difference
            for reason in sorted({*dropped_before, *dropped})
            if (difference := dropped.get(reason, 0) - dropped_before.get(reason, 0))
        },
        files_added=sorted(files - files_before),
        files_removed=sorted(files_before - files),
        settings={
            key: (settings_before[key], value)
            for key, value in settings.items()
            if settings_before[key] != value
        },
    )


def _compare_split(old: SplitInfo, new: SplitInfo) -> SplitChange:
    before, now = ({shard.bin for shard in split.shards} for split in (old, new))
    return SplitChange(
        documents=new.documents - old.documents,
        tokens=new.tokens - old.tokens,
        shards_added=len(now - before),
        shards_removed=len(before - now),
    )


def _read(store: Store, name: str) -> bytes:
    with store.open(name) as file:
        return file.read()


def _source_files(manifest: Manifest, store: Store) -> set[str]:
    units = json.loads(_read(store, manifest.origins))
    return {path for unit in units for path, _, _ in unit}


def _settings(manifest: Manifest) -> dict[str, Any]:
    """The settings that a manifest records."""
    tables = {
        "tokenizer": asdict(manifest.tokenizer),
        "pack": asdict(PackSettings.recorded(manifest.pack)),
    }
    return {"dtype": manifest.dtype, "pairs": manifest.pairs} | {
        f"{name}.{key}": value
        for name, table in tables.items()
        for key, value in table.items()
        if key not in ("path", "files")
    }

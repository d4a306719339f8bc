"""`--init-from` one of our runs: go on from where it stopped in the data that both read."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path

from trainer.config import Settings
from trainer.run.datasets import DatasetRef
from trainer.run.record import Bookmark, Run
from trainer.run.stages import bookmarks
from trainer.run.weights import find_weights, steps_behind

log = logging.getLogger(__name__)


def parent_run(settings: Settings) -> Run | None:
    found = find_weights(Path(settings.init_from)) if settings.init_from else None
    return found[1] if found else None


def inherited_places(settings: Settings, datasets: Sequence[DatasetRef]) -> tuple[Bookmark, ...]:
    """The earlier run's places, even in data that this one does not read: it may switch to it."""
    found = find_weights(Path(settings.init_from)) if settings.init_from else None
    if found is None:
        return ()
    folder, parent = found
    shared = {ref.version: ref for ref in datasets}
    inherited = []
    for mark in bookmarks(parent, steps_behind(folder, parent)):
        if not mark.place.taken:
            continue
        ref = shared.get(mark.version)
        missing = _flags_for_same_rows(parent.settings, settings, ref)
        if not missing:
            inherited.append(mark)
        if ref and missing:
            log.warning(
                f"{settings.init_from} read {mark.place.taken:,} rows of {ref.name}, but cut or "
                "ordered differently, so this run starts at the beginning and may repeat them. "
                f"To go on from there, start a new run with {' '.join(missing)}."
            )
        elif ref:
            log.info(
                f"{ref.name} goes on from where {settings.init_from} stopped, after "
                f"{mark.place.taken:,} rows, and in that run's order."
            )
    return tuple(inherited)


def _flags_for_same_rows(parent: Settings, child: Settings, ref: DatasetRef | None) -> list[str]:
    """The flags that `child` lacks for `parent`'s place in a dataset to hold for it too."""
    own_layout = ref.open().manifest.pack["mode"] if ref else None
    flags = []
    if (parent.pack or own_layout) != (child.pack or own_layout):
        flags.append(f"--pack {parent.pack or own_layout}")
    if parent.seq_len != child.seq_len:
        flags.append(f"--seq-len {parent.seq_len}")
    if parent.shuffle != child.shuffle:
        flags.append("--shuffle" if parent.shuffle else "--no-shuffle")
    elif _window(parent, ref) != _window(child, ref):
        flags.append(f"--shuffle-window {parent.shuffle_window or 0}")
    return flags


def _window(settings: Settings, ref: DatasetRef | None) -> int | None:
    """A window that holds every shard is the same as none."""
    shards = len(ref.open()["train"].shards) if ref else math.inf
    return settings.shuffle_window if (settings.shuffle_window or 0) < shards else None

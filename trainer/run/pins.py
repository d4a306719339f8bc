"""Keeping `prep gc` away from the versions that an unfinished run reads."""

import logging
from pathlib import Path

from prep.dataset.versions import pin, unpin
from trainer.run.folder import RUN, write_text
from trainer.run.record import Run, read_run

log = logging.getLogger(__name__)


def write_run(out: Path, run: Run) -> None:
    """Write `run.json`, and pin the dataset versions that it names."""
    pinned_before = read_run(out / RUN).versions() if (out / RUN).exists() else set()
    write_text(out / RUN, run.to_json())
    for folder, version in run.versions():
        if not pin(Path(folder), version, out):
            log.warning(f"Cannot write to {folder}, so `prep gc` may remove version {version}.")
    unpin_all(out, pinned_before - run.versions())


def unpin_all(out: Path, versions: set[tuple[str, str]]) -> None:
    for folder, version in versions:
        unpin(Path(folder), version, out)

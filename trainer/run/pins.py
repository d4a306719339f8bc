"""Keeping `prep gc` away from the versions that an unfinished run reads."""

import logging
import uuid
from pathlib import Path

from prep.core.errors import ShardmillError
from prep.dataset.versions import pin, pin_name, pin_record, unpin
from prep.store import is_url
from trainer.run import stores
from trainer.run.folder import RUN, write_text
from trainer.run.record import Run, read_run

log = logging.getLogger(__name__)

# Runs on different machines may have the same path, so a pin in a bucket is named for this too.
_RUN_ID = ".id"


def write_run(out: Path, run: Run) -> None:
    """Write `run.json`, and pin the dataset versions that the run has still to read.

    One that it has switched away from is free to go, or a purge would wait for the run to end.
    """
    named_before = read_run(out / RUN).versions() if (out / RUN).exists() else set()
    write_text(out / RUN, run.to_json())
    needed = {(ref.path, ref.version) for ref in run.datasets}
    for place, version in sorted(needed):
        if is_url(place) and not (out / _RUN_ID).exists():
            write_text(out / _RUN_ID, uuid.uuid4().hex)
        if is_url(place):
            pinned = _write_pin(place, version, out, pin_record(out))
        else:
            pinned = pin(Path(place), version, out)
        if not pinned:
            log.warning(f"Cannot write to {place}, so `prep gc` may remove version {version}.")
    unpin_all(out, (named_before | run.versions()) - needed)


def unpin_all(out: Path, versions: set[tuple[str, str]]) -> None:
    for place, version in versions:
        if not is_url(place):
            unpin(Path(place), version, out)
        elif (out / _RUN_ID).exists():
            _write_pin(place, version, out, None)


def _write_pin(address: str, version: str, out: Path, record: bytes | None) -> bool:
    """Create a pin in a store, or with None delete it. False if that cannot be done."""
    name = pin_name(version, out, (out / _RUN_ID).read_bytes())
    try:
        store = stores.current().store(address)
        if record is None:
            store.delete([name])
        else:
            store.put(name, record)
    except (ShardmillError, FileNotFoundError):
        return False
    return True

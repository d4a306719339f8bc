"""Pins keep a version from gc. A training run writes them, as does a mix in each of its sources.

A run's pin lasts until the run ends, or for a week after its folder is first found missing. A mix's
lasts until no kept version of the mix names that version of the source.
"""

import json
import logging
import os
import platform
import time
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec

from prep.core.printable import one_line
from prep.dataset.versions import PINS
from prep.store import Store
from prep.tasks.cache import FOLDER

log = logging.getLogger(__name__)

MIX_PIN = ".mix.json"  # How the name of a mix's pin ends. Only that mix's gc removes it.

# A missing folder may only have been renamed or unmounted. Resuming the run pins it again.
_GRACE_SECONDS = 7 * 24 * 3600
_MISSING = f"{FOLDER}/missing-runs.json"  # Not in `pins/`, which may belong to another user.


@dataclass(frozen=True)
class Pins:
    versions: dict[str, str] = field(default_factory=dict)  # Version -> why it is kept.
    runs: dict[str, dict[str, str]] = field(default_factory=dict)  # Version -> pin -> its run.
    missing_since: dict[str, float] = field(default_factory=dict)  # By the name of the pin.
    lapsed: list[str] = field(default_factory=list)

    def save(self, store: Store) -> None:
        if self.missing_since:
            store.put(_MISSING, msgspec.json.encode(self.missing_since))
        else:
            store.delete([_MISSING])
        with suppress(PermissionError):
            store.delete(self.lapsed)


def pin_for_mix(source: Store, version: str) -> None:
    """Keep a version from any gc, even one that is run on the source's own folder."""
    if source.read(name := f"{PINS}/{version}{MIX_PIN}") is None:
        source.put(name, b"{}\n")
        source.flush()


def mix_pins(source: Store) -> dict[str, str]:
    """Version -> the name of its pin."""
    names = (name for name in source.sizes(PINS) if name.endswith(MIX_PIN))
    return {name.removeprefix(f"{PINS}/").removesuffix(MIX_PIN): name for name in names}


def check_pins(store: Store) -> Pins:
    pins, now = Pins(), time.time()
    try:
        before = msgspec.json.decode(store.read(_MISSING) or b"{}", type=dict[str, float])
    except msgspec.DecodeError:
        before = {}
    for name in sorted(store.sizes(PINS)):
        version = name.removeprefix(f"{PINS}/").partition(".")[0]
        if name.endswith(MIX_PIN):
            pins.versions.setdefault(version, "in a kept version of the mix")
            continue
        run, is_missing = _find_run(store, name)
        pins.runs.setdefault(version, {})[name] = run
        if not is_missing:
            pins.versions[version] = f"pinned by {run}"
            continue
        since = pins.missing_since[name] = before.get(name, now)
        if now - since >= _GRACE_SECONDS:
            pins.lapsed.append(name)
            del pins.runs[version][name]
            log.warning("%s has been gone for a week, so its pin on %s has lapsed.", run, version)
            continue
        day = time.strftime("%Y-%m-%d", time.gmtime(since + _GRACE_SECONDS))
        pins.versions.setdefault(version, f"pinned until {day} by {run}, which is gone")
        log.warning(
            "%s is gone, so its pin on %s lapses on %s. If the run was moved, resume it by then.",
            *(run, version, day),
        )
    return pins


def _find_run(store: Store, name: str) -> tuple[str, bool]:
    """A pin's run, and whether its folder is known to be missing. In any doubt it is not."""
    run = "an unfinished run"
    # The pin may be half written, or it or its run may be closed to this user.
    with suppress(ValueError, KeyError, TypeError, AttributeError, OSError):
        pin = json.loads(store.read(name) or b"")
        run = one_line(pin["holder"])
        if pin["host"] == platform.node():  # Another machine's folders cannot be seen from here.
            try:
                os.stat(pin["holder"])
            except (FileNotFoundError, NotADirectoryError):
                return run, True
    return run, False

"""`runs.jsonl`: when, where and how each run went. The manifest holds none of that."""

import contextlib
import json
import math
import platform
import re
from datetime import UTC, datetime
from typing import Any

from prep.dataset.manifest import MANIFEST, MIX, stated_version, version_path
from prep.store import Store

RUN_LOG = "runs.jsonl"
_LIBRARIES = ("shardmill", "tokenizers", "sentencepiece", "gigatoken")


def record(store: Store, **facts: Any) -> None:
    now = datetime.now(UTC).isoformat(timespec="seconds")
    store.add_line(RUN_LOG, json.dumps({"time": now, "host": platform.node(), **facts}))


def runs(store: Store) -> list[dict[str, Any]]:
    entries = []
    for line in (store.read(RUN_LOG) or b"").splitlines():
        with contextlib.suppress(ValueError):  # A crash or a full disk can cut a line short.
            entries.append(json.loads(line))
    return entries


def history(store: Store) -> list[str]:
    """The kept versions, in the order they were last made, oldest first."""
    made: dict[Any, float] = {}
    for position, run in enumerate(runs(store)):
        # A build that crashed after publishing is logged only as the next run's `previous`.
        made.setdefault(run.get("previous"), position - 0.5)
        if run.get("command") != "rollback":
            made[run.get("version")] = position
    made.setdefault(stated_version(store.read(MANIFEST) or store.read(MIX) or b""), math.inf)
    names = "\n".join(sorted(store.sizes("versions")))
    kept = re.findall(r"(?m)^versions/([0-9a-f]{16})\.json$", names)
    # Versions that the log does not know, as after it was rotated, are older than those it does.
    unlogged = [version for version in kept if version not in made]
    unlogged.sort(key=lambda version: store.modified(version_path(version)))
    return unlogged + sorted(made.keys() & set(kept), key=made.__getitem__)


def library_versions() -> dict[str, str]:
    from importlib import metadata

    versions = dict.fromkeys(_LIBRARIES, "unknown")
    for name in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions

"""`runs.jsonl`: when, where and how each run went. The manifest holds none of that."""

import contextlib
import json
import platform
import re
from datetime import UTC, datetime
from typing import Any

from prep.storage import Storage

RUN_LOG = "runs.jsonl"
_LIBRARIES = ("shardmill", "tokenizers", "sentencepiece", "gigatoken")


def record(storage: Storage, **facts: Any) -> None:
    now = datetime.now(UTC).isoformat(timespec="seconds")
    storage.add_line(RUN_LOG, json.dumps({"time": now, "host": platform.node(), **facts}))


def runs(storage: Storage) -> list[dict[str, Any]]:
    entries = []
    for line in (storage.read(RUN_LOG) or b"").splitlines():
        with contextlib.suppress(ValueError):  # A crash or a full disk can tear a line.
            entries.append(json.loads(line))
    return entries


def history(storage: Storage) -> list[str]:
    """The kept versions, in the order they were last made, oldest first."""
    made = {
        run.get("version"): position
        for position, run in enumerate(runs(storage))
        if run.get("command") != "rollback"
    }
    names = "\n".join(sorted(storage.sizes("versions")))
    kept = re.findall(r"(?m)^versions/([0-9a-f]{16})\.json$", names)
    # A version missing from the log was published just before a crash.
    return sorted(kept, key=lambda version: made.get(version, float("inf")))


def library_versions() -> dict[str, str]:
    from importlib import metadata

    versions = dict.fromkeys(_LIBRARIES, "unknown")
    for name in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions

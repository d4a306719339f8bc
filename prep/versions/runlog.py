"""`runs.jsonl`: when, where and how each run went. Users may rotate it, so it decides nothing."""

import contextlib
import json
import platform
from datetime import UTC, datetime
from typing import Any

from prep.core.alerts import recorded
from prep.dataset.versions import read_optional
from prep.store import Store

RUN_LOG = "runs.jsonl"
_LIBRARIES = ("shardmill", "tokenizers", "sentencepiece", "gigatoken")


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def record(store: Store, **facts: Any) -> None:
    facts |= {"warnings": recorded()} if recorded() else {}
    store.add_line(RUN_LOG, json.dumps({"time": now(), "host": platform.node(), **facts}))


def runs(store: Store) -> list[dict[str, Any]]:
    entries = []
    for line in (read_optional(store, RUN_LOG) or b"").splitlines():
        with contextlib.suppress(ValueError):  # A crash or a full disk can cut a line short.
            entries.append(json.loads(line))
    return [entry for entry in entries if isinstance(entry, dict)]


def library_versions() -> dict[str, str]:
    from importlib import metadata

    versions = dict.fromkeys(_LIBRARIES, "unknown")
    for name in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions

"""`runs.jsonl`: when, where and how each run went. Users may rotate it, so it decides nothing."""

import contextlib
import json
import platform
import re
from datetime import UTC, datetime
from typing import Any

from prep.core.alerts import recorded
from prep.dataset.versions import read_optional
from prep.store import Store

RUN_LOG = "runs.jsonl"
# A message names its file or record first, and so before anything that it quotes.
_PLACE = re.compile(
    r"""[^'"]*?([^\s'"]+, (?:line|row|item|record) [\d,]*\d)|(?:Source \S+: )?(\S*[/.]\w+)[: ]"""
)
_PLACE_CHARS = 2000
_SUMMARY = re.compile(r"[A-Z]\w+( at \S+( \w+ [\d,]+)?)?")
_LIBRARIES = ("shardmill", "tokenizers", "sentencepiece", "gigatoken")


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def record(store: Store, **facts: Any) -> None:
    facts |= {"warnings": recorded()} if recorded() else {}
    store.add_line(RUN_LOG, json.dumps({"time": now(), "host": platform.node(), **facts}))


def summary(error: BaseException) -> str:
    """An error's kind and place. Its message may quote the corpus, so that is never logged."""
    return _with_place(type(error).__name__, str(error))


def _with_place(kind: str, message: str) -> str:
    place = _PLACE.match(message, endpos=_PLACE_CHARS)
    return f"{kind} at {place[1] or place[2]}" if place else kind


def scrub(store: Store) -> None:
    """Remove what may quote the corpus: warnings, and the messages that earlier releases logged."""
    entries = runs(store)
    for entry in entries:
        entry.pop("warnings", None)
        if "error" in entry and not _SUMMARY.fullmatch(message := str(entry["error"])):
            entry["error"] = _with_place("Error", message)
    data = "".join(f"{json.dumps(entry)}\n" for entry in entries).encode()
    if data != (store.read(RUN_LOG) or b""):
        store.put(RUN_LOG, data)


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

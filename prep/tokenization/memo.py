"""Findings that are slow to make, kept in the user's cache folder. Losing them is harmless."""

import hashlib
import os
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")


def remembered(key: Iterable[bytes], kind: Any, find: Callable[[], T]) -> T:
    """`find()`, or what it gave before for the same key. `kind` is the type of its result."""
    folder = _folder()
    if folder is None:
        return find()
    name = hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in key)).hexdigest()
    path = folder / f"{name[:32]}.json"
    with suppress(OSError, msgspec.DecodeError):
        saved: T = msgspec.json.decode(path.read_bytes(), type=kind)
        return saved
    finding = find()
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{uuid.uuid4().hex}")
        draft.write_bytes(msgspec.json.encode(finding))
        draft.replace(path)
    return finding


def installed(*packages: str) -> bytes:
    """Part of a key, which changes when this package's code or any of these libraries does.

    It describes files rather than versions, which also covers rebuilt wheels and imports nothing.
    """
    ours = Path(__file__).parent
    specs = filter(None, map(find_spec, packages))
    folders = [Path(spec.origin).parent for spec in specs if spec.origin]
    files = [*ours.rglob("*.py"), *(path for folder in folders for path in folder.glob("*.*"))]
    stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in sorted(files)]
    return repr(stamps).encode()


def _folder() -> Path | None:
    root = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return root / "shardmill" / "tokenizers" if root.is_absolute() else None

"""The demo corpus: real text that every machine with Python already has."""

import hashlib
import json
import os
import sysconfig
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from prep.core.errors import DataError
from prep.core.files import write_atomically
from prep.core.user_cache import cache_path
from prep.sources import local
from prep.sources.file import SourceFile

_DOCUMENT_CHARS = 4000


def python_corpus() -> SourceFile:
    """One JSON Lines file with the running Python's documentation topics and library source."""
    data = "".join(
        json.dumps({"text": text, "name": name}) + "\n"
        for name, whole in _texts()
        for text in _passages(whole)
    ).encode()
    name = f"python-{hashlib.sha256(data).hexdigest()[:16]}.jsonl"
    fallback = Path(tempfile.gettempdir(), f"shardmill-{os.getuid()}", name)
    for path in filter(None, (cache_path(name), fallback)):
        try:
            if not (path.is_file() and path.read_bytes() == data):
                write_atomically(path, data)
        except OSError:
            continue
        return replace(local.describe(str(path)), path="python.jsonl")
    raise DataError("Cannot write the demo corpus. Set XDG_CACHE_HOME to a writable folder.")


def _texts() -> Iterator[tuple[str, str]]:
    from pydoc_data.topics import topics

    yield from sorted(topics.items())
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        if path.name != "sitecustomize.py":  # The machine's own, not Python's.
            yield path.name, path.read_text(encoding="utf-8", errors="replace")


def _passages(text: str) -> Iterator[str]:
    """Cut at blank lines, so that there are enough documents for a validation split."""
    while (end := text.find("\n\n", _DOCUMENT_CHARS)) >= 0:
        yield text[: end + 1]
        text = text[end:].lstrip("\n")
    if text.strip():
        yield text

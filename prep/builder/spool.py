"""Writes in-memory data to scratch files, so that any worker can read it as it reads a corpus.

The files lie in the output's `tmp/`, and only while the build runs. If it is killed, the next
build, gc or purge removes them. Each is one unit, and is known to the cache by its content. A
record's own hash decides whether it ends a file, so a changed row disturbs only the file it is in.
"""

import functools
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice
from typing import Any

import xxhash

from prep.core.documents import WHOLE_RECORD
from prep.core.errors import DataError, ShardmillError
from prep.core.printable import fold
from prep.dataset.files import Kind
from prep.readers.in_memory import Choose, json_lines
from prep.recipe.loading import InMemory
from prep.recipe.settings import SourceSettings
from prep.sources import Listing, SourceFile
from prep.steps import Curator
from prep.store import Disk, Store


@contextmanager
def spooled(recipe: InMemory, curator: Curator, store: Store) -> Iterator[Listing]:
    """The caller holds the store's lock."""
    source, written = recipe.source, list[str]()
    choose, splits = _chooser(source, curator), {}
    bare_field = source.fields[0][1]
    try:
        for split, data in recipe.data.items():
            lines = islice(json_lines(data, choose, bare_field, source.holds_chats), source.limit)
            splits[split] = list(_write(lines, split, recipe.shard.unit_bytes, store, written))
        if not splits["train"]:
            raise DataError("The data has no records. If it is an iterator, it may be used up.")
        yield Listing({name: files for name, files in splits.items() if files})
    finally:
        with suppress(OSError, ShardmillError):  # The next gc tries again.
            store.delete(written)


def _chooser(source: SourceSettings, curator: Curator) -> Choose:
    """Only the fields in use are written, so no other one costs time or causes a rebuild."""

    used = [*(name for _, name in source.fields), *curator.fields, *source.kept_columns.values()]
    spellings = [{fold(name), fold(name.partition(".")[0])} for name in used]

    @functools.lru_cache(maxsize=1024)
    def choose(names: tuple[Any, ...]) -> list[Any]:
        folded = [fold(str(name)) for name in names]
        # If one is missing, an error may have to list the fields that are there.
        lacks_one = any(each.isdisjoint(folded) for each in spellings)
        if lacks_one or source.holds_chats or WHOLE_RECORD in used:
            return list(names)
        wanted = set().union(*spellings)
        return [name for name, its in zip(names, folded, strict=True) if its in wanted]

    return choose


def _write(
    lines: Iterator[bytes], split: str, unit_bytes: int, store: Store, written: list[str]
) -> Iterator[SourceFile]:
    row = 1
    for first in lines:
        written.append(name := Kind.SCRATCH.named(uuid.uuid4().hex))
        content, size, first_row = xxhash.xxh3_128(), 0, row
        with store.writing(name) as file:
            for line in chain([first], lines):
                file.write(line)
                content.update(line)
                size, row = size + len(line), row + 1
                draw = xxhash.xxh3_64_intdigest(line) / 2**64
                if size >= unit_bytes or draw < len(line) / (unit_bytes / 2):
                    break
        yield SourceFile(
            url=store.shown(name),
            path=split,
            shown=split,
            size=size,
            signature=content.hexdigest(),
            remote=not isinstance(store, Disk),
            settled=True,
            pinned=True,
            origins=((split, first_row, "row"),),
        )

"""The lines that `clean.dedup_paragraphs` cut most often. A version stores only their places."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prep.core.columns import TEXT, decode
from prep.core.documents import Origin
from prep.core.errors import DataError, ShardmillError
from prep.core.printable import one_line
from prep.core.ragged import Ragged
from prep.core.tables import Table, count, size
from prep.dataset import Dataset
from prep.dataset.files import read_checked
from prep.dataset.index import DOCS, DTYPES, decode_index
from prep.dataset.manifest import Shard
from prep.dataset.text import Decoder, restore
from prep.select.drop_log import VersionDrops
from prep.store import Mismatch

_SHOWN_CHARS = 70


@dataclass(frozen=True)
class OftenCut:
    times: int
    bytes: int  # Of the line, once.
    origin: Origin  # The first document that loses it.
    text: str | None  # None once gc has removed the ids of that document as it was before the cut.


def most_repeated(dataset: Dataset) -> list[OftenCut]:
    """The most often cut first. A copy of the folder has no record of drops, and so gives none."""
    if not any(row["step"] == "paragraphs" for row in dataset.manifest.records.funnel):
        return []
    try:
        drops, found = VersionDrops(dataset.store, dataset.manifest), []
    except DataError:  # A server may deny what it does not have.
        return []
    for stage in drops.log.stages:
        for line in stage.repeated:
            shard = stage.inputs[line.shard]
            try:
                docs = np.frombuffer(read_checked(dataset.store, shard, shard.docs), DOCS)
            except Mismatch:
                continue
            entry = docs[line.document : line.document + 1]
            whole = _text_of(dataset, shard, line.document, entry)
            text = whole[line.start : line.end].decode().strip() if whole else None
            origin = drops.origin(shard.unit, entry[0])
            found.append(OftenCut(line.times, line.end - line.start, origin, text))
    return found


def _text_of(dataset: Dataset, shard: Shard, document: int, entry: NDArray[Any]) -> bytes | None:
    """This reads only the one document's ids, which are then held against its hash."""
    store, dtype = dataset.store, DTYPES[dataset.manifest.dtype]
    rows, column = slice(document, document + 1), (shard.columns or {}).get(TEXT)
    try:
        lengths, offsets = decode_index(read_checked(store, shard, shard.idx), shard.idx)
        with store.open(shard.bin) as file:
            file.seek(int(offsets[document]))
            ids = np.frombuffer(file.read(int(lengths[document]) * dtype.itemsize), dtype)
        kept = None
        if column:
            kept = decode("text", read_checked(store, shard, column), lengths.astype(np.int64))
        stored = Ragged.from_rows([ids])
        return restore(Decoder.of(dataset), stored, entry, kept and kept.view(rows), False).texts[0]
    except (OSError, ShardmillError, ValueError, IndexError):
        return None


def repeated_lines_table(lines: Sequence[OftenCut]) -> Table:
    def shown(line: OftenCut) -> str:
        text = " ".join((line.text or f"(in {line.origin})").split())
        return one_line(text[:_SHOWN_CHARS]) + "…" * (len(text) > _SHOWN_CHARS)

    rows = [[shown(line), count(line.times), size(line.times * line.bytes)] for line in lines]
    return Table(["Most repeated lines", "times cut", "text"], rows)

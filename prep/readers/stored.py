"""The documents of a built dataset's shard. Their columns are kept, and are their fields too."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from prep.core.columns import TEXT, TOKENS, Column, SourceIds
from prep.core.documents import Documents
from prep.dataset.columns import read_column
from prep.dataset.text import Decoder, read_text
from prep.readers.ranges import RangeReader
from prep.readers.records import BATCH_BYTES, field_value
from prep.sources import SourceFile, built

_decoders: dict[str, Decoder] = {}  # By the tokenizer's folder, which is named for its content.


def decoder_of(file: SourceFile) -> Decoder:
    assert file.stored
    info = file.stored.tokenizer
    if info.path not in _decoders:
        definition = built.tokenizer_file(built.store_of(file), info, "tokenizer.json")
        _decoders[info.path] = Decoder(info, file.stored.dtype, definition)
    return replace(_decoders[info.path], info=info)


def read(reader: RangeReader, fields: Sequence[str]) -> Iterator[Documents]:
    file, stored = reader.file, reader.file.stored
    assert stored
    store, shard = built.store_of(file), stored.shard
    with built.explaining_failures(store, stored.version):
        names = [*(name for name in shard.columns or () if name != TEXT), TOKENS]
        columns = {name: read_column(store, shard, name) for name in names}
        for rows, documents in read_text(store, shard, decoder_of(file), BATCH_BYTES):
            its = {name: column.view(rows) for name, column in columns.items()}
            values = _fields(documents, its, fields) if fields else {}
            del its[TOKENS]
            its[SourceIds.NAME] = SourceIds(documents.ids)
            reader.lines_read, reader.bytes_read = (
                rows.stop,
                file.size * rows.stop // shard.documents,
            )
            yield replace(documents, fields=values, columns=its, ids=None)


def _fields(
    documents: Documents, columns: Mapping[str, Column], fields: Sequence[str]
) -> dict[str, Any]:
    table = {name: column.to_arrow().to_pylist() for name, column in columns.items()}
    table[TEXT] = [text.decode() for text in documents.texts]
    records = [dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)]
    return {name: np.fromiter((field_value(r, name) for r in records), object) for name in fields}

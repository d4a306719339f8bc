"""JSON Lines: one value on each line."""

import io
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from prep.readers import json_values
from prep.readers.detect import Start
from prep.readers.layout import Layout, Survey
from prep.readers.piece import Piece, cut_after
from prep.readers.records import BATCH_BYTES, Batch, Records
from prep.settings import SourceSettings

_NEWLINE = re.compile(rb"\n")
# A smaller block does not repay Arrow's set-up, and a larger holds a record too long to copy.
_ARROW_BYTES = range(BATCH_BYTES // 8, BATCH_BYTES * 2)


def survey(start: Start, settings: SourceSettings, unit_bytes: int) -> Survey:
    lines = chain.from_iterable(map(io.BytesIO, start.piece().blocks(start.layout)))
    found = json_values.find_fields(lines, start.layout, settings, start.file.shown)
    layout = replace(start.layout, fields=found)
    return Survey(layout, cut_after(_NEWLINE, start.file, start.stream, layout, unit_bytes))


def read(piece: Piece, layout: Layout, whole_records: bool) -> Iterator[Records]:
    line = 0
    for block in piece.blocks(layout):
        records = None if whole_records else _at_once(block, line, layout)
        if records is None:
            # Several times as fast as `split` on long lines.
            lines = io.BytesIO(block).readlines()
            records = json_values.decode(lines, line, layout, whole_records)
        line = records.lines_read
        yield records


def _at_once(block: bytes, first: int, layout: Layout) -> Records | None:
    if len(block) not in _ARROW_BYTES:
        return None
    from prep.readers import json_blocks  # Late, because pyarrow is slow to load.

    if not (columns := json_blocks.columns(block, layout)):
        return None
    batch = Batch.starting_at(first, len(columns[0]))
    batch.columns = columns
    return batch.finish(first + len(batch.lines))

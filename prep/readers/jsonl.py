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
from prep.readers.records import Records
from prep.settings import SourceSettings

_NEWLINE = re.compile(rb"\n")


def survey(start: Start, settings: SourceSettings, unit_bytes: int) -> Survey:
    lines = chain.from_iterable(map(io.BytesIO, start.piece().blocks(start.layout)))
    found = json_values.find_fields(lines, start.layout, settings, start.file.shown)
    layout = replace(start.layout, fields=found)
    return Survey(layout, cut_after(_NEWLINE, start.file, start.stream, layout, unit_bytes))


def read(piece: Piece, layout: Layout, whole_records: bool) -> Iterator[Records]:
    line = 0
    for block in piece.blocks(layout):
        # Several times as fast as `split` on long lines.
        lines = io.BytesIO(block).readlines()
        yield json_values.decode(lines, line, layout, whole_records)
        line += len(lines)

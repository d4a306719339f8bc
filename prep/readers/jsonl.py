"""JSON Lines: one value on each line."""

import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

from prep.core.documents import Documents
from prep.readers import json_items, json_values
from prep.readers.detect import FileHead
from prep.readers.ranges import RangeReader, Survey, cut_after
from prep.readers.records import BATCH_BYTES
from prep.recipe.settings import SourceSettings

_NEWLINE = re.compile(rb"\n")
# A smaller block does not repay Arrow's set-up, and a larger holds a record too long to copy.
_ARROW_BYTES = range(BATCH_BYTES // 8, BATCH_BYTES * 2)


def survey(head: FileHead, settings: SourceSettings, unit_bytes: int) -> Survey:
    lines = chain.from_iterable(map(io.BytesIO, head.reader().blocks()))
    json_items.refuse_large_wrapper(head)
    found = json_values.find_fields(lines, head.options, settings, head.file.shown)
    options = replace(head.options, fields=found)
    return Survey(options, cut_after(_NEWLINE, head.reader(), unit_bytes))


def read(reader: RangeReader, fields: Sequence[str]) -> Iterator[Documents]:
    for block in reader.blocks():
        if not (fields or reader.options.messages) and len(block) in _ARROW_BYTES:
            from prep.readers import json_blocks  # Late, because pyarrow is slow to load.

            if columns := json_blocks.columns(block, reader.options):
                records = reader.next_records(len(columns[0]))
                records.columns += columns
                yield records.finish()
                continue
        # `readlines` is several times as fast as `split` on long lines.
        yield from json_values.decode(io.BytesIO(block).readlines(), reader, fields)

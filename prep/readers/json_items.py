"""JSON that is not line by line: an array's items, or indented objects one after another."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

from prep.core.documents import Documents
from prep.core.errors import DamagedFile
from prep.readers import json_lists, json_values
from prep.readers.detect import FileHead
from prep.readers.json_values import Scanner
from prep.readers.options import Survey
from prep.readers.ranges import PartialRecord, RangeReader
from prep.readers.records import bad_records
from prep.recipe.settings import SourceSettings


def survey(head: FileHead, settings: SourceSettings, unit_bytes: int) -> Survey:
    options = replace(head.options, array=head.text.lstrip().startswith(b"["))
    if settings.records and not options.array:
        options = replace(options, array=True, records=settings.records_path)
    else:
        json_lists.refuse_large_wrapper(head)
    items = chain.from_iterable(_items(head.reader(options)))
    found = json_values.find_fields(items, options, settings, head.file.shown)
    return Survey(replace(options, fields=found), (0, head.file.size))


def read(reader: RangeReader, fields: Sequence[str]) -> Iterator[Documents]:
    batches = (json_values.decode(items, reader, fields) for items in _items(reader))
    for documents in chain.from_iterable(batches):
        for bad in bad_records(documents):
            # One stray quote can join any number of items, so they could not be counted.
            if bad.reason.startswith(json_values.NOT_JSON):
                raise DamagedFile(f"{reader.file.shown}, item {bad.line + 1}: {bad.reason}.")
        yield documents


def _items(reader: RangeReader) -> Iterator[list[bytes]]:
    scanner, partial = Scanner(), PartialRecord(reader)
    chunks = reader.chunks()
    if path := reader.options.records:
        chunks = json_lists.ListFinder(path, reader.file.shown).chunks(chunks)
    for chunk in chunks:
        places, steps, depths = scanner.scan(chunk)
        if reader.options.array:  # Between the array's own brackets and commas.
            ends = places[(depths == 0) | ((depths == 1) & (steps >= 0))]
            starts = ends + 1
        else:
            starts = ends = places[(depths == 0) & (steps < 0)] + 1
        spans = map(slice, [0, *starts.tolist()], [*ends.tolist(), len(chunk)])
        parts = list(map(chunk.__getitem__, spans))
        partial.add(parts[0])
        if len(parts) > 1:
            parts[0] = partial.take()
            partial.add(parts.pop())
            yield list(filter(bytes.strip, parts))
    if scanner.depth or scanner.in_string:
        raise DamagedFile(f"{reader.file.shown} is truncated, or its JSON has an unmatched mark.")
    if rest := partial.take().strip():
        yield [rest]

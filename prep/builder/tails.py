"""Validation for a corpus of a few long documents, of which the hash may hold out none, or all.

Its ranges are then read again, as one unit for the documents' starts and one for their ends. The
cut comes before any step, so it does not move when the cleaning changes.
"""

from collections.abc import Sequence
from dataclasses import replace

from prep.builder.units import Unit
from prep.core.documents import WHOLE_RECORD, Documents
from prep.core.ragged import Texts
from prep.tasks.cache import Job

_SHORTEST_BYTES = 2_000  # A shorter document is never cut.
_FEW_DOCUMENTS = 20
_BOOK_BYTES = 100_000
# A hundredth of a short book would not fill one row, so a larger share is held out.
_ENOUGH_BYTES, _LARGEST_SHARE = 20_000, 0.1


def units_with_tails(jobs: Sequence[Job[Unit]]) -> list[Unit]:
    """The units to use in place of these, if they left a split empty. Otherwise none."""
    units, results = [job.input for job in jobs], [job.result() for job in jobs]
    if not all(0 < unit.val_fraction < 1 and unit.limit is None for unit in units):
        return []
    if all(any(result.shards[split] for result in results) for split in ("train", "val")):
        return []
    shards = [shard for result in results for shard in result.all_shards()]
    count, size = sum(s.documents for s in shards), sum(s.text_bytes for s in shards)
    if not count or size / count < (_SHORTEST_BYTES if count <= _FEW_DOCUMENTS else _BOOK_BYTES):
        return []
    enough = min(_ENOUGH_BYTES / sum(unit.text_bytes for unit in units), _LARGEST_SHARE)
    tail = max(units[0].val_fraction, round(enough, 2))
    return [replace(unit, val_fraction=part, tail=tail) for part in (0, 1) for unit in units]


def cut(documents: Documents, unit: Unit) -> Documents:
    """The part of each document that belongs in this unit. Each part is a record."""
    wholes, is_tail = list(documents.segments), bool(unit.val_fraction)
    borders = [_border(text, unit.tail) for text in wholes]
    parts = [t[at:] if is_tail else t[:at] for t, at in zip(wholes, borders, strict=True)]
    # Both parts keep the whole text's hash as read, so that a takedown reaches all of it.
    documents = documents.with_read_hashes().with_texts(Texts.of(parts))
    if WHOLE_RECORD in documents.fields:  # A function may take the text from there.
        for record, whole, part in zip(documents.fields[WHOLE_RECORD], wholes, parts, strict=True):
            _replace_text(record, whole.decode(), part.decode())
    if not is_tail:
        return documents
    # The unit of starts accounts for the records that the reader dropped.
    return replace(documents.select(documents.segments.lengths > 0), drops=(), repaired=0)


def _replace_text(record: object, whole: str, part: str) -> None:
    if isinstance(record, dict):
        for key, value in record.items():
            if isinstance(value, str) and value == whole:
                record[key] = part
            _replace_text(value, whole, part)


def _border(text: bytes, tail: float) -> int:
    """At the end of a paragraph, a line or a word if one is near, and never inside a character."""
    if len(text) < _SHORTEST_BYTES:
        return len(text)
    target = int(len(text) * (1 - tail))
    earliest = target - min(len(text) - target, target) // 4
    for ending in b"\n\n", b"\n", b" ":
        if (at := text.rfind(ending, earliest, target)) >= 0:
            return at + len(ending)
    return len(text[:target].decode(errors="ignore").encode())

"""Tells the markers that a recipe writes, which are tokens, from those that the corpus quotes.

A template's places are known. A function only returns a text, so a marker in that text is its own
unless the record spells the same one. Then the words on either side tell the two apart, and where
they cannot, the marker stays text.

The places of the recipe's own markers travel with the documents, from step to step, in `fields`.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import pairwise, zip_longest
from typing import Any, NamedTuple

import numpy as np

from prep.core.documents import WHOLE_RECORD, Documents
from prep.steps.plain import Template
from prep.steps.step import Step
from prep.tokenization import Encoder, Tokenizer
from prep.tokenization.marked import MarkedEncoder
from prep.tokenization.marker_table import MarkerTable, Place, Places, between

# For each document, None or a dict from a segment's number in it to the places of its tokens.
_OWN = "*own markers"
_QUOTES = "*quotes a marker"  # For each document, None or a marker that is text in it.
_ROW = "*row"

_SIDE_BYTES = 12
# A side is compared without its case, spaces and punctuation, which functions often tidy.
_IGNORED = bytes(byte for byte in range(128) if not chr(byte).isalnum())


class _Marked(NamedTuple):
    text: bytes
    places: list[Place]

    def gaps(self, marker: bytes) -> list[bytes]:
        """The letters and digits before each place of this marker, and after the last."""
        gaps: list[list[bytes]] = [[]]
        for piece, place in zip_longest(between(self.text, self.places), self.places):
            gaps[-1].append(piece)
            gaps += [[]] if place and place[1] == marker else []
        return [b"".join(gap).translate(None, _IGNORED).lower() for gap in gaps]

    def sides(self, marker: bytes) -> dict[Place, tuple[bytes, bytes]]:
        """What is just before and just after each place of this marker."""
        places = (place for place in self.places if place[1] == marker)
        sides = ((a[-_SIDE_BYTES:], b[:_SIDE_BYTES]) for a, b in pairwise(self.gaps(marker)))
        return dict(zip(places, sides, strict=True))


def written_by(step: Step, table: MarkerTable) -> Collection[bytes]:
    """The markers that a step may write."""
    if step.name == "function":
        return table.ids.keys()
    settings = step.key().values() if step.name in ("template", "pii") else ()
    texts = (text.encode() for text in settings if isinstance(text, str))
    return {marker for text in texts for _, marker in table.find_in(text)}


def apply_step(step: Step, documents: Documents, table: MarkerTable) -> Documents:
    """`step.apply`, which also notes where the recipe's own markers are afterwards."""
    written = written_by(step, table)
    if table.all_tokens or not (written or _OWN in documents.fields):
        return step.apply(documents)
    after = step.apply(_with(documents, _ROW, np.arange(len(documents))))
    found, each = table.find(after.segments), documents.sequences_each
    found_before, own_before = table.find(documents.segments) if found else {}, _own(documents)
    around = step.template.encode().split(b"{text}") if isinstance(step, Template) else []
    template = [_Marked(piece, table.find_in(piece)) for piece in around]
    own = np.empty(len(after), object)
    for segment, places in found.items():
        row, side = divmod(segment, each)
        before = int(after.fields[_ROW][row]) * each + side
        old, new = documents.segments[before], after.segments[segment]
        mine = own_before.get(before, [])
        if new != old and template:
            mine = sorted(set(places).intersection(_in_template(template, len(old), mine)))
        elif new != old:
            record = after.fields[WHOLE_RECORD][row] if step.name == "function" else None
            markers = {m for _, m in places if m in written} | {m for _, m in mine}
            was, now = _Marked(old, found_before.get(before, [])), _Marked(new, places)
            quoted = set(was.places).difference(mine)
            mine = sorted(
                place
                for marker in markers
                for place in _not_quoted(marker, now, was, quoted, _quoting(record, marker, table))
            )
        if mine:
            own[row] = {**(own[row] or {}), side: mine}
    return _with(after, _OWN, own)


def encode(documents: Documents, tokenizer: Tokenizer, encoder: Encoder, threads: int) -> Documents:
    """`documents.encoded`, with the markers that are tokens. `count` then takes the result."""
    table, each = tokenizer.markers, documents.sequences_each
    if not (found := table.find(documents.segments)):
        return documents.encoded(encoder, threads)
    tokens = found if table.all_tokens else _own(documents)
    own, quotes = np.empty((2, len(documents)), object)
    for segment, places in found.items():
        if segment in tokens:
            own[segment // each] = True
        if len(places) > len(tokens.get(segment, ())):
            _, marker = min(set(places).difference(tokens.get(segment, ())))
            quotes[segment // each] = marker.decode()
    documents = _with(_with(documents, _OWN, own), _QUOTES, quotes)
    documents = documents.encoded(MarkedEncoder(tokenizer, encoder, tokens), threads)
    return _without_bos(documents, tokenizer) if table.bos_is_implied else documents


def with_own(documents: Documents, places: Places) -> Documents:
    """For `encode`: plain texts in which the recipe wrote the markers at these places."""
    own = np.empty(len(documents), object)
    for row, its in places.items():
        own[row] = {0: its} if its else None
    return _with(documents, _OWN, own)


def count(documents: Documents) -> tuple[int, list[str]]:
    """How many encoded documents have a marker as a token, and one of each that quotes any."""
    own, quotes = (list(filter(None, documents.fields.get(name, ()))) for name in (_OWN, _QUOTES))
    return len(own), quotes


def _without_bos(documents: Documents, tokenizer: Tokenizer) -> Documents:
    """Without a BOS at the start of a sequence, since the build puts one there."""
    ids = documents.ids
    assert ids is not None
    doubled = (ids.values[ids.offsets[:-1]] == tokenizer.prefix[0]) & (ids.lengths > 1)
    values = np.delete(ids.values, ids.offsets[:-1][doubled])
    return replace(documents, ids=ids.from_lengths(values, ids.lengths - doubled))


def _with(documents: Documents, name: str, values: Any) -> Documents:
    return replace(documents, fields={**documents.fields, name: values})


def _own(documents: Documents) -> Places:
    return {
        row * documents.sequences_each + side: places
        for row, sides in enumerate(documents.fields.get(_OWN, ()))
        for side, places in (sides or {}).items()
    }


def _in_template(template: list[_Marked], text_bytes: int, own: list[Place]) -> Iterator[Place]:
    """Where the template's markers come to lie, and the recipe's own that the text already had."""
    offset = 0
    for piece, places in template:
        yield from ((offset + start, marker) for start, marker in places)
        offset += len(piece)
        yield from ((offset + start, marker) for start, marker in own)
        offset += text_bytes


def _not_quoted(
    marker: bytes, now: _Marked, was: _Marked, quoted: set[Place], fields: Iterator[_Marked]
) -> list[Place]:
    """The places of a marker in a rewritten text, less those that came from the corpus.

    `quoted` has the corpus's places in the text as it `was`, and `fields` the record's own texts.
    """
    in_text = [s for place, s in was.sides(marker).items() if place in quoted] if quoted else []
    quotes = in_text + [sides for each in fields for sides in each.sides(marker).values()]
    if not quotes:
        return [place for place in now.places if place[1] == marker]
    outline = b"|".join(now.gaps(marker))
    for before, after in in_text:
        kept = (before and before + b"|" in outline) or (after and b"|" + after in outline)
        removed = (before or after) and before + after in outline
        if not (kept or removed):  # Then any of them could be this one.
            return []
    befores, afters = (tuple(filter(None, side)) for side in zip(*quotes, strict=True))
    return [
        place
        for place, (before, after) in now.sides(marker).items()
        if not (before.endswith(befores) or after.startswith(afters))
    ]


def _quoting(value: object, marker: bytes, table: MarkerTable) -> Iterator[_Marked]:
    """The texts anywhere in a record that spell this marker. A function may have copied them."""
    waiting = [value]
    while waiting:
        value = waiting.pop()
        if isinstance(value, dict | list | tuple):
            waiting += value.values() if isinstance(value, dict) else value
        elif isinstance(value, str | bytes):
            text = value.encode(errors="replace") if isinstance(value, str) else value
            if marker in text:
                yield _Marked(text, table.find_in(text))

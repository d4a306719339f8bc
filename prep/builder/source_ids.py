"""What a build takes from the ids of a dataset that is its source.

With the same tokenizer and the same text, they are copied. Otherwise they still tell which of the
special tokens that a text spells were tokens, and not just quoted.
"""

import json
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prep.core.columns import SourceIds
from prep.core.documents import Documents
from prep.core.ragged import Ragged
from prep.dataset.manifest import TokenizerInfo
from prep.dataset.text import Decoder
from prep.sources import SourceFile
from prep.steps.markers import with_own
from prep.tokenization import Tokenizer
from prep.tokenization.marker_table import MarkerTable, Place
from prep.tokenization.tokenizer import DEFINITION, MODEL


def has_same_ids(file: SourceFile, tokenizer: Tokenizer) -> bool:
    """Whether this tokenizer would give the shard's text the very ids that it has."""

    def encoding(info: TokenizerInfo) -> tuple[object, ...]:
        markers = info.bos_id, info.appends_eos and info.eos_id, info.appends_eos, info.unk_id
        return info.files[DEFINITION], info.files.get(MODEL), markers

    if not file.stored or tokenizer.markers.all_tokens:
        return False
    return encoding(file.stored.tokenizer) == encoding(tokenizer.info)


def taken_out(documents: Documents) -> tuple[Documents, Ragged]:
    """A batch without the source's ids, and those."""
    columns = dict(documents.columns)
    ids: Ragged = columns.pop(SourceIds.NAME).values
    return replace(documents, columns=columns), ids


def with_markers(documents: Documents, file: SourceFile, table: MarkerTable) -> Documents:
    """Notes the markers that were tokens in the source, so that they stay tokens."""
    if not (spelled := table.find(documents.segments)):
        return documents
    from prep.readers.stored import decoder_of  # Late, as every format is.

    decoder, ids = decoder_of(file), documents.columns[SourceIds.NAME].values
    own = {
        row: _tokens_among(places, ids.view(slice(row, row + 1)).values, decoder)
        for row, places in spelled.items()
    }
    return with_own(documents, own)


def _tokens_among(places: list[Place], ids: NDArray[Any], decoder: Decoder) -> list[Place]:
    """For each special id, the place of that marker that is nearest to where the id decodes to."""
    special, tokens = _special_ids(decoder.definition), set[Place]()
    for marker in {marker for _, marker in places} & special.keys():
        if not len(positions := np.flatnonzero(ids == special[marker])):
            continue
        before = Ragged.from_lengths(ids[: positions[-1]], np.diff(positions, prepend=0))
        # With no true size given, nothing is trimmed from a piece.
        offsets = decoder.segments(before, np.full(len(before), -2)).offsets[1:]
        starts = np.array([start for start, its in places if its == marker])
        if len(starts) > len(offsets):
            starts = starts[((starts[:-1] + starts[1:]) / 2).searchsorted(offsets)]
        tokens.update((start, marker) for start in starts.tolist())
    return sorted(tokens)


@lru_cache(maxsize=2)
def _special_ids(definition: bytes) -> dict[bytes, int]:
    added = json.loads(definition)["added_tokens"]
    return {token["content"].encode(): token["id"] for token in added if token["special"]}

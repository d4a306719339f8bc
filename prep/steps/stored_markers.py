"""Works out from a stored document's ids which of the markers in its text are tokens.

A shard does not say which markers the recipe wrote and which the corpus quoted. But a document
that is tokenized again must treat each as before, and only one choice of them gives its ids.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prep.core.documents import ORIGIN, Documents
from prep.core.errors import DataError
from prep.core.ragged import Texts
from prep.steps import markers
from prep.tokenization import Encoder, Tokenizer
from prep.tokenization.marker_table import Place, Places

_Encode = Callable[[bytes, list[Place]], list[int]]  # A text, and its markers that are tokens.


def places_left(
    documents: Documents, cuts: NDArray[Any], tokenizer: Tokenizer, encoder: Encoder
) -> Places:
    """Where the markers that are tokens come to lie, once these lines are cut from the texts."""
    table, left = tokenizer.markers, Places()
    assert documents.ids is not None
    encode, owners = partial(_encode, tokenizer, encoder), cuts["document"].astype(np.int64)
    for row, found in ({} if table.all_tokens else table.find(documents.texts)).items():
        ids = documents.ids.view(slice(row, row + 1)).values.tolist()
        its = cuts[slice(*owners.searchsorted([row, row + 1]))]
        starts, ends = its["start"].tolist(), its["end"].tolist()
        lost = np.cumsum([0, *(its["end"] - its["start"]).tolist()]).tolist()
        for start, marker in _tokens_among(found, documents.texts[row], ids, tokenizer, encode):
            before = bisect_left(starts, start + len(marker))
            if not before or ends[before - 1] <= start:
                left.setdefault(row, []).append((start - lost[before], marker))
    return left


def _tokens_among(
    found: list[Place], text: bytes, ids: list[int], tokenizer: Tokenizer, encode: _Encode
) -> list[Place]:
    for guess in [], found:
        if encode(text, guess) == ids:
            return guess
    markers_by_id = {tokenizer.markers.ids[marker]: marker for _, marker in found}

    def through(own: list[Place], place: Place) -> list[int]:
        return encode(text[: place[0] + len(place[1])], [*own, place])

    # A BOS that starts the text may have been left to the build, and so be missing from the ids.
    for own in list[Place](), found[:1]:
        for count, token in enumerate(ids, 1):
            if marker := markers_by_id.get(token):
                after = own[-1][0] if own else -1
                places = [place for place in found if place[1] == marker and place[0] > after]
                n = bisect_left(places, count, key=lambda place: len(through(own, place)))
                if n < len(places) and through(own, places[n]) == ids[:count]:
                    own.append(places[n])
        if encode(text, own) == ids:
            return own
    raise DataError(
        f"A document spells {found[0][1].decode()} both as text and as a token, and its ids do not "
        'tell which is which, so no line can be cut from it. Set tokenizer.markers = "tokens", or '
        "turn clean.dedup_paragraphs off."
    )


def _encode(tokenizer: Tokenizer, encoder: Encoder, text: bytes, own: list[Place]) -> list[int]:
    document = Documents(Texts.of([text]), np.ones(1, np.int64), np.zeros(1, ORIGIN))
    ids = markers.encode(markers.with_own(document, {0: own}), tokenizer, encoder, 1).ids
    assert ids is not None
    return list(ids.values.tolist())

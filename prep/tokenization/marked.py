"""Encoding texts in which some markers are tokens.

`tokenizers` cuts a text at its special tokens and encodes each piece alone. Doing the same here
gives its ids from any engine, while a marker that is not cut at stays text.
"""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from prep.core.ragged import Ragged, Texts
from prep.recipe.settings import TokenizerSettings
from prep.tokenization import definition as definitions
from prep.tokenization.encoding import Encoder
from prep.tokenization.marker_table import Place, Places, between
from prep.tokenization.resolving import resolve
from prep.tokenization.tokenizer import DEFINITION, Tokenizer

_encoders: dict[
    str, Encoder | None
] = {}  # By fingerprint, since a worker needs one for every batch.


@dataclass(frozen=True)
class MarkedEncoder:
    """An encoder for one batch, whose markers at these `places` are tokens."""

    tokenizer: Tokenizer
    encoder: Encoder
    places: Places

    def encode(self, texts: Texts, threads: int) -> Ragged:
        rows = np.array(sorted(self.places), np.intp)
        cut = [self._cut(texts[row], self.places[row]) for row in rows.tolist()]
        heads = texts.replace(rows, Texts.of(pieces[0] for pieces, _ in cut))
        ids = self.encoder.encode(heads, threads).astype(np.int32)
        if not cut:
            return ids
        encoder = _after_markers(self.tokenizer) or self.encoder
        tails = encoder.encode([piece for pieces, _ in cut for piece in pieces[1:]], threads)

        # Each marker goes before its piece, and those of a text go after that text's first piece.
        markers = [self.tokenizer.markers.ids[marker] for _, each in cut for marker in each]
        added = np.insert(tails.values.astype(np.int32), tails.offsets[:-1], markers)
        owners = rows.repeat([len(each) for _, each in cut]).repeat(tails.lengths + 1)
        lengths = ids.lengths + np.bincount(owners, minlength=len(ids))
        return Ragged.from_lengths(np.insert(ids.values, ids.offsets[owners + 1], added), lengths)

    def _cut(self, text: bytes, places: list[Place]) -> tuple[list[bytes], list[bytes]]:
        """The pieces of text, and the markers between them."""
        table = self.tokenizer.markers
        pieces, markers = between(text, places), [marker for _, marker in places]
        for number, marker in enumerate(markers):
            if marker in table.strips_left:
                pieces[number] = pieces[number].decode().rstrip(definitions.SPACES).encode()
            if marker in table.strips_right:
                pieces[number + 1] = pieces[number + 1].decode().lstrip(definitions.SPACES).encode()
        return pieces, markers


def prompt_ids(folder: Path, prompt: str) -> list[int]:
    """For `trainer.sample`. Whoever types a marker in a prompt means the token."""
    tokenizer = resolve(TokenizerSettings(str(folder.absolute()), eos=False, bos=False))
    texts = Texts.of([prompt.encode(errors="replace")])
    encoder = MarkedEncoder(tokenizer, Encoder(tokenizer), tokenizer.markers.find(texts))
    return list(map(int, encoder.encode(texts, 1).values))


def _after_markers(tokenizer: Tokenizer) -> Encoder | None:
    """An encoder for the pieces after the first, if the tokenizer treats that one differently."""
    if (key := tokenizer.fingerprint) not in _encoders:
        definition, encoder = definitions.outline(tokenizer.files[DEFINITION]), None
        if definitions.drop_start_space(definition):
            files = {DEFINITION: definitions.dump(definition)}
            encoder = Encoder(replace(tokenizer, files=files, suspects=None))
        _encoders[key] = encoder
    return _encoders[key]

"""The parts of the page that read tokens: the commonest ones, and sample documents."""

from dataclasses import dataclass

import numpy as np

from prep.dataset import Origin, Split
from prep.dataset.order import shuffled
from prep.packing.layout import Array
from prep.report.passages import sequences
from prep.report.sampling import sample_ids
from prep.tokenization import Codec

MOST_TOKENS = 10_000_000

_COMMONEST = 20
_SAMPLES = 4
_SAMPLE_TOKENS = 150


@dataclass(frozen=True)
class Token:
    id: int
    text: str  # Empty for the first bytes of a character.


@dataclass(frozen=True)
class Frequencies:
    commonest: list[tuple[Token, float]]  # With its share of the tokens counted.
    counted: int
    distinct: int


@dataclass(frozen=True)
class Excerpt:
    tokens: list[Token]
    omitted: int


@dataclass(frozen=True)
class Sample:
    document: int
    origin: Origin
    excerpts: list[Excerpt]  # One, or an input and a target.


def count_tokens(split: Split, codec: Codec) -> Frequencies:
    ids, counts = np.unique(np.concatenate(sample_ids(split, MOST_TOKENS)), return_counts=True)
    total = int(counts.sum())
    # Decoded alone, a SentencePiece token would lose its leading space.
    before = codec.encode("a")
    commonest = [
        (Token(int(ids[at]), codec.pieces([*before, ids[at]])[-1]), int(counts[at]) / total)
        for at in np.argsort(-counts, kind="stable")[:_COMMONEST]
    ]
    return Frequencies(commonest, total, len(ids))


def sample_documents(split: Split, codec: Codec) -> list[Sample]:
    numbers = shuffled(np.arange(min(_SAMPLES, len(split))), len(split), seed=0)
    return [
        Sample(n, split.origin(n), [_excerpt(ids, codec) for ids in sequences(split, n)])
        for n in sorted(numbers.tolist())
    ]


def _excerpt(ids: Array, codec: Codec) -> Excerpt:
    # Decoding a little further keeps a character that the cut would break from reading as damage.
    pieces = codec.pieces(ids[: _SAMPLE_TOKENS + 4])
    tokens = list(map(Token, ids[:_SAMPLE_TOKENS].tolist(), pieces))
    return Excerpt(tokens, len(ids) - len(tokens))

"""The commonest tokens, and sample documents cut into their tokens."""

from dataclasses import dataclass, replace

import numpy as np

from prep.core.documents import Origin
from prep.dataset import Split
from prep.dataset.packing.layout import Array
from prep.dataset.shuffle import shuffled
from prep.report.lengths import sample_ids
from prep.report.passages import mask_of, sequences
from prep.tokenization import Codec

MOST_TOKENS = 10_000_000

_COMMONEST = 20
_SAMPLES = 4
_SAMPLE_TOKENS = 150
_MOST_CHAT_TOKENS = 2000


@dataclass(frozen=True)
class Token:
    id: int
    text: str  # Empty for the first bytes of a character.
    learned: bool = True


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

    def excerpts(document: int) -> list[Excerpt]:
        if split.masked:
            return [_chat_excerpt(split[document], mask_of(split, document), codec)]
        return [_excerpt(ids, codec) for ids in sequences(split, document)]

    return [Sample(n, split.origin(n), excerpts(n)) for n in sorted(numbers.tolist())]


def _chat_excerpt(ids: Array, learned: Array, codec: Codec) -> Excerpt:
    """It goes on into the first answer, unless that is very far."""
    size = min(int(learned.argmax()) + _SAMPLE_TOKENS, _MOST_CHAT_TOKENS)
    excerpt = _excerpt(ids, codec, size)
    marked = zip(excerpt.tokens, learned[:size].tolist(), strict=True)
    return replace(excerpt, tokens=[replace(token, learned=bit) for token, bit in marked])


def _excerpt(ids: Array, codec: Codec, size: int = _SAMPLE_TOKENS) -> Excerpt:
    # Decode a few more tokens, or a character that spans the cut would show as U+FFFD.
    texts = codec.pieces(ids[: size + 4])
    tokens = list(map(Token, ids[:size].tolist(), texts))
    return Excerpt(tokens, len(ids) - len(tokens))

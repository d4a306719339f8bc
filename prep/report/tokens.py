"""For the HTML page: the commonest tokens, each file's share of them, and sample documents."""

import os
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from prep.dataset import Origin, Split
from prep.dataset.order import shuffled
from prep.dataset.packing.layout import Array
from prep.report.lengths import sample_ids
from prep.report.passages import mask_of, sequences
from prep.tokenization import Codec

MOST_TOKENS = 10_000_000

_COMMONEST = 20
_MOST_SHARES = 10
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


@dataclass(frozen=True)
class Share:
    name: str
    tokens: int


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


def shares_by_file(split: Split) -> list[Share]:
    """Largest first: files, or the top folders where files are too many, and then the rest."""
    tokens = _tokens_by_file(split)
    if len(tokens) > _MOST_SHARES:
        tokens = _by_folder(tokens)
    shares = [Share(*item) for item in tokens.most_common()]
    if len(shares) <= _MOST_SHARES:
        return shares
    shown, rest = shares[: _MOST_SHARES - 1], shares[_MOST_SHARES - 1 :]
    return [*shown, Share(f"{len(rest):,} others", sum(share.tokens for share in rest))]


def _tokens_by_file(split: Split) -> Counter[str]:
    tokens: Counter[str] = Counter()
    for number, shard in enumerate(split.shards):
        paths = [path for path, _, _ in split.shard_origins(number)]
        totals = [shard.tokens]
        if len(paths) > 1:
            files = np.repeat(split.shard_docs(number)["file"], split.per_document)
            sums = np.bincount(files, split.shard_index(number)[0], len(paths))
            totals = sums.astype(np.int64).tolist()
        for path, total in zip(paths, totals, strict=True):
            tokens[path] += total
    return +tokens


def _by_folder(files: Counter[str]) -> Counter[str]:
    depth = os.path.commonprefix(list(files)).rfind("/") + 1  # noqa: RUF071
    folders: Counter[str] = Counter()
    for path, tokens in files.items():
        folders[path[: path.find("/", depth) + 1] or path] += tokens
    return folders

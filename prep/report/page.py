"""`prep inspect --html`: the report as one file, with no script and nothing to fetch.

Beside the summary's tables it has what only a page can show: the commonest tokens, sample
documents, each file's share of the tokens, and a histogram of the documents' lengths.
"""

import itertools
import math
import os
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import jinja2
import numpy as np

from prep.core.errors import ShardmillError
from prep.core.files import write_atomically
from prep.core.printable import printable, some_of
from prep.core.tables import count, percent, size
from prep.dataset import Dataset, Origin, Split
from prep.dataset.packing.layout import Array
from prep.dataset.shuffle import shuffled
from prep.report import tables
from prep.report.lengths import sample_ids, sorted_lengths
from prep.report.passages import mask_of, sequences
from prep.report.summary import Summary
from prep.tokenization import Codec, load_codec

MOST_TOKENS = 10_000_000

_COMMONEST = 20
_MOST_SHARES = 10
_SAMPLES = 4
_SAMPLE_TOKENS = 150
_MOST_CHAT_TOKENS = 2000
_BARS = 44
_MOST_TICKS = 7


def write_page(dataset: Dataset, summary: Summary, path: Path) -> None:
    page = render(dataset, summary).encode()
    try:
        if path.exists() and not path.is_file():  # Such as /dev/stdout, which must not be replaced.
            path.write_bytes(page)
        else:
            write_atomically(Path(os.path.realpath(path)), page)
    except OSError as error:
        raise ShardmillError(
            f"Cannot write {path}: {error.strerror}. Give --html another file."
        ) from error


def render(dataset: Dataset, summary: Summary) -> str:
    train = dataset["train"]
    charts: dict[str, object] = {}
    if train.tokens:
        codec = load_codec(dataset.tokenizer_path)
        charts = {
            "histogram": histogram(sorted_lengths(train), summary.seq_len),
            "shares": shares_by_file(train),
            "frequencies": count_tokens(train, codec),
            "samples": sample_documents(train, codec),
        }
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("prep.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "count": count,
        "percent": percent,
        "size": size,
        "some_of": some_of,
        "css": "{:.3%}".format,
        "visible": _visible,
    }
    page = environment.get_template("page.html").render(charts, summary=summary, tables=tables)
    return printable(page)


def _visible(text: str) -> str:
    """A lone token, with its white space made visible."""
    return text.replace(" ", "␣").replace("\n", "↵").replace("\t", "⇥")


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
class FileShare:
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


def shares_by_file(split: Split) -> list[FileShare]:
    """Largest first: files, or the top folders where files are too many, and then the rest."""
    tokens = _tokens_by_file(split)
    if len(tokens) > _MOST_SHARES:
        tokens = _by_folder(tokens)
    shares = [FileShare(*item) for item in tokens.most_common()]
    if len(shares) <= _MOST_SHARES:
        return shares
    shown, rest = shares[: _MOST_SHARES - 1], shares[_MOST_SHARES - 1 :]
    return [*shown, FileShare(f"{len(rest):,} others", sum(share.tokens for share in rest))]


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


@dataclass(frozen=True)
class Bar:
    """Its width and height are shares of the chart's."""

    shortest: int
    longest: int
    share: float  # Of the documents.
    width: float
    height: float


@dataclass(frozen=True)
class Histogram:
    bars: list[Bar]
    ticks: dict[int, float]  # Length -> position on a log axis, from 0 to 1.
    too_long: float  # The share of documents that are longer than a row.


def histogram(lengths: Array, seq_len: int) -> Histogram:
    """`lengths` is sorted. Each bar holds the lengths above one edge and up to the next."""
    low = max(0, int(lengths[0] - 1).bit_length() - 1) if lengths[0] else 0
    high = max(low + 2, int(lengths[-1] - 1).bit_length())
    edges = _edges(low, high, seq_len)
    within = lengths.searchsorted(np.minimum(edges, lengths[-1]).astype(lengths.dtype), "right")
    shares = np.diff(within[1:], prepend=0) / len(lengths)
    widths = np.diff(np.log2(edges)) / (high - low)
    # Short lengths make bars of unequal width, so it is the area that shows the share.
    heights = shares / widths / np.max(shares / widths)
    bars = [
        Bar(edge + 1 if number else min(edge + 1, int(lengths[0])), next_edge, *figures)
        for number, ((edge, next_edge), *figures) in enumerate(
            zip(itertools.pairwise(edges), shares, widths, heights, strict=True)
        )
    ]
    powers = range(low, high + 1, math.ceil((high - low + 1) / _MOST_TICKS))
    return Histogram(
        bars=bars,
        ticks={2**power: (power - low) / (high - low) for power in powers},
        too_long=int(np.count_nonzero(lengths > seq_len)) / len(lengths),
    )


def _edges(low: int, high: int, seq_len: int) -> list[int]:
    """From 2**low to 2**high. The nearest moves onto `seq_len`, so that no bar straddles it."""
    first, *inner, last = sorted(
        {round(edge) for edge in np.logspace(low, high, _BARS + 1, base=2)}
    )
    if first < seq_len < last:
        inner[int(np.argmin(np.abs(np.log(np.divide(inner, seq_len)))))] = seq_len
    return [first, *inner, last]

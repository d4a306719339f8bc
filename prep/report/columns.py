"""What each column holds: percentiles for numbers and times, and the commonest values for the rest.

Figures are exact up to a number of documents. Past that they come from a sample of that size,
which spans the split, so time and memory are bounded.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from prep.core.columns import TOKENS, Column, Strings
from prep.core.ragged import Mask
from prep.dataset import Split
from prep.dataset.columns import column_types, read_column
from prep.dataset.packing.layout import Array
from prep.report.lengths import sorted_lengths

MOST_NUMBERS = 20_000_000
MOST_TEXTS = 500_000
_LEAST_SHARDS = 100  # In a sample. A column's file is read whole, so not every shard's can be.
_COMMONEST = 10
_VALUE_BYTES = 200  # A longer text is counted by its start and its hash.
COUNTED_TYPES = ("text", "bool")


@dataclass(frozen=True)
class Value:
    value: str | bool
    documents: int
    share: float  # Of all documents, null or not.


@dataclass(frozen=True)
class Counts:
    nulls: int
    estimated: bool
    commonest: list[Value]


def describe_columns(split: Split) -> dict[str, dict[str, Any]]:
    """By name, as `prep inspect --json` gives them."""
    described = {}
    for name, type in column_types(split.shards).items() if len(split) else ():
        is_counted = type in COUNTED_TYPES
        figures = asdict(count_values(split, name)) if is_counted else _percentiles(split, name)
        described[name] = {"type": type} | figures
    return described


def count_values(split: Split, name: str, group: Callable[[str], str] | None = None) -> Counts:
    """`group` maps a text to what is counted in its place, as an address to its domain."""
    counts, sampled = Counter[Any](), 0
    for _, rows, column in sample_column(split, name, MOST_TEXTS):
        sampled += len(rows)
        values = column.select(is_known(column)).values
        if not isinstance(column, Strings):
            counts.update(values.tolist())
        elif group:
            counts.update(group(text.decode()).encode()[:_VALUE_BYTES] for text in values)
        else:
            counts.update(map(_shortened, values))
    scale = len(split) / sampled
    # In a sample, a value that was met once stands for no more than itself.
    commonest = [
        Value(
            _shown(value),
            round(n * scale) if n > 1 else 1,
            n / sampled if n > 1 else 1 / len(split),
        )
        for value, n in counts.most_common(_COMMONEST)
    ]
    return Counts(round((sampled - counts.total()) * scale), sampled < len(split), commonest)


def _shortened(text: bytes) -> bytes:
    if len(text) <= _VALUE_BYTES:
        return text
    return text[:_VALUE_BYTES] + xxhash.xxh3_64_digest(text)


def _shown(value: bytes | bool) -> str | bool:
    if isinstance(value, bool):
        return value
    return value[:_VALUE_BYTES].decode(errors="ignore") + "…" * (len(value) > _VALUE_BYTES)


def _percentiles(split: Split, name: str) -> dict[str, Any]:
    """Each is the lowest value that at least that share of the known values stay within."""
    values, sampled = _sorted_values(split, name)
    ranks = {"min": 0} | {f"p{p}": -(-len(values) * p // 100) - 1 for p in range(1, 100)}
    return {
        "nulls": round((sampled - len(values)) * len(split) / sampled),
        "estimated": sampled < len(split),
    } | {
        key: _plain(values[n]) if len(values) else None for key, n in (ranks | {"max": -1}).items()
    }


def _sorted_values(split: Split, name: str) -> tuple[NDArray[Any], int]:
    """Those that are known, and how many documents were looked at."""
    if name == TOKENS:
        return (lengths := sorted_lengths(split)), len(lengths)
    values, known, sampled = np.empty(0), 0, 0
    for _, rows, column in sample_column(split, name, MOST_NUMBERS):
        if not sampled:  # One array, since joining the parts would take twice the memory.
            values = np.empty(min(len(split), MOST_NUMBERS), column.values.dtype)
        part = column.values[is_known(column)]
        values[known : known + len(part)] = part
        known, sampled = known + len(part), sampled + len(rows)
    values[:known].sort()
    return values[:known], sampled


def _plain(value: Any) -> float | str:
    number: float = value.item()
    return f"{value.item().isoformat()}Z" if isinstance(value, np.datetime64) else number


def is_known(column: Column) -> Mask:
    """JSON has no NaN and no infinity, so those count as null."""
    known = np.ones(len(column.values), bool) if column.nulls is None else ~column.nulls
    return known if isinstance(column, Strings) else known & np.isfinite(column.values)


def sample_column(split: Split, name: str, most: int) -> Iterator[tuple[int, Array, Column]]:
    """For some shards: the number of each, some of its rows, and their values."""
    for shard, rows in _sample_rows(np.diff(split.first_documents), most):
        if split.dataset.cached:
            column = split.shard_column(shard, name)
        else:  # A map of it would stay in memory.
            column = read_column(split.dataset.store, split.shards[shard], name)
        yield shard, rows, column if len(rows) == len(column.values) else column.take(rows)


def _sample_rows(sizes: Array, most: int) -> Iterator[tuple[int, Array]]:
    """The same share of each of some shards, which come from all over the split."""
    random, total = np.random.default_rng(0), int(sizes.sum())
    wanted = min(len(sizes), max(_LEAST_SHARDS, len(sizes) * most // total))
    borders = np.arange(wanted + 1) * len(sizes) // wanted
    shards = random.integers(borders[:-1], borders[1:])
    ends = sizes[shards].cumsum()
    quotas = np.diff(ends * min(most, ends[-1]) // ends[-1], prepend=0)
    for shard, size, quota in zip(shards.tolist(), sizes[shards], quotas, strict=True):
        if quota == size:
            yield shard, np.arange(size)
        elif quota:
            yield shard, np.sort(random.choice(size, quota, replace=False))

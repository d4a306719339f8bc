"""The rules of [select], and what they make of one shard's columns.

`where` needs only a document's own values. `top` and `tokens` each rank the training documents
that are left, and keep those before a border, which threshold.py finds over the whole corpus.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from prep.core.columns import COPIES, TOKENS, Column, Strings
from prep.core.errors import DataError, UsageError
from prep.core.printable import did_you_mean, some_of
from prep.core.ragged import Mask
from prep.dataset.columns import read_column
from prep.dataset.files import read_checked
from prep.dataset.index import DOCS
from prep.dataset.manifest import Shard
from prep.recipe.settings import SelectSettings
from prep.select.threshold import Rank, Ranked, come_before
from prep.steps.where import COMPARISONS, Condition, Where
from prep.store import Store

REASONS = ["select.where", "select.top", "select.tokens"]

_SIGN, _NULL = np.uint64(2**63), np.uint64(2**64 - 1)  # A null ranks after every value.
_ODD = np.uint64(0x9E3779B97F4A7C15)
# What a column of each type holds, and the kinds of value that it can be compared with.
_HOLDS = {"text": "text", "timestamp": "dates", "bool": "true or false"}
_COMPARABLE = {
    "numbers": ("number", "truth"),  # A function's true and false are stored as 1 and 0.
    "text": ("text", "moment"),  # JSON and CSV spell dates as text.
    "dates": ("moment",),
    "true or false": ("truth",),
}


@dataclass(frozen=True)
class Rules:
    settings: SelectSettings
    # The first document that is left out, once that is known. None if none is.
    top_borders: Mapping[str, Rank | None] = field(default_factory=dict)
    tokens_border: Rank | None = None
    cutoffs: Mapping[str, float | None] = field(
        default_factory=dict
    )  # The lowest that `top` keeps.

    @cached_property
    def groups(self) -> tuple[tuple[Condition, ...], ...]:
        """A document passes `where` if it meets every condition of any one."""
        where = self.settings.where
        return Where.parse(where, "select.where").groups if where else ()

    @property
    def conditions(self) -> list[Condition]:
        return [condition for group in self.groups for condition in group]

    def check_names(self, columns: Collection[str]) -> None:
        named = [("where", each.field) for each in self.conditions]
        for key, name in named + [("top", name) for name in self.settings.top]:
            if name in columns:
                continue
            advice = "Define it in [score], or name it in source.keep_fields."
            advice = "Set clean.dedup, which counts them." if name == COPIES else advice
            raise UsageError(
                f"select.{key}: there is no column {name!r}.{did_you_mean(name, columns)} "
                f"The columns are: {some_of(sorted(columns), 40)}. {advice}"
            )

    def check_type(self, name: str, type: str, is_score: bool) -> None:
        holds = _HOLDS.get(type, "numbers")
        if name in self.settings.top and holds != "numbers":
            raise UsageError(f"select.top ranks by numbers, and the column {name} holds {holds}.")
        kinds = ("text",) if is_score and holds == "text" else _COMPARABLE[holds]
        for each in self.conditions:
            if each.field == name and each.kind not in kinds:
                raise UsageError(
                    f"select.where compares {name} with {each.value!r}, but that column holds "
                    f"{holds}. Write text in quotes, and numbers and dates without."
                )


class Placed(NamedTuple):
    shard: Shard
    first: int | None  # The number of its first training document. None for validation.


class ShardColumns:
    """Applies the rules to one shard. It reads only the files that they need."""

    def __init__(self, store: Store, rules: Rules, placed: Placed) -> None:
        self._store, self._rules, (self._shard, self._first) = store, rules, placed
        self._columns: dict[str, Column] = {}

    def verdicts(self) -> NDArray[np.int64]:
        """For each document, the place in `REASONS` of the first rule that drops it, or -1."""
        kept = [self._meets_where(), self._is_in_top(), self._is_in_budget()]
        return np.select([~each for each in kept], list(range(len(REASONS))), -1)

    def ranked_by(self, name: str) -> Ranked:
        ranks = self._top_ranks(name).compress(self._meets_where(), axis=0)
        return Ranked(ranks, np.ones(len(ranks), np.int64))

    def ranked_at_random(self) -> Ranked:
        left = self._meets_where() & self._is_in_top()
        return Ranked(
            self._random_ranks().compress(left, axis=0), self._column(TOKENS).values[left]
        )

    def lowest_in_top(self, name: str) -> float | None:
        values = self._column(name).values[self._meets_where() & self._is_in_top_of(name)]
        return values.min().item() if len(values) else None

    @cached_property
    def docs(self) -> NDArray[Any]:
        return np.frombuffer(read_checked(self._store, self._shard, self._shard.docs), DOCS)

    def _meets_where(self) -> Mask:
        groups = [np.all([*map(self._meets, each)], axis=0) for each in self._rules.groups]
        return np.any(groups, axis=0) if groups else np.ones(self._shard.documents, bool)

    def _meets(self, condition: Condition) -> Mask:
        column, known = self._column(condition.field), ~self._nulls(condition.field)
        if not known.any():  # A function that gave only nulls has not shown its type.
            return known
        if isinstance(column, Strings):
            return _texts_meeting(condition, column, known)
        values, wanted = _widened(column.values), condition.wanted()
        if isinstance(wanted, set):
            choices = [_as_numpy(each) for each in wanted]
            return known & np.isin(values, choices, invert=condition.comparison == "not in")
        return known & COMPARISONS[condition.comparison](values, _as_numpy(wanted))

    def _is_in_top(self) -> Mask:
        kept = np.ones(self._shard.documents, bool)
        for name in self._rules.settings.top:
            kept &= self._is_in_top_of(name)
        return kept

    def _is_in_top_of(self, name: str) -> Mask:
        if self._first is not None:
            kept = come_before(self._top_ranks(name), self._rules.top_borders[name])
        elif (cutoff := self._rules.cutoffs[name]) is None:
            kept = np.zeros(self._shard.documents, bool)
        else:
            kept = _widened(self._column(name).values) >= cutoff
        return kept & ~self._nulls(name)

    def _is_in_budget(self) -> Mask:
        if self._first is None or self._rules.tokens_border is None:
            return np.ones(self._shard.documents, bool)
        return come_before(self._random_ranks(), self._rules.tokens_border)

    def _top_ranks(self, name: str) -> NDArray[np.uint64]:
        """The highest value first. Ties go by the word of the hash that the split does not use."""
        values = _widened(self._column(name).values)
        bits = values.view(np.uint64)
        if values.dtype.kind == "f":
            descending = np.where(bits & _SIGN, bits, ~(bits | _SIGN))
        else:
            descending = ~(bits ^ _SIGN)
        return self._ranks(np.where(self._nulls(name), _NULL, descending), self.docs["hash"][:, 1])

    def _random_ranks(self) -> NDArray[np.uint64]:
        """Both words are mixed, or the sample would favour the winners of ties."""
        first, second = self.docs["hash"].T
        return self._ranks(first * _ODD ^ second, first)

    def _ranks(self, *words: NDArray[np.uint64]) -> NDArray[np.uint64]:
        """Copies of one text go by their place."""
        assert self._first is not None
        places = np.arange(self._first, self._first + self._shard.documents, dtype=np.uint64)
        return np.column_stack([*words, places])

    def _nulls(self, name: str) -> Mask:
        column = self._column(name)
        nulls = np.zeros(self._shard.documents, bool) if column.nulls is None else column.nulls
        return nulls if isinstance(column, Strings) else nulls | (column.values != column.values)

    def _column(self, name: str) -> Column:
        if name not in self._columns:
            self._columns[name] = read_column(self._store, self._shard, name)
        return self._columns[name]


def _widened(values: NDArray[Any]) -> NDArray[Any]:
    """To 64 bits, so that they compare as the numbers that a user sees. -0.0 becomes 0.0."""
    if values.dtype.kind == "M":
        return values
    return values.astype(np.float64) + 0.0 if values.dtype.kind == "f" else values.astype(np.int64)


def _as_numpy(value: Any) -> Any:
    if isinstance(value, datetime):
        return np.datetime64(value.astimezone(UTC).replace(tzinfo=None), "us")
    return value


def _texts_meeting(condition: Condition, column: Strings, known: Mask) -> Mask:
    compare, wanted = COMPARISONS[condition.comparison], condition.wanted()

    @lru_cache(maxsize=4096)  # Labels and languages repeat.
    def meets(value: bytes) -> bool:
        if not value and condition.kind != "text":
            return False
        try:
            return compare(condition.convert(value.decode()), wanted)
        except ValueError:
            raise DataError(
                f"select.where compares {condition.field} with a date, but that column holds "
                f"{value.decode()[:80]!r}, which is no date in ISO 8601."
            ) from None

    met: Mask = np.fromiter(map(meets, column.values), bool, len(known))
    return known & met

"""Keeps the records whose fields pass some comparisons, written like pyarrow's `filters`."""

import operator
import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, time
from decimal import Decimal
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from prep.core import keys
from prep.core.documents import MISSING, PATH, Documents, Drops
from prep.core.errors import UsageError
from prep.core.printable import fold
from prep.steps.step import Step

COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "=": operator.eq,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "in": lambda value, choices: value in choices,
    "not in": lambda value, choices: value not in choices,
}


class Condition(NamedTuple):
    field: str
    comparison: str
    value: Any

    @property
    def convert(self) -> Callable[[Any], Any]:
        """Makes a value of its kind from a field's."""
        return _KINDS[type(self.value[0] if _is_list(self.value) else self.value)]

    @property
    def kind(self) -> str:
        """One of number, truth, moment and text."""
        return self.convert.__name__.lstrip("_")

    def wanted(self) -> Any:
        """Its value, or the set of them, in the form in which it is compared."""
        convert, value = self.convert, self.value
        return set(map(convert, value)) if _is_list(value) else convert(value)


@dataclass(frozen=True)
class Where(Step):
    """A record passes if it meets every condition of any one group. A null meets none."""

    groups: tuple[tuple[Condition, ...], ...]

    name = "where"

    @classmethod
    def parse(cls, filters: Sequence[Any], key: str = "clean.where") -> "Where":
        is_grouped = all(_is_list(item) and item and _is_list(item[0]) for item in filters)
        groups = filters if is_grouped else [filters]
        return cls(tuple(tuple(_parse_condition(item, key) for item in group) for group in groups))

    def record_fields(self) -> tuple[str, ...]:
        return tuple(condition.field for group in self.groups for condition in group)

    def key(self) -> dict[str, object]:
        return keys.where(self.groups)

    def reads_path(self) -> bool:
        return PATH in map(fold, self.record_fields())

    @cached_property
    def _converted(self) -> list[list[Condition]]:
        """Made once, since a list may hold millions of values."""
        return [[each._replace(value=each.wanted()) for each in group] for group in self.groups]

    def apply(self, documents: Documents) -> Documents:
        passed, problems = np.zeros(len(documents), bool), dict[int, str]()
        for group, converted in zip(self.groups, self._converted, strict=True):
            rows = np.flatnonzero(~passed).tolist()
            for given, condition in zip(group, converted, strict=True):
                values = documents.fields[condition.field]
                rows = _passing(rows, values, condition, given.convert, problems)
            passed[rows] = True
        bad = sorted(row for row in problems if not passed[row])
        sound = np.ones(len(documents), bool)
        sound[bad] = False
        if bad:
            size = documents.text_bytes(~sound)
            drops = Drops("bad", documents.origins[bad], [problems[row] for row in bad], size)
            documents = replace(documents.select(sound), drops=(*documents.drops, drops))
        return documents.drop(~passed[sound], "where")


def _passing(
    rows: list[int],
    column: Any,
    condition: Condition,
    convert: Callable[[Any], Any],
    problems: dict[int, str],
) -> list[int]:
    compare, wanted = COMPARISONS[condition.comparison], condition.value
    passing = []
    for row in rows:
        value = column[row]
        if value is None or value is MISSING or (convert is not _text and value == ""):
            continue
        try:
            if compare(convert(value), wanted):
                passing.append(row)
        except (TypeError, ValueError, OverflowError):
            # The value stays out of the message, which is stored.
            problems[row] = (
                f'field "{condition.field}" ({type(value).__name__}) is not {_NAMES[convert]}, '
                "which is what clean.where compares it with"
            )
    return passing


# Each of these takes a value of its kind, or the text that stands for one in CSV or JSON.


def _number(value: Any) -> int | float:
    if isinstance(value, int | float):
        return value
    if isinstance(value, str) and value.strip().lstrip("+-").isdecimal():
        return int(value)  # A long id would lose digits as a float.
    if isinstance(value, str | Decimal):
        return float(value)
    raise TypeError


def _truth(value: Any) -> bool:
    return bool(["false", "true", "0", "1"].index(str(value).strip().lower()) % 2)


def _moment(value: Any) -> datetime:
    """A date stands for its midnight, and a time with no zone is in UTC."""
    moment = datetime.fromisoformat(value.strip()) if isinstance(value, str) else value
    if not isinstance(moment, datetime):
        moment = datetime.combine(moment, time())
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, str):
        return value
    raise TypeError


_KINDS: dict[type, Callable[[Any], Any]] = {
    bool: _truth,
    int: _number,
    float: _number,
    date: _moment,
    datetime: _moment,
    str: _text,
}
_NAMES: dict[object, str] = {
    _truth: "true or false",
    _number: "a number",
    _moment: "a date in ISO 8601",
    _text: "text (write numbers and dates without quotes)",
}


def _parse_condition(item: Any, key: str) -> Condition:
    if not (_is_list(item) and len(item) == 3 and all(isinstance(part, str) for part in item[:2])):
        raise UsageError(
            f'{key} holds {item!r}. Write it as [["score", ">=", 3], ["lang", "in", ["en"]]].'
        )
    field, comparison, value = item
    if comparison not in COMPARISONS:
        raise UsageError(f"{key}: {comparison!r} is none of {', '.join(COMPARISONS)}.")
    if isinstance(value, set | frozenset):
        value = sorted(value, key=repr)
    takes_list = comparison.endswith("in")
    kinds = {_KINDS.get(type(each)) for each in (value if _is_list(value) else [value])}
    if takes_list != _is_list(value) or len(kinds) != 1 or None in kinds:
        needed = "a list of values of one kind" if takes_list else "one value"
        raise UsageError(
            f"{key}: {field} {comparison} takes {needed} (text, a number, a date, true or "
            f"false), not {reprlib.repr(value)}."
        )
    return Condition(field, comparison, value)


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)

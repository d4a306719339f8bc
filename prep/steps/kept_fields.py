"""`source.keep_fields`: turns fields of the records into columns.

A column has one type, which only the whole corpus can tell: one file may hold 3, the next 2.5 and
the last "n/a". So a unit stores each value spelled as text, and notes which kinds it met. Once all
units are done, `common_type` picks the type that holds every value, and `parse` converts to it.
"""

import json
import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Any

import numpy as np

from prep.core.columns import Column, Numbers, Strings, dtype_of
from prep.core.documents import FOUND_LANGUAGE, MISSING, PATH, UNTYPED, Documents
from prep.core.printable import fold
from prep.core.ragged import Texts

Kinds = set[tuple[str, str]]  # A column's name, and a kind of value that it holds.

_ADDED_BY_STEPS = {"language": FOUND_LANGUAGE}
# With a leading zero or a plus it is a code, such as a postcode or a telephone number.
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)((?:\.[0-9]+)?(?:[eE][-+]?[0-9]{1,3})?)")
# Semicolons part the cells where 1.200 may mean twelve hundred.
_MAYBE_THOUSANDS = re.compile(r"-?[1-9][0-9]{0,2}\.[0-9]{3}")
_LONGEST_INT64 = 20  # Characters.
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

# Each type with the kinds that it holds exactly. A "long" is a whole number too large for a float.
_TYPES = {
    "int64": {"int", "long"},
    "float64": {"int", "float"},
    "bool": {"bool"},
    "timestamp": {"moment"},
}


@dataclass(frozen=True)
class KeptFields:
    fields: Mapping[str, str] = field(
        default_factory=dict
    )  # By the name of the column that each becomes.

    def record_fields(self) -> tuple[str, ...]:
        return (*self.fields.values(), UNTYPED) if self.fields else ()

    def reads_path(self) -> bool:
        return PATH in map(fold, self.fields.values())

    def apply(self, documents: Documents) -> tuple[Documents, Kinds]:
        """The batch with a column of text for each field, and the kinds of value in those."""
        kinds = Kinds()
        for name, read in self.fields.items() if len(documents) else ():
            values = documents.fields.get(_ADDED_BY_STEPS.get(read, read), documents.fields[read])
            spelled = list(map(_spell, values, documents.fields[UNTYPED]))
            kinds |= {(name, kind) for kind, _ in spelled if kind != "missing"}
            texts = Texts.of((text or "").encode(errors="backslashreplace") for _, text in spelled)
            nulls = np.array([text is None for _, text in spelled], bool)
            documents = documents.with_column(name, Strings(texts, nulls))
        return documents, kinds


def _spell(value: Any, delimiter: object = MISSING) -> tuple[str, str | None]:
    """A value's kind, and a text from which `parse` gets it back. None stands for a null."""
    match value:
        case str():
            in_doubt = delimiter == ";" and _MAYBE_THOUSANDS.fullmatch(value)
            return ("text", value) if delimiter is MISSING or in_doubt else _spell_cell(value)
        case None:
            return "null", None
        case bool():
            return "bool", str(value).lower()
        case int():
            return _kind_of_whole(value), str(value)
        case float():
            return ("null", None) if math.isnan(value) else ("float", repr(float(value)))
        case Decimal():
            return _spell_cell(str(value))
        case date():
            return "moment", value.isoformat()
        case bytes():
            return "text", value.decode(errors="backslashreplace")
        case list() | tuple() | dict():
            return "text", json.dumps(value, ensure_ascii=False, default=lambda v: _spell(v)[1])
    return ("missing", None) if value is MISSING else ("text", str(value))


def _spell_cell(cell: str) -> tuple[str, str | None]:
    """For CSV, in which only its spelling tells a value's kind."""
    if cell in ("", "NaN", "nan", "inf", "-inf"):
        return ("null", None) if not cell else ("float", cell)
    if cell.lower() in ("true", "false"):
        return "bool", cell
    if not (number := _NUMBER.fullmatch(cell)):
        return "text", cell
    if number[1]:
        return "float" if math.isfinite(float(cell)) else "text", cell
    return _kind_of_whole(int(cell)) if len(cell) <= _LONGEST_INT64 else "text", cell


def _kind_of_whole(number: int) -> str:
    return "int" if abs(number) <= 2**53 else "long" if -(2**63) <= number < 2**63 else "text"


def common_type(kinds: Collection[str]) -> str:
    """Text, unless one other type holds all these kinds of value."""
    wanted = set(kinds) - {"null"}
    return next((type for type, held in _TYPES.items() if wanted and wanted <= held), "text")


def parse(column: Column, type: str) -> Column:
    """A column as a unit stored it, in the type that `common_type` gave."""
    assert column.nulls is not None
    values = np.zeros(len(column.nulls), dtype_of(type))
    values[~column.nulls] = list(map(_PARSERS[type], column.values.select(~column.nulls)))
    return Numbers(values, column.nulls | np.isnan(values))


def _microseconds(text: bytes) -> np.datetime64:
    """A date stands for its midnight, and a time with no zone is in UTC."""
    moment = datetime.fromisoformat(text.decode())
    since = (moment if moment.tzinfo else moment.replace(tzinfo=UTC)) - _EPOCH
    return np.datetime64(since // timedelta(microseconds=1), "us")


_PARSERS: dict[str, Callable[[bytes], Any]] = {
    "int64": int,
    "float64": float,
    "bool": lambda text: text.lower() == b"true",
    "timestamp": _microseconds,
}

"""The scorer that calls the user's own function: `score(texts, **args)` gives a value for each."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from numbers import Real
from typing import Annotated, Any

import numpy as np

from prep.core import keys
from prep.core.columns import Column, Numbers, Strings
from prep.core.errors import UsageError
from prep.core.ragged import Texts
from prep.readers.field_names import walk
from prep.recipe.settings import between
from prep.score.scorer import MIXED, BadScores, FileRead, Model, Scorer
from prep.steps.user_code import UserCode, plain_args


@dataclass(frozen=True)
class FunctionScorer(Scorer):
    function: str  # "file.py:name"
    watch: tuple[str, ...] = ()  # Files that it depends on in a way that cannot be seen.
    args: dict[str, Any] = field(default_factory=dict)
    batch_size: Annotated[int, between(1, 1_000_000)] = 1000

    task_bytes = 8_000_000
    may_be_slow = True

    def __post_init__(self) -> None:
        if not re.fullmatch(r".+\.py:\w+", self.function):
            raise UsageError(f'{self.where}: write {self.function!r} as "file.py:name".')

    @property
    def batch_documents(self) -> int:  # type: ignore[override]
        return self.batch_size

    @cached_property
    def _code(self) -> UserCode:
        """Not yet loaded, since the top of its file may load a model."""
        values = (value for _, value in walk(plain_args(self.args, self.where)))
        strings = [value for value in values if isinstance(value, str)]
        return UserCode.read(self.function, self.where, self.watch, strings, "texts", load=False)

    def key(self) -> object:
        code = self._code
        files = [sha256 for _, sha256 in code.watched], code.found_key()
        args = repr(plain_args(self.args, self.where)) if self.args else None
        return keys.scorer("function", [code.name, code.main, code.siblings, files], args=args)

    def gives(self) -> None:
        return None

    def prepare(self) -> None:
        self._code.check_call(self.where, ["texts"], self.args, "`args`")

    def load(self) -> Model:
        function = self._code.function()

        def model(texts: Texts) -> Column:
            with self._code.running():
                values = _as_list(function([text.decode() for text in texts], **self.args))
            return _as_column(values)

        return model

    def files_read(self) -> list[FileRead]:
        """Those in the function's own folder count from there, so that the folder may move."""
        file, reads = self._code.file, []
        for path, digest in self._code.read_later().items():
            inside = path.removeprefix(f"{os.path.dirname(file)}/")
            reads.append((os.fsencode(file if inside == path else ""), os.fsencode(inside), digest))
        return reads

    def is_unchanged(self, read: FileRead) -> bool:
        file, path = os.fsdecode(read[0]), os.fsdecode(read[1])
        if not file:
            path = os.path.join(os.path.dirname(self._code.file), path)
        return file in ("", self._code.file) and self._code.digest(path) == read[2]


def _as_list(result: Any) -> list[Any]:
    """Takes a list, a generator, or an array of NumPy, pandas, Arrow or torch."""
    if hasattr(result, "columns"):  # Going through it would give their names.
        raise BadScores("it returned a table, not one of its columns")
    for method in "to_pylist", "tolist":
        result = getattr(result, method)() if hasattr(result, method) else result
    if isinstance(result, str | bytes | Mapping | set) or not hasattr(result, "__iter__"):
        raise BadScores(f"it returned {type(result).__name__}, not a list with a value for each")
    return list(result)


def _as_column(values: list[Any]) -> Column:
    """Every number becomes a float64, so that a column's type does not depend on the batch."""
    if set(map(type, values)) <= {float, int, bool, type(None)}:  # The usual case, and quick.
        return Numbers(np.array(values, np.float64))
    first_of_kind: dict[str, int] = {}
    for row, value in enumerate(values):
        if getattr(value, "ndim", None) == 0:
            value = values[row] = value.item()
        if isinstance(value, str):
            first_of_kind.setdefault("text", row)
        elif type(value).__name__ == "NAType":  # pandas' missing value.
            values[row] = None
        elif not isinstance(value, float | int | Real | Decimal | None):
            raise BadScores(f"it gave {type(value).__name__}, not a number, text or None", row)
        elif value is None or value != value:
            values[row] = None
        else:
            first_of_kind.setdefault("number", row)
    if len(first_of_kind) > 1:
        raise BadScores(MIXED, max(first_of_kind.values()))
    return Strings.of(values) if "text" in first_of_kind else Numbers(np.array(values, np.float64))

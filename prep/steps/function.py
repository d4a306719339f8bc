"""The step that calls the user's own function."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from prep.core import keys
from prep.core.documents import WHOLE_RECORD, Documents
from prep.core.errors import UsageError
from prep.core.ragged import Texts
from prep.steps.step import Step, StepFailed
from prep.steps.user_code import UserCode, describe_error

_REASON_CHARS = 60
_MOST_REASONS = 200  # In a batch. Each is a line of the manifest.


@dataclass(frozen=True)
class Drop:
    """Return this from a cleaning function to drop the document, counted as `function.REASON`."""

    reason: str

    def __post_init__(self) -> None:
        reason = self.reason
        if not (isinstance(reason, str) and reason.isprintable() and len(reason) <= _REASON_CHARS):
            raise ValueError(f"prep.Drop takes a rule's name, of up to {_REASON_CHARS} characters")


@dataclass(frozen=True)
class Function(Step):
    function: str  # "file.py:name"
    watch: tuple[str, ...] = ()

    name = "function"
    rewrites = True

    def __post_init__(self) -> None:
        if not re.fullmatch(r".+\.py:\w+", self.function):
            raise UsageError(f'Step function: write {self.function!r} as "file.py:name".')

    @cached_property
    def _code(self) -> UserCode:
        return UserCode.read(self.function, "Step function", self.watch, siblings=True)

    def record_fields(self) -> tuple[str, ...]:
        return (WHOLE_RECORD,)

    def load(self) -> Self:
        self._code.function()
        return self

    def key(self) -> dict[str, object]:
        code = self._code
        watched = [sha256 for _, sha256 in code.watched]
        return keys.function_step(code.name, code.main, code.siblings, watched)

    def apply(self, documents: Documents) -> Documents:
        function, texts, verdicts = self._code.function(), list[bytes](), list[int]()
        reasons: dict[str, int] = {}
        try:
            for text, record in zip(documents.texts, documents.fields[WHOLE_RECORD], strict=True):
                result = function(text.decode(), record)
                reason = _reason(result)
                texts.append(b"" if reason else str.encode(result))
                if not (documents.rewritable or reason or texts[-1] == text):
                    raise ValueError(
                        "it changed the text of a conversation, which it may only keep or drop. "
                        "Return the text as it is"
                    )
                verdict = reasons.setdefault(reason, len(reasons) + 1) if reason else 0
                if verdict > _MOST_REASONS:
                    raise ValueError(f"it gave over {_MOST_REASONS} reasons; each names a rule")
                verdicts.append(verdict)
        except (Exception, SystemExit) as error:
            problem = f"{self._code.label} failed: {describe_error(error)}"
            raise StepFailed(documents.origins[len(verdicts)], problem) from error
        self._code.check_watched()
        rewritten = Texts.of(texts) if documents.rewritable else None
        return documents.drop_by_rule(np.array(verdicts, np.int64), list(reasons), rewritten)


class FunctionStep(Function):
    """The key `clean.function`. Only its own file is in the cache key, as it has always been."""

    @cached_property
    def _code(self) -> UserCode:
        return UserCode.read(self.function, "clean.function", (), siblings=False)

    def key(self) -> dict[str, object]:
        return keys.clean_function(self._code.name, self._code.main)


def _reason(result: object) -> str | None:
    if isinstance(result, str):
        return None
    if isinstance(result, Drop) and result.reason:
        return f"function.{result.reason}"
    if isinstance(result, Drop | None):
        return "filtered"
    raise TypeError(f"it returned {type(result).__name__}, not text or None or a prep.Drop")

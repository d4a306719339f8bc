"""The step that calls the user's own function."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np

from prep.core import keys
from prep.core.documents import PATH, WHOLE_RECORD, Documents
from prep.core.errors import UsageError
from prep.core.ragged import Texts
from prep.readers.field_names import walk
from prep.steps.step import Step, StepFailed
from prep.steps.user_code import UserCode, describe_error, plain_args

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
    watch: tuple[str, ...] = ()  # Files that it depends on in a way that cannot be seen.
    args: dict[str, Any] = field(default_factory=dict)

    name = "function"
    label = "Step function"
    rewrites = True

    def __post_init__(self) -> None:
        if not re.fullmatch(r".+\.py:\w+", self.function):
            raise UsageError(f'Step function: write {self.function!r} as "file.py:name".')

    @cached_property
    def code(self) -> UserCode:
        strings = [
            value for _, value in walk(plain_args(self.args, self.label)) if isinstance(value, str)
        ]
        return UserCode.read(self.function, self.label, self.watch, strings)

    def record_fields(self) -> tuple[str, ...]:
        return (WHOLE_RECORD,)

    def reads_path(self) -> bool:
        return self.code.may_read_field(PATH)

    def load(self) -> Self:
        setting = '`args` in { step = "function", ... }'
        self.code.check_call(self.label, ["text", "record"], self.args, setting)
        return self

    def key(self) -> dict[str, object]:
        code = self.code
        watched = [sha256 for _, sha256 in code.watched]
        return keys.function_step(code.name, code.main, code.siblings, watched) | self._inputs()

    def _inputs(self, *modules: tuple[str, bytes]) -> dict[str, object]:
        args = repr(plain_args(self.args, self.label)) if self.args else None
        # Units of earlier releases do not say what a function opened while it made them.
        unlisted = not self.watch and self.code.may_open_files_later()
        return keys.function_inputs(args, modules, self.code.found_key(), unlisted)

    def apply(self, documents: Documents) -> Documents:
        with self.code.running():
            return self._apply(documents)

    def _apply(self, documents: Documents) -> Documents:
        function, texts, verdicts = self.code.function(), list[bytes](), list[int]()
        reasons: dict[str, int] = {}
        try:
            for text, record in zip(documents.texts, documents.fields[WHOLE_RECORD], strict=True):
                result = function(text.decode(), record, **self.args)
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
            problem = f"{self.label} failed: {describe_error(error)}"
            raise StepFailed(documents.origins[len(verdicts)], problem) from error
        rewritten = Texts.of(texts) if documents.rewritable else None
        return documents.drop_by_rule(np.array(verdicts, np.int64), list(reasons), rewritten)


class FunctionStep(Function):
    """The key `clean.function`."""

    label = "clean.function"

    def key(self) -> dict[str, object]:
        code = self.code
        return keys.clean_function(code.name, code.main) | self._inputs(*code.siblings)


def _reason(result: object) -> str | None:
    if isinstance(result, str):
        return None
    if isinstance(result, Drop) and result.reason:
        return f"function.{result.reason}"
    if isinstance(result, Drop | None):
        return "filtered"
    raise TypeError(f"it returned {type(result).__name__}, not text or None or a prep.Drop")

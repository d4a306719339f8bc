"""The [clean] table: what happens to a record's text before it is tokenized."""

import functools
import re
import sys
import traceback
import types
import unicodedata
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prep.errors import DataError, UsageError
from prep.readers import Records
from prep.settings import CleanSettings

UserFunction = Callable[[str, dict[str, Any]], str | None]
Place = Callable[[int], str]  # Names a line for an error message.

# What `str.isspace` accepts, spelled in UTF-8.
_BLANK = re.compile(
    rb"(?:[\s\x1c-\x1f]|\xc2[\x85\xa0]|\xe1\x9a\x80|\xe2\x80[\x80-\x8a\xa8\xa9\xaf]"
    rb"|\xe2\x81\x9f|\xe3\x80\x80)*+"
)


@dataclass(frozen=True)
class Documents:
    """A batch of cleaned texts in UTF-8, with the line that each came from."""

    texts: list[bytes]
    targets: list[bytes] | None
    lines: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.texts)

    def where(self, keep: NDArray[np.bool_]) -> "Documents":
        if keep.all():
            return self
        flags = keep.tolist()
        targets = None if self.targets is None else list(compress(self.targets, flags))
        return Documents(list(compress(self.texts, flags)), targets, self.lines[keep])


@dataclass(frozen=True)
class Cleaner:
    settings: CleanSettings
    code: bytes | None = None  # The function's file. Workers need not be able to see it.

    @classmethod
    def of(cls, settings: CleanSettings) -> "Cleaner":
        if settings.function is None:
            return cls(settings)
        file = settings.function.rpartition(":")[0]
        try:
            code = Path(file).read_bytes()
        except OSError as error:
            raise UsageError(f"clean.function: cannot read {file}: {error.strerror}.") from None
        _load(settings.function, code)
        return cls(settings, code)

    @property
    def needs_fields(self) -> bool:
        return self.code is not None

    def identity(self) -> object:
        """What decides its output, wherever the function's file lies."""
        name = self.settings.function and self.settings.function.rpartition(":")[2]
        return asdict(self.settings) | {"function": name, "dedup": None}, self.code

    def apply(self, records: Records, dropped: Counter[str], place: Place) -> Documents:
        documents = Documents(records.texts, records.targets, records.lines)
        if replace(self.settings, dedup=False) != CleanSettings():
            documents = self._rewrite(records, dropped, place)
        blank = _blank(documents.texts)
        if documents.targets is not None:
            blank |= _blank(documents.targets)
        dropped["empty"] += records.nulls + int(blank.sum())
        return documents.where(~blank)

    def _rewrite(self, records: Records, dropped: Counter[str], place: Place) -> Documents:
        settings = self.settings
        function = _load(settings.function, self.code) if settings.function else None
        texts, keep = [], np.zeros(len(records.texts), bool)
        for number, raw in enumerate(records.texts):
            text: str | None = raw.decode()
            if function and records.fields and text and not text.isspace():
                try:
                    text = _call(function, text, records.fields[number])
                except (Exception, SystemExit) as error:
                    where = place(int(records.lines[number]))
                    raise DataError(
                        f"{where}: clean.function failed: {_describe(error)}"
                    ) from error
            if text is None:
                dropped["filtered"] += 1
                continue
            text = self._tidy(text)
            if not text or text.isspace():
                dropped["empty"] += 1
            elif len(text) < (settings.min_chars or 0):
                dropped["too_short"] += 1
            elif settings.max_chars and len(text) > settings.max_chars:
                dropped["too_long"] += 1
            else:
                texts.append((settings.template or "{text}").replace("{text}", text).encode())
                keep[number] = True
        targets = records.targets and [
            self._tidy(target.decode()).encode() for target in compress(records.targets, keep)
        ]
        return Documents(texts, targets, records.lines[keep])

    def _tidy(self, text: str) -> str:
        if self.settings.normalize:
            text = unicodedata.normalize(self.settings.normalize, text)
        if self.settings.lowercase:
            text = text.lower()
        return text.strip() if self.settings.strip else text


def _blank(texts: list[bytes]) -> NDArray[np.bool_]:
    return np.fromiter(map(_BLANK.fullmatch, texts), bool, len(texts))


@functools.lru_cache(maxsize=4)
def _load(function: str, code: bytes) -> UserFunction:
    file, _, name = function.rpartition(":")
    module = types.ModuleType("shardmill_clean_function")
    module.__file__ = file
    sys.modules[module.__name__] = module  # Dataclasses look their module up here.
    try:
        exec(compile(code, file, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise UsageError(f"clean.function: cannot load {file}: {_describe(error)}") from error
    found: UserFunction | None = getattr(module, name, None)
    if not callable(found):
        raise UsageError(f"clean.function: {file} defines no function {name}(text, record).")
    return found


def _call(function: UserFunction, text: str, record: dict[str, Any]) -> str | None:
    result: object = function(text, record)
    if result is None:
        return None
    if not isinstance(result, str):
        raise TypeError(f"it returned {type(result).__name__}, not text or None")
    result.encode()  # A lone surrogate fails here, where the record is known.
    return result


def _describe(error: BaseException) -> str:
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename != __file__]
    place = f" ({Path(frames[0].filename).name}, line {frames[0].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"

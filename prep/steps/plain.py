"""The steps behind the plain keys of [clean], and the test for blank text that every build runs."""

import re
import unicodedata
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from prep.core import keys
from prep.core.documents import WHOLE_RECORD, Documents
from prep.core.ragged import Mask, Texts
from prep.steps.step import Measure, Step, StepFailed

# What `str.isspace` accepts, spelled out so that it cannot change with Python's Unicode tables.
_SPACES = "".join(
    chr(code)
    for code in [
        *(*range(0x09, 0x0E), *range(0x1C, 0x21), 0x85, 0xA0, 0x1680),
        *(*range(0x2000, 0x200B), 0x2028, 0x2029, 0x202F, 0x205F, 0x3000),
    ]
)
_BLANK = re.compile(rb"(?:\s++|%b)*+" % b"|".join(re.escape(space.encode()) for space in _SPACES))
_IN_A_SPACE = np.bincount(list(_SPACES.encode()), minlength=256) > 0


@dataclass(frozen=True)
class Tidy(Step):
    """Unlike other steps, this also rewrites a pair's target."""

    normalize: Literal["NFC", "NFKC", "NFD", "NFKD"] | None
    lowercase: bool
    strip: bool

    name = "normalize"
    replayable = True
    rewrites = True
    thread_safe = True

    def key(self) -> dict[str, object]:
        return keys.tidy(self.normalize, self.lowercase, self.strip)

    def apply(self, documents: Documents) -> Documents:
        return replace(documents, segments=Texts.of(map(self._tidy, documents.segments)))

    def _tidy(self, segment: bytes) -> bytes:
        text = segment.decode()
        if self.normalize:
            text = unicodedata.normalize(self.normalize, text)
        if self.lowercase:
            text = text.lower()
        return (text.strip(_SPACES) if self.strip else text).encode()


@dataclass(frozen=True)
class Length(Step):
    min_chars: int | None
    max_chars: int | None

    name = "length"
    replayable = True
    thread_safe = True

    def key(self) -> dict[str, object]:
        return keys.length(self.min_chars, self.max_chars)

    def measure(self, documents: Documents) -> dict[str, Measure]:
        chars = np.fromiter(map(len, map(bytes.decode, documents.texts)), np.int64)
        return {
            "too_short": Measure("min_chars", chars, self.min_chars or 0),
            "too_long": Measure("max_chars", chars, self.max_chars or np.inf),
        }

    def apply(self, documents: Documents) -> Documents:
        rules = self.measure(documents)
        verdicts = np.select([rule.broken for rule in rules.values()], [1, 2])
        return documents.drop_by_rule(verdicts, list(rules))


@dataclass(frozen=True)
class Template(Step):
    template: str

    name = "template"
    rewrites = True
    thread_safe = True

    @property
    def _other_names(self) -> set[str]:
        """Braces may be meant as they are, unless they name one of the record's fields."""
        return set(re.findall(r"\{\s*([^\W\d][\w.-]*)\s*\}", self.template)) - {"text"}

    def record_fields(self) -> tuple[str, ...]:
        return (WHOLE_RECORD,) if self._other_names else ()

    def key(self) -> dict[str, object]:
        return keys.template(self.template, bool(self._other_names))

    def apply(self, documents: Documents) -> Documents:
        for name in sorted(self._other_names):
            spellings = {name.casefold(), name.partition(".")[0].casefold()}
            for origin, record in zip(
                documents.origins, documents.fields[WHOLE_RECORD], strict=True
            ):
                if not spellings.isdisjoint(map(str.casefold, record)):
                    raise StepFailed(
                        origin,
                        f'clean.template names the field "{name}", but only {{text}} is filled in. '
                        "To join fields, remove it and list them, as in --prompt-field "
                        "instruction,input --answer-field output, or use a clean.function.",
                    )
        around = self.template.encode().split(b"{text}")
        return documents.with_texts(Texts.of(text.join(around) for text in documents.texts))


def is_blank(texts: Texts) -> Mask:
    blank: Mask = texts.lengths == 0
    # A look at five bytes rules out nearly all texts, without a call for each.
    rows = np.flatnonzero(~blank)
    for quarter in (4, 2, 0, 3, 1):
        places = texts.offsets.take(rows) + ((texts.lengths.take(rows) - 1) * quarter >> 2)
        rows = rows.compress(_IN_A_SPACE.take(texts.values.take(places)))
    for row in rows.tolist():
        blank[row] = bool(_BLANK.fullmatch(texts[row]))
    return blank

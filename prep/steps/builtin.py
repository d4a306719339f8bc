"""What the steps that a recipe names have in common."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from itertools import islice
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from msgspec import Meta

from prep.core import keys
from prep.core.documents import ORIGIN, Documents
from prep.core.errors import MissingExtra, UsageError
from prep.core.ragged import Mask, Texts
from prep.steps.kernels import cache_folder
from prep.steps.step import Step

# The types of steps' settings. Kernels count in 64 bits.
Count = Annotated[int, Meta(ge=0, le=10**18, description="a whole number from 0 to 10^18")]
Number = Annotated[float, Meta(ge=0, le=10**18, description="a number from 0 to 10^18")]
Share = Annotated[float, Meta(ge=0, le=1, description="a share from 0 to 1")]
ExcerptBytes = Annotated[int, Meta(ge=100, le=10**18, description="a whole number, 100 or more")]
Name = Annotated[str, Meta(min_length=1)]
Names = Annotated[tuple[Name, ...], Meta(min_length=1, description="one name or more, none empty")]

_WINDOWS = 4


class BuiltinStep(Step):
    """A frozen dataclass, whose fields are the keys of the step's table in a recipe."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    library: ClassVar[str | None] = None  # The module that it needs from the extra `curate`.

    def require(self, holds: bool, key: str, must: str) -> None:
        if not holds:
            raise UsageError(f"Step {self.name}: {key} must {must}, not {getattr(self, key)!r}.")

    def require_order(self, lower: str, upper: str) -> None:
        limit = getattr(self, upper)
        self.require(getattr(self, lower) <= limit, lower, f"be at most {upper} ({limit})")

    def key(self) -> dict[str, object]:
        return keys.step_settings(self.name, self)

    def load(self) -> Self:
        if self.library and not find_spec(self.library):
            raise MissingExtra(f"Step {self.name}", "curate")
        loaded = replace(self)  # A copy looks at its files anew.
        loaded.key()
        return loaded

    def prepare(self) -> None:
        """An empty batch is enough to compile any kernels and to check the settings."""
        self.apply(Documents(Texts.of([]), np.empty(0, np.int64), np.empty(0, ORIGIN)))

    def drop_broken(
        self, documents: Documents, broken: Mapping[str, Mask], rewritten: Texts | None = None
    ) -> Documents:
        """Drop each document for the first of these rules that it breaks."""
        verdicts = np.select(list(broken.values()), list(range(1, len(broken) + 1)))
        return documents.drop_by_rule(
            verdicts, [f"{self.name}.{rule}" for rule in broken], rewritten
        )


class CompiledStep(BuiltinStep):
    """A step that needs nothing prepared but its kernels."""

    library = "numba"
    thread_safe = True

    def prepare(self) -> None:
        """Asking numba whether the kernels are compiled would cost every build half a second."""
        done = (folder := cache_folder()) and folder / f"{self.name}.compiled"
        if done and done.exists():
            return
        super().prepare()
        if done:
            with suppress(OSError):
                done.touch()


def excerpts(texts: Texts, size: int) -> Iterator[bytes]:
    """What a classifier is shown of each text: at most about `size` bytes.

    They come from the middle of each quarter, since a page's ends are menus.
    """
    is_long = texts.lengths > size
    quarters, width = texts.lengths[is_long, None] // _WINDOWS, size // _WINDOWS
    starts = texts.offsets[:-1][is_long, None] + np.arange(_WINDOWS) * quarters
    starts = (starts + (quarters - width) // 2).ravel()
    ends = starts + width
    for _ in range(3):  # A window loses any character that one of its ends would cut.
        for borders, inward in (starts, 1), (ends, -1):
            cut = texts.values.take(borders, mode="clip") & 0xC0 == 0x80
            borders += inward * (cut & (borders < len(texts.values)))
    windows = map(texts.values.data.__getitem__, map(slice, starts.tolist(), ends.tolist()))
    for row, long in enumerate(is_long.tolist()):
        yield b" ".join(islice(windows, _WINDOWS)) if long else texts[row]

"""What every engine offers."""

from collections.abc import Sequence, Sized
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.integer[Any]]
Encoded = tuple[Ids, NDArray[np.int64]]  # The ids of all texts in a row, and each text's count.


class Engine(Protocol):
    name: str

    def encode(self, texts: list[bytes], threads: int) -> Encoded:
        """No markers are added, and text that spells a special token stays ordinary text."""
        ...


class Reference(Engine, Protocol):
    local: bool  # Whether a word's ids depend only on the text near it.
    quick: bool  # Whether it is within a small factor of the fast engine.


def lengths_of(items: Sequence[Sized]) -> NDArray[np.int64]:
    return np.fromiter(map(len, items), np.int64, len(items))


def joined(rows: Sequence[Ids]) -> Encoded:
    return np.concatenate(rows) if rows else np.empty(0, np.int32), lengths_of(rows)

"""What every engine offers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from prep.core.ragged import Ragged, TextList


class Engine(Protocol):
    name: str

    def encode(self, texts: TextList, threads: int) -> Ragged:
        """A row of ids for each text. No marker is added, or matched in the text."""
        ...


class Reference(Engine, Protocol):
    local: bool  # Whether a word's ids depend only on the text near it.
    quick: bool  # Whether it is within a small factor of the fast engine.


@contextmanager
def failing_as(kind: type[Exception]) -> Iterator[None]:
    """Rust libraries raise plain Exception, or a panic whose class cannot be imported."""
    try:
        yield
    except BaseException as error:
        if isinstance(error, Exception) or type(error).__name__ == "PanicException":
            raise kind(str(error)) from error
        raise

"""What a scorer is: texts in, one column out."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar, Literal, Self

from prep.core.columns import Column
from prep.core.ragged import Texts

# A loaded model. It gives `Numbers` or `Strings`, with a row for each text.
Model = Callable[[Texts], Column]
ValueKind = Literal["number", "text"]
FileRead = tuple[bytes, bytes, str]  # Whose it is, its path, and its digest.

MIXED = "it gave numbers for some documents and text for others, and a column holds only one kind"


class BadScores(Exception):
    """A model's answer cannot be stored. The stage adds the document's origin."""

    def __init__(self, problem: str, row: int | None = None) -> None:
        super().__init__(problem)
        self.row = row  # Of the text at fault, if it is known.


@dataclass(frozen=True)
class Scorer(ABC):
    """One entry of [score]. A subclass's fields are the keys of the entry's table.

    The driver makes it, and sends it to the workers with whatever it has cached by then. Only
    `load` may load the model.
    """

    column: str = field(kw_only=True)  # The entry's name. It is for messages, and never in the key.

    batch_bytes: ClassVar[int] = 1_000_000  # The model is called with about this much text,
    batch_documents: ClassVar[int] = 1_000  # and with no more documents than this.
    task_bytes: ClassVar[int] = 32_000_000  # The text that one worker is given at a time.
    may_be_slow: ClassVar[bool] = False  # Whether only running it tells how long it takes.

    @property
    def where(self) -> str:
        """Its place in the recipe, to start a message with."""
        return f"score.{self.column}"

    @abstractmethod
    def key(self) -> object:
        """The model's content and the settings that decide a score, as `keys.scorer` spells them.

        Every build calls this before it reads any source, so it is also the place to check the
        settings. It must be quick once the model's hash is known.
        """

    @abstractmethod
    def gives(self) -> ValueKind | None:
        """What its column holds. None if only running it can tell."""

    def pinned(self, pin: Callable[[str, Callable[[], str]], str]) -> Self:
        """With a commit in place of a name that may move. `pin` is the dataset's `Cache.pin`."""
        return self

    def local_gpus(self) -> int | None:
        """For a neural network, how many of this machine's GPUs it could run on."""
        return None

    def prepare(self) -> None:  # noqa: B027
        """In the driver, at most once, and not if all is scored already: download or compile."""

    @abstractmethod
    def load(self) -> Model:
        """In a worker, which keeps the model for all its tasks of this score."""

    def files_read(self) -> list[FileRead]:
        """In a worker: the files that its scores so far depend on, and that `key` cannot know."""
        return []

    def is_unchanged(self, read: FileRead) -> bool:
        """In the driver: whether scores that depend on one of those files still hold."""
        return False

"""`Documents`: the one batch type, from a reader to the shard writer.

There are three kinds: plain text, `Pairs`, and `Conversations` in conversations.py. Each says what
steps judge, what is hashed and how it is tokenized, so no other module asks which kind it has.
"""

import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, NotRequired, Protocol, Self, TypedDict

import numpy as np
from numpy.typing import NDArray

from prep.core.columns import READ_HASH, Column, Numbers
from prep.core.printable import one_line
from prep.core.ragged import Mask, Ragged, Texts

# A step that asks for this field gets each whole record, as a dict.
WHOLE_RECORD = "*"
PATH = "path"  # A field of a record that is a whole file.
UNTYPED = "*untyped"  # A field of CSV records, whose values are all text. It is the delimiter.
FOUND_LANGUAGE = "*language"  # The field in which later steps find what `language` found.
MISSING = object()  # In place of a field that a record lacks, as opposed to a null.

# Where a record is: which of its unit's files, and how far into the unit's part of that file.
ORIGIN = np.dtype([("file", np.int64), ("line", np.int64)])


@dataclass(frozen=True)
class Origin:
    """Where a document came from."""

    path: str  # Relative to the source's root.
    number: int  # Counted from 1.
    kind: str  # What `number` counts: "line", "row", "item" or "record".

    def __str__(self) -> str:
        return f"{one_line(self.path)}, {self.kind} {self.number}"


def held_out(read_hashes: NDArray[np.uint64], val_fraction: float) -> Mask:
    """Which documents go to the validation split."""
    below: Mask = (read_hashes[:, 0] >> 11) < val_fraction * 2**53
    return below


@dataclass(frozen=True)
class Drops:
    """Records that were dropped for one reason."""

    reason: str
    origins: NDArray[Any]
    problems: Sequence[str] = ()  # For bad records: what is wrong with each.
    text_bytes: int = 0


class Amount(TypedDict):
    documents: int
    bytes: int


class FunnelRow(Amount):
    """One row of a funnel: what is left after a step, and what it dropped for each reason."""

    step: str
    dropped: dict[str, Amount]
    benchmarks: NotRequired[dict[str, dict[str, int]]]  # By file: `items`, and `too_short` ones.


class TextEncoder(Protocol):
    def encode(self, texts: Texts, threads: int) -> Ragged: ...


@dataclass(frozen=True, eq=False)
class Documents:
    """A batch of plain texts, along with the records that were dropped from it.

    A document is a run of segments, which here is just one. A step that rewrites every text of a
    document, whatever its kind, replaces the segments.
    """

    segments: Texts  # Valid UTF-8.
    segment_counts: NDArray[np.int64]
    origins: NDArray[Any]
    # A record's values as they were read, for the steps that asked for them. They are not stored.
    fields: Mapping[str, NDArray[np.object_]] = field(default_factory=dict)
    columns: Mapping[str, Column] = field(default_factory=dict)  # Stored beside the shard.
    ids: Ragged | None = None  # A row for each sequence, once it is tokenized.
    drops: tuple[Drops, ...] = ()
    repaired: int = 0  # How many had a lone surrogate replaced.

    sequences_each: ClassVar[int] = 1  # The sequences of ids that a document becomes.
    rewritable: ClassVar[bool] = True  # Whether a step may call `with_texts`.
    _arrays: ClassVar[tuple[str, ...]] = ("segment_counts", "origins")  # A row for each document.

    # What each kind does in its own way.

    @cached_property
    def texts(self) -> Texts:
        """What a step judges."""
        return self.segments

    def with_texts(self, texts: Texts) -> Self:
        return replace(self, segments=texts)

    def with_rest_rewritten(self, change: Callable[[bytes], bytes]) -> Self:
        """For text that gets tokenized and is in no segment, such as a conversation's tools."""
        return self

    def whole_texts(self) -> Texts:
        """What is compared to find near duplicates."""
        return self.texts

    def instructions(self) -> Iterator[tuple[int, bytes]]:
        """The rows that have any, each with what a near duplicate must share exactly."""
        return iter(())

    def identities(self) -> Iterator[bytes | memoryview]:
        """What is hashed, to decide a document's split, its exact copies and its exclusion."""
        return self.segments.buffers()

    def are_empty(self, blank: Mask, after_last_step: bool) -> Mask:
        """Which documents are not worth keeping, given which segments are blank."""
        return blank

    def encoded(self, encoder: TextEncoder, threads: int) -> Self:
        """With their ids, which have no BOS or EOS yet."""
        ids = encoder.encode(self.segments, threads)
        return replace(self, ids=ids).drop(self.sum_by_document(ids.lengths == 0) > 0, "no_tokens")

    def shown(self, row: int) -> list[str]:
        """One document for a person to read: a text for each of its sequences."""
        each = self.sequences_each
        return [self.segments[row * each + n].decode() for n in range(each)]

    # What all kinds share.

    @staticmethod
    def concatenate(batches: Sequence["Documents"]) -> "Documents":
        """Batches that are not yet tokenized, as one."""
        if len(batches) == 1:
            return batches[0]
        # A batch of nothing but bad records may not know its kind.
        first, *_ = full = list(filter(len, batches)) or batches[:1]
        arrays: dict[str, Any] = {
            name: np.concatenate([getattr(b, name) for b in full], dtype=getattr(first, name).dtype)
            for name in first._arrays
        }
        return replace(
            first,
            segments=Texts.concatenate([b.segments for b in full]),
            fields={name: np.concatenate([b.fields[name] for b in full]) for name in first.fields},
            columns={n: Column.concatenate([b.columns[n] for b in full]) for n in first.columns},
            drops=tuple(drops for batch in batches for drops in batch.drops),
            repaired=sum(batch.repaired for batch in batches),
            **arrays,
        )

    def __len__(self) -> int:
        return len(self.origins)

    @property
    def records(self) -> int:
        """How many records this accounts for: its documents, and those that were dropped."""
        return len(self) + sum(len(drops.origins) for drops in self.drops)

    @cached_property
    def first_segments(self) -> NDArray[np.int64]:
        return np.cumsum(self.segment_counts) - self.segment_counts

    def sum_by_document(self, by_segment: NDArray[Any]) -> NDArray[np.int64]:
        if len(self.segments) == len(self):
            return by_segment.astype(np.int64)
        sums: NDArray[np.int64] = np.add.reduceat(by_segment, self.first_segments, dtype=np.int64)
        return sums

    def text_bytes(self, which: Mask) -> int:
        return int(self.segments.lengths[which.repeat(self.segment_counts)].sum())

    def hashes(self) -> NDArray[np.uint64]:
        """Two words for each document, as the steps so far have left it."""
        import xxhash  # Late, so that training needs only NumPy.

        digests = io.BytesIO()
        digests.writelines(map(xxhash.xxh3_128_digest, self.identities()))
        return np.frombuffer(digests.getvalue(), "<u8").reshape(-1, 2)

    def read_hashes(self) -> NDArray[np.uint64]:
        """`hashes`, as they were before any step."""
        return self.columns[READ_HASH].values if READ_HASH in self.columns else self.hashes()

    def with_read_hashes(self) -> Self:
        """Call this before a step rewrites them."""
        return self.with_column(READ_HASH, Numbers(self.read_hashes()))

    def with_column(self, name: str, column: Column) -> Self:
        return replace(self, columns={**self.columns, name: column})

    def select(self, keep: Mask) -> Self:
        """Some of the documents. The others are not accounted for: a step uses `drop`."""
        if keep.all():
            return self
        segments = keep if len(self.segments) == len(self) else keep.repeat(self.segment_counts)
        return replace(
            self,
            segments=self.segments.select(segments),
            fields={name: values[keep] for name, values in self.fields.items()},
            columns={name: column.select(keep) for name, column in self.columns.items()},
            ids=None if self.ids is None else self.ids.select(keep.repeat(self.sequences_each)),
            # Indexing would copy a record one field at a time.
            **{name: getattr(self, name).compress(keep) for name in self._arrays},
        )

    def drop(self, which: Mask, reason: str) -> Self:
        return self.drop_by_rule(which, [reason]) if which.any() else self

    def drop_by_rule(
        self, verdicts: NDArray[Any], reasons: Sequence[str], rewritten: Texts | None = None
    ) -> Self:
        """Verdict 0 keeps a document, and verdict `n` drops it for `reasons[n - 1]`.

        Those that are kept get their text from `rewritten`. The others count at their old size.
        """
        drops = list(self.drops)
        for rule in np.unique(verdicts[verdicts != 0]).tolist():
            which = verdicts == rule
            drops.append(Drops(reasons[rule - 1], self.origins[which], (), self.text_bytes(which)))
        documents = self if rewritten is None else self.with_texts(rewritten)
        return replace(documents.select(verdicts == 0), drops=tuple(drops))


class Pairs(Documents):
    """Each has two segments, an input and its target. Steps judge the input."""

    sequences_each = 2

    @cached_property
    def texts(self) -> Texts:
        return self.segments.select(np.tile([True, False], len(self)))

    def with_texts(self, texts: Texts) -> Self:
        return replace(self, segments=self.segments.replace(self.first_segments, texts))

    def whole_texts(self) -> Texts:
        return Texts(self.segments.values, self.segments.offsets[::2].copy())

    def identities(self) -> Iterator[bytes]:
        segments = self.segments.buffers()
        # No UTF-8 text holds this byte.
        return map(b"\xff".join, zip(segments, segments, strict=True))

    def are_empty(self, blank: Mask, after_last_step: bool) -> Mask:
        # Until then, a step could still fill in the target.
        return blank[::2] | blank[1::2] if after_last_step else blank[::2]

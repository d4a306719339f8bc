"""`Documents`: the one batch type, from a reader to the shard writer."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any, NotRequired, TypedDict

import numpy as np
from numpy.typing import NDArray

from prep.core.ragged import Mask, Ragged, Texts

# A step that asks for this field gets each whole record, as a dict.
WHOLE_RECORD = "*"
# In a batch of chats: each document's `Conversation`, and then what the template made of it.
CONVERSATION, RENDERED = "\0conversation", "\0rendered"
MISSING = object()  # In place of a field that a record lacks, as opposed to a null.

# Where a record is: which of its unit's files, and how far into the unit's part of that file.
ORIGIN = np.dtype([("file", np.int64), ("line", np.int64)])


Message = dict[str, Any]
Slot = tuple[Any, str | int]  # A dict or list, and the key or index of a text in it.


@dataclass(slots=True)
class Conversation:
    messages: list[Message]
    tools: list[Any] | None
    slots: list[Slot]  # Where each of the document's segments belongs in the messages.
    instructions: int  # How many of those, at the start, are from system messages.


def text_of(message: Message) -> str:
    """Its content, which may be a list of parts."""
    content = message.get("content") or ""
    if isinstance(content, list):
        return "".join(part.get("text", "") for part in content if isinstance(part, dict))
    return str(content)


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


@dataclass(frozen=True, eq=False)
class Documents:
    """A batch in columns, along with the records that were dropped from it.

    A document is a run of segments: one for plain text and two for a pair, each of which becomes
    a sequence of ids. A chat has one for each text in its messages, and becomes one sequence.
    """

    segments: Texts  # Valid UTF-8.
    segment_counts: NDArray[np.int64]
    origins: NDArray[Any]
    fields: Mapping[str, NDArray[np.object_]] = field(default_factory=dict)  # Only on request.
    ids: Ragged | None = None  # A row for each sequence, once it is tokenized.
    learned: Ragged | None = None  # For chats, a boolean for each of those ids.
    drops: tuple[Drops, ...] = ()
    repaired: int = 0  # How many had a lone surrogate replaced.

    @classmethod
    def concatenate(cls, batches: Sequence["Documents"]) -> "Documents":
        """Batches that are not yet tokenized, as one."""
        if len(batches) == 1:
            return batches[0]
        return cls(
            Texts.concatenate([batch.segments for batch in batches]),
            np.concatenate([batch.segment_counts for batch in batches]),
            np.concatenate([batch.origins for batch in batches], dtype=ORIGIN),
            {name: np.concatenate([b.fields[name] for b in batches]) for name in batches[0].fields},
            drops=tuple(drops for batch in batches for drops in batch.drops),
            repaired=sum(batch.repaired for batch in batches),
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

    @property
    def are_chats(self) -> bool:
        return CONVERSATION in self.fields

    def conversations(self) -> Iterator[Conversation]:
        """With their texts as the steps have left them."""
        segments = map(bytes.decode, self.segments)
        for conversation in self.fields[CONVERSATION]:
            for holder, key in conversation.slots:
                holder[key] = next(segments)
            yield conversation

    @cached_property
    def texts(self) -> Texts:
        """What a step judges: the text, a pair's input, or what is said in a chat.

        A system prompt is left out, or it would make all the chats that share it look alike.
        """
        if self.are_chats:
            segments = iter(self.segments)
            return Texts.of(
                b"\n\n".join(islice(segments, each.instructions, len(each.slots)))
                for each in self.fields[CONVERSATION]
            )
        if len(self.segments) == len(self):
            return self.segments
        is_first = np.zeros(len(self.segments), bool)
        is_first[self.first_segments] = True
        return self.segments.select(is_first)

    def with_texts(self, texts: Texts) -> "Documents":
        if len(self.segments) == len(self):
            return replace(self, segments=texts)
        return replace(self, segments=self.segments.replace(self.first_segments, texts))

    def sum_by_document(self, by_segment: NDArray[Any]) -> NDArray[np.int64]:
        if len(self.segments) == len(self):
            return by_segment.astype(np.int64)
        sums: NDArray[np.int64] = np.add.reduceat(by_segment, self.first_segments, dtype=np.int64)
        return sums

    def text_bytes(self, which: Mask) -> int:
        return int(self.segments.lengths[which.repeat(self.segment_counts)].sum())

    def select(self, keep: Mask) -> "Documents":
        """Some of the documents. The others are not accounted for: a step uses `drop`."""
        if keep.all():
            return self
        segments = keep if len(self.segments) == len(self) else keep.repeat(self.segment_counts)
        sequences = keep if self.are_chats else segments
        return replace(
            self,
            segments=self.segments.select(segments),
            segment_counts=self.segment_counts.compress(keep),
            origins=self.origins.compress(keep),  # Indexing copies a record one field at a time.
            fields={name: column[keep] for name, column in self.fields.items()},
            ids=None if self.ids is None else self.ids.select(sequences),
            learned=None if self.learned is None else self.learned.select(sequences),
        )

    def drop(self, which: Mask, reason: str) -> "Documents":
        return self.drop_by_rule(which, [reason]) if which.any() else self

    def drop_by_rule(
        self, verdicts: NDArray[Any], reasons: Sequence[str], rewritten: Texts | None = None
    ) -> "Documents":
        """Verdict 0 keeps a document, and verdict `n` drops it for `reasons[n - 1]`.

        Those that are kept get their text from `rewritten`. The others count at their old size.
        """
        drops = list(self.drops)
        for rule in np.unique(verdicts[verdicts != 0]).tolist():
            which = verdicts == rule
            drops.append(Drops(reasons[rule - 1], self.origins[which], (), self.text_bytes(which)))
        documents = self if rewritten is None else self.with_texts(rewritten)
        return replace(documents.select(verdicts == 0), drops=tuple(drops))

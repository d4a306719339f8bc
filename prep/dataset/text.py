"""The exact cleaned text of stored documents, for scoring, exporting and building again.

Most tokenizers lose nothing, so a shard's ids are its text, and the hash in `.docs` proves it. For
a document whose ids do not decode to its text, the build keeps the text in the column `TEXT`, if
the recipe needs it. That column is null for all other documents.

What is kept is what was hashed: for a pair both sides, and for a conversation its JSON.
"""

import functools
import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from prep.core.columns import TEXT, Column, Strings
from prep.core.documents import ORIGIN, Documents, Pairs
from prep.core.errors import UsageError
from prep.core.ragged import Mask, Ragged, Texts
from prep.dataset.columns import read_column
from prep.dataset.files import check_files, read_checked
from prep.dataset.index import DOCS, DTYPES, decode_index
from prep.dataset.manifest import Shard, TokenizerInfo
from prep.dataset.spelling import Spellings
from prep.store import Mismatch, Store

BATCH_BYTES = 4_000_000
_LEAST_DOCUMENT_BYTES = 64  # What one counts for in a batch, however short its text.

Batch = TypeVar("Batch", bound=Documents)


class TextNotKept(UsageError):
    """Ids do not decode to their document's text, and the build did not keep that text."""


class StoredConversations(Documents):
    """Each has one segment: `[messages, tools]` as JSON."""

    rewritable = False

    @functools.cached_property
    def texts(self) -> Texts:
        """What is said, without the system prompt."""
        chats = (json.loads(segment)[0] for segment in self.segments)
        said = ((m for m in chat if m["role"] not in ("system", "developer")) for chat in chats)
        return Texts.of("\n\n".join(filter(None, map(_content, each))).encode() for each in said)


def _content(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    if isinstance(content, list):
        return "".join(part.get("text", "") for part in content if isinstance(part, dict))
    return str(content)


@dataclass(frozen=True)
class Decoder:
    """Decodes the ids of one tokenizer. It can be pickled, and makes its table when first used."""

    info: TokenizerInfo
    dtype: str
    definition: bytes = field(repr=False)  # Its `tokenizer.json`.

    @classmethod
    def of(cls, dataset: Any) -> "Decoder":
        """For a `Dataset`."""
        definition = (dataset.tokenizer_path / "tokenizer.json").read_bytes()
        return cls(dataset.tokenizer, dataset.manifest.dtype, definition)

    def without_markers(self, sequences: Ragged) -> Ragged:
        """Less the BOS and EOS that the build added."""
        has_bos, has_eos = self.info.bos_id is not None, self.info.appends_eos
        inner = np.ones(len(sequences.values), bool)
        if has_bos:
            inner[sequences.offsets[:-1]] = False
        if has_eos:
            inner[sequences.offsets[1:] - 1] = False
        return Ragged.from_lengths(sequences.values[inner], sequences.lengths - has_bos - has_eos)

    def spell(self, ids: Ragged) -> Texts:
        return _spellings(self.definition, self.info.vocab_size).spell(ids)

    def segments(self, ids: Ragged, text_bytes: NDArray[Any]) -> Texts:
        """What ids without markers stand for. `text_bytes` has each document's true size."""
        texts = self.spell(ids)
        each = len(ids) // len(text_bytes)
        # SentencePiece and WordPiece put a space before each text, which the size gives away.
        spaced = texts.lengths.reshape(-1, each).sum(axis=1) == text_bytes + each
        if not (spaced := spaced.repeat(each) & (texts.lengths > 0)).any():
            return texts
        values = np.delete(texts.values, texts.offsets[:-1][spaced])
        return Texts.from_lengths(values, texts.lengths - spaced)


_spellings = functools.lru_cache(maxsize=2)(Spellings)


def with_kept_text(documents: Batch, decoder: Decoder) -> Batch:
    """Encoded documents, with the column that holds the texts to which their ids do not decode."""
    assert documents.ids is not None
    lost = np.ones(len(documents), bool)  # A conversation's ids are its template's text.
    if len(documents) and documents.rewritable:
        text_bytes = documents.sum_by_document(documents.segments.lengths)
        decoded = decoder.segments(documents.ids, text_bytes)
        lost = documents.sum_by_document(_differing(decoded, documents.segments)) > 0
    kept = Texts.of(map(bytes, documents.select(lost).identities())) if lost.any() else Texts.of([])
    lengths = np.zeros(len(documents), np.int64)
    lengths[lost] = kept.lengths
    return documents.with_column(TEXT, Strings(Texts.from_lengths(kept.values, lengths), ~lost))


def _differing(ours: Texts, theirs: Texts) -> Mask:
    if np.array_equal(ours.offsets, theirs.offsets) and np.array_equal(ours.values, theirs.values):
        return np.zeros(len(ours), bool)
    return np.fromiter(map(bytes.__ne__, ours, theirs), bool, len(ours))


def read_text(
    store: Store,
    shard: Shard,
    decoder: Decoder,
    batch_bytes: int = BATCH_BYTES,
    keep: Mask | None = None,
) -> Iterator[tuple[slice, Documents]]:
    """A shard's documents in batches, each after the range of the shard's rows that it spans.

    They have their text, their origins and their ids without markers. With `keep`, a mask over the
    shard's rows, the others are left out.
    """
    docs = np.frombuffer(read_checked(store, shard, shard.docs), DOCS)
    lengths = decode_index(read_checked(store, shard, shard.idx), shard.idx)[0]
    lengths, dtype = lengths.reshape(len(docs), -1), DTYPES[decoder.dtype]
    tokens = lengths.sum(axis=1, dtype=np.int64)
    kept = read_column(store, shard, TEXT) if TEXT in (shard.columns or {}) else None
    sha256 = hashlib.sha256()
    try:
        with store.open(shard.bin) as ids:
            for rows in _batches(docs["text_bytes"], batch_bytes):
                size = int(tokens[rows].sum()) * dtype.itemsize
                sha256.update(data := ids.read(size))
                if len(data) < size:
                    raise Mismatch(shard.bin, "it is cut short")
                wanted = np.ones(rows.stop - rows.start, bool) if keep is None else keep[rows]
                if wanted.any():
                    stored = Ragged.from_lengths(np.frombuffer(data, dtype), lengths[rows].ravel())
                    stored = stored.select(wanted.repeat(lengths.shape[1]))
                    texts = kept and kept.view(rows).select(wanted)
                    yield (
                        rows,
                        restore(decoder, stored, docs[rows][wanted], texts, bool(shard.mask)),
                    )
    except FileNotFoundError:
        raise Mismatch(shard.bin, "it is missing") from None
    except TextNotKept:
        check_undamaged(store, shard)
        raise
    if sha256.hexdigest() != shard.sha256:
        raise Mismatch(shard.bin, "its checksum is wrong")


def check_undamaged(store: Store, shard: Shard) -> None:
    """A damaged shard does not give its text either, and calls for other advice."""
    check_files(store, shard, shard.paths())


def restore(
    decoder: Decoder, stored: Ragged, docs: NDArray[Any], kept: Column | None, are_chats: bool
) -> Documents:
    """Documents from what a shard stores: their sequences, `.docs` entries and kept text."""
    each, ids = len(stored) // len(docs), decoder.without_markers(stored)
    segments = decoder.segments(ids, docs["text_bytes"])
    if kept is not None and kept.nulls is not None:
        whole = kept.values.select(~kept.nulls)
        sides = Texts.of(s for text in whole for s in text.split(b"\xff")) if each > 1 else whole
        segments = segments.replace(np.flatnonzero(~kept.nulls.repeat(each)), sides)
    origins = np.empty(len(docs), ORIGIN)
    origins["file"], origins["line"] = docs["file"], docs["line"]
    kind = StoredConversations if are_chats else Pairs if each > 1 else Documents
    documents = kind(segments, np.full(len(docs), each), origins, ids=ids)
    if not np.array_equal(documents.hashes(), docs["hash"]):
        cause = "they hold conversations" if are_chats else f"{decoder.info.name} changes some text"
        raise TextNotKept(
            f"The exact text cannot be had from this dataset's ids, because {cause}. "
            "Build it again with shard.keep_text = true (--set shard.keep_text=true)."
        )
    return documents


def _batches(text_bytes: NDArray[Any], batch_bytes: int) -> Iterator[slice]:
    sizes = np.maximum(text_bytes, _LEAST_DOCUMENT_BYTES).astype(np.int64)
    starts = np.unique((np.cumsum(sizes) - sizes) // batch_bytes, return_index=True)[1].tolist()
    return (slice(*span) for span in pairwise([*starts, len(sizes)]))

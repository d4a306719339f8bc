"""The task that copies a shard without some of its lines.

Only the documents that lose a line are decoded and tokenized again, each as a whole, so that its
ids are those of its new text. All others keep their ids, and every document keeps its columns.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prep import tokenization
from prep.core.columns import READ_HASH, TEXT, Numbers, Strings
from prep.core.documents import Documents
from prep.core.ragged import Mask, Ragged, Texts
from prep.dataset.index import DTYPES, ShardFormat
from prep.dataset.manifest import Shard
from prep.dataset.text import Decoder, TextNotKept, restore, with_kept_text
from prep.select.decisions import Decisions, Table
from prep.select.repeated_lines import read_lines
from prep.select.rewrite import read_rows
from prep.steps import markers
from prep.steps.plain import is_blank
from prep.steps.stored_markers import places_left
from prep.store import Mismatch, Store
from prep.tasks.cache import CachedTasks, Job
from prep.tasks.results import TaskResult
from prep.tasks.shard_writer import Rows, ShardWriter

REASON = "repeated_paragraphs"
_MOST_PERCENT_CUT = 80  # Of a document's bytes. One that would lose more is dropped.
_ROW = "row"


@dataclass(frozen=True)
class CutContext:
    store: Store
    shard_format: ShardFormat
    tokenizer: tokenization.Tokenizer
    decoder: Decoder

    @classmethod
    def of(cls, tasks: CachedTasks, tokenizer: tokenization.Tokenizer) -> "CutContext":
        from prep.steps.kernels.decoding import compiled_decoder  # Late: it loads numba.

        decoder = compiled_decoder(tokenizer.decoder)
        return cls(tasks.cache.store, tasks.shard_format, tokenizer, decoder)


def cut_shard(context: CutContext, job: Job[tuple[Shard, str]]) -> TaskResult:
    """Takes a shard and its file of lines to cut. Gives the copy, and a table of what it lacks."""
    store, (shard, name) = context.store, job.input
    cuts = read_lines(store, name)
    owners = cuts["document"].astype(np.int64)
    sizes, kept = np.empty(shard.documents, np.int64), np.empty(shard.documents, bool)
    with ShardWriter(store, context.shard_format) as writer:
        for block, rows in read_rows(store, shard, context.shard_format):
            its = cuts[slice(*owners.searchsorted([block.start, block.stop]))].copy()
            its["document"] -= block.start
            try:
                left, kept[block] = _cut_rows(rows, its, context, job.threads)
            except TextNotKept:  # Its lines were listed from its text, so it has changed since.
                raise Mismatch(shard.bin, "its checksum is wrong") from None
            sizes[block] = rows.docs["text_bytes"]
            writer.add(left)
        copy = writer.finish()
    dropped = Decisions(REASON, np.flatnonzero(~kept))
    table = Table.merged([dropped], range(shard.documents), 0).of_shard(0, shard.documents)
    drops = table.save(store) if len(table.rows) else None
    return TaskResult({"copy": copy}, drops=drops, amounts=table.amounts(sizes))


def _cut_rows(
    rows: Rows, cuts: NDArray[Any], context: CutContext, threads: int
) -> tuple[Rows, Mask]:
    """What is left of these rows, and which of them that is."""
    tokenizer, docs, sequences = context.tokenizer, rows.docs.copy(), rows.sequences
    owners = cuts["document"].astype(np.int64)
    lost = np.bincount(owners, cuts["end"] - cuts["start"], len(docs))
    keep = lost == 0
    changed = ~keep & (100 * lost <= _MOST_PERCENT_CUT * docs["text_bytes"].astype(np.int64))

    columns = dict(rows.columns)
    # A takedown follows this from the hash of a cut text to the whole document, and back.
    columns.setdefault(READ_HASH, Numbers(rows.docs["hash"].copy()))
    no_texts = Texts(np.empty(0, np.uint8), np.zeros(len(docs) + 1, np.int64))
    kept_text = columns.setdefault(TEXT, Strings(no_texts, np.ones(len(docs), bool)))
    if changed.any():
        stored = sequences.select(changed), docs[changed], kept_text.select(changed)
        whole = restore(context.decoder, *stored, are_chats=False)
        whole = whole.with_column(_ROW, Numbers(np.flatnonzero(changed)))
        its = cuts[changed[owners]]
        its["document"] = (np.cumsum(changed) - 1)[its["document"]]
        new = with_kept_text(_tokenized_without(its, whole, tokenizer, threads), context.decoder)
        assert new.ids is not None
        numbers, dtype = new.columns[_ROW].values, DTYPES[tokenizer.dtype]
        ids = new.ids.wrapped(tokenizer.prefix, tokenizer.suffix, dtype, np.ones(len(new), bool))
        sequences, keep[numbers] = sequences.replace(numbers, ids), True
        docs["hash"][numbers], docs["text_bytes"][numbers] = new.hashes(), new.texts.lengths
        texts = kept_text.values.replace(numbers, new.columns[TEXT].values)
        columns[TEXT] = Strings(texts, texts.lengths == 0)
    left = {name: column.select(keep) for name, column in columns.items()}
    return Rows(sequences.select(keep), docs.compress(keep), left), keep


def _tokenized_without(
    cuts: NDArray[Any], whole: Documents, tokenizer: tokenization.Tokenizer, threads: int
) -> Documents:
    """The documents without these lines, less any of which nothing is left."""
    owners, old = cuts["document"].astype(np.int64), whole.texts
    spans = np.column_stack([cuts["start"], cuts["end"]]) + old.offsets[owners, None]
    pieces = Ragged(old.values, np.concatenate([[0], spans.ravel(), old.offsets[-1:]]))
    left = pieces.select(np.arange(len(pieces)) % 2 == 0).values
    lost = np.bincount(owners, spans[:, 1] - spans[:, 0]).astype(np.int64)
    texts = Texts.from_lengths(left, old.lengths - lost)

    encoder = tokenization.encoder(tokenizer)
    own = places_left(whole, cuts, tokenizer, encoder)
    new = markers.with_own(replace(whole.with_texts(texts), ids=None), own)
    return markers.encode(new.select(~is_blank(texts)), tokenizer, encoder, threads)

"""`prep show`: documents and rows, decoded, traced to their source, and described as plain text."""

from dataclasses import dataclass

import numpy as np

from prep.core.documents import Origin
from prep.core.errors import UsageError
from prep.dataset import Rows, Split
from prep.dataset.manifest import TokenizerInfo
from prep.dataset.packing.layout import Array, find_sequences, unpack_mask
from prep.report.lengths import layout_name
from prep.tokenization import load_codec


@dataclass(frozen=True)
class Passage:
    """A document, or as much of it as one row holds."""

    document: int
    origin: Origin
    hash: str  # Of the whole document.
    ids: list[int]
    text: str
    target: str | None = None  # For a pair, whose input is `text`.


@dataclass(frozen=True, kw_only=True)
class MaskedPassage(Passage):
    """From a dataset in which only some tokens are learned."""

    learned: list[bool]  # For each id.
    learned_text: list[tuple[int, int]]  # Where each run of those starts and stops in `text`.


@dataclass(frozen=True)
class Row:
    row: int
    layout: str
    padding: int
    documents: list[Passage]


def read_document(split: Split, number: int) -> Passage:
    """The text leaves out any BOS and EOS that the build added, so it reads as its source does."""
    number = _checked(number, len(split), "document", split)
    codec, tokenizer = load_codec(split.dataset.tokenizer_path), split.dataset.tokenizer
    if split.masked:
        return _masked_passage(split, number, split[number], mask_of(split, number))
    texts = [codec.decode(without_markers(ids, tokenizer)) for ids in sequences(split, number)]
    return Passage(
        number, split.origin(number), hash_of(split, number), split[number].tolist(), *texts
    )


def read_row(rows: Rows, number: int) -> Row:
    """The text is what a model sees, BOS and EOS included."""
    split = rows.split
    number = _checked(number, len(rows), "row", split)
    row, documents = rows[number], rows.documents(number)
    if rows.causal:
        masks = [row["attention_mask"].astype(bool)]
        starts = np.flatnonzero(row["position_ids"][masks[0]] == 0)
        parts = [[ids] for ids in np.split(row["input_ids"][masks[0]], starts[1:])]
        documents = [document for document in documents if len(split[document])] or documents
    else:
        masks = [row["inputs_mask"].astype(bool), row["targets_mask"].astype(bool)]
        parts = [[row["inputs"][masks[0]], row["targets"][masks[1]]]]
    codec = load_codec(split.dataset.tokenizer_path)
    passages, done = list[Passage](), 0
    # A token is learned where it is the target of the one before it.
    learned = np.append(False, row["targets"] != rows.pack.ignore)
    for n, part in zip(documents, parts, strict=True):
        ids = np.hstack(part)
        if split.masked:
            passages.append(_masked_passage(split, n, ids, learned[done : done + len(ids)]))
        else:
            texts = map(codec.decode, part)
            passages.append(Passage(n, split.origin(n), hash_of(split, n), ids.tolist(), *texts))
        done += len(ids)
    padding = sum(int(np.count_nonzero(~mask)) for mask in masks)
    return Row(number, layout_name(rows.pack), padding, passages)


def _masked_passage(split: Split, document: int, ids: Array, learned: Array) -> MaskedPassage:
    pieces = load_codec(split.dataset.tokenizer_path).pieces(ids)
    places = np.cumsum([0, *map(len, pieces)])
    edges = places[np.flatnonzero(np.diff(learned, prepend=False, append=False))].tolist()
    return MaskedPassage(
        document,
        split.origin(document),
        hash_of(split, document),
        ids.tolist(),
        "".join(pieces),
        learned=learned.tolist(),
        learned_text=list(zip(edges[::2], edges[1::2], strict=True)),
    )


def mask_of(split: Split, document: int) -> Array:
    """Whether each of a conversation's tokens is learned."""
    shards, starts, lengths = find_sequences(split, np.array([document]))
    return unpack_mask(split.shard_mask(int(shards[0])), int(starts[0]), int(lengths.sum()))


def hash_of(split: Split, document: int) -> str:
    """The XXH3-128 of a document's cleaned text, in hex, as `clean.exclude` lists it."""
    shard, local = split.locate(document)
    return bytes(split.shard_docs(shard)[local]["hash"]).hex()


def sequences(split: Split, document: int) -> list[Array]:
    """A document's ids as one sequence, or as an input and a target."""
    if split.per_document == 1:
        return [split[document]]
    shard, local = split.locate(document)
    return np.split(split[document], [split.shard_index(shard)[0][2 * local]])


def without_markers(ids: Array, tokenizer: TokenizerInfo) -> Array:
    return ids[int(tokenizer.bos_id is not None) : len(ids) - tokenizer.appends_eos]


def _checked(number: int, count: int, what: str, split: Split) -> int:
    if not -count <= number < count:
        choice = f"Choose from 0 to {count - 1}." if count else f"It has no {what}s at all."
        raise UsageError(f"The {split.name} split has no {what} {number}. {choice}")
    return number % count


def describe_passage(passage: Passage, split: str) -> str:
    size, text = f"{len(passage.ids):,} tokens", passage.text
    if isinstance(passage, MaskedPassage):
        size += f", {sum(passage.learned):,} of them ⟦learned⟧"
        for start, stop in reversed(passage.learned_text):
            text = f"{text[:start]}⟦{text[start:stop]}⟧{text[stop:]}"
    target = "" if passage.target is None else f"\n--- target\n{passage.target}"
    return f"--- {split} document {passage.document}: {passage.origin} ({size})\n{text}{target}"


def describe_row(row: Row, split: str) -> str:
    tokens = sum(len(passage.ids) for passage in row.documents)
    title = f"{split} row {row.row} ({row.layout}): {tokens:,} tokens, {row.padding:,} of padding"
    return "\n\n".join([title, *(describe_passage(passage, split) for passage in row.documents)])

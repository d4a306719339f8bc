"""Tokenizes rendered conversations, a batch at a time, and marks the tokens that are learned.

`tokenizers` cuts a text at its special tokens and encodes each piece alone. Doing the same here
gives its ids, from any engine, while a quoted marker stays inside a piece and so stays text.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from prep.core import keys
from prep.core.conversations import Message
from prep.core.documents import TextEncoder
from prep.core.errors import UsageError
from prep.core.printable import one_line
from prep.core.ragged import Ragged, Texts, lengths_of
from prep.recipe.settings import TokenizerSettings
from prep.tokenization import definition as definitions
from prep.tokenization.chat.rendering import Pieces, render_all
from prep.tokenization.encoding import Encoder
from prep.tokenization.resolving import resolve
from prep.tokenization.tokenizer import DEFINITION, GENERATION, Tokenizer


def between_markers(tokenizer: Tokenizer) -> Tokenizer:
    """The tokenizer for the pieces. Most do the same at a text's start as after a marker."""
    if not (tokenizer.chat and tokenizer.chat.spaces_only_the_start):
        return tokenizer
    definition = definitions.outline(tokenizer.files[DEFINITION])
    definitions.drop_start_space(definition)
    files = {**tokenizer.files, DEFINITION: definitions.dump(definition)}
    return replace(tokenizer, files=files, fingerprint=keys.between_markers(tokenizer.fingerprint))


class ChatEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        """Takes the tokenizer that `between_markers` gives. `encode` needs an encoder of it too."""
        assert tokenizer.chat
        self._format = tokenizer.chat
        self._widths = _token_widths(tokenizer.files[DEFINITION])

    def encode(
        self, conversations: Sequence[Pieces], encoder: TextEncoder, threads: int = 1
    ) -> tuple[Ragged, Ragged]:
        """For each conversation, its ids, and a boolean for each that says if it is learned."""
        conversations = list(map(self._with_leading_space, conversations))
        # An empty marker after each conversation keeps text and markers in step across them.
        pieces = list(chain.from_iterable((*each.pieces, "") for each in conversations))
        counts = np.array([len(each.pieces) + 1 for each in conversations], np.int64)
        learned = [span for each in conversations for span in each.learned]
        texts, markers, heads = pieces[::2], pieces[1::2], [head for _, head, _ in learned]
        encoded, rows = _encode_each_once(texts + heads, encoder, threads)
        text_rows, head_rows = rows[: len(texts)], rows[len(texts) :]

        # Each piece is a run in one table: the encoded texts, followed by the markers' ids.
        marker_ids = np.array(
            [self._format.markers.get(marker, -1) for marker in markers], np.int32
        )
        table = np.concatenate([encoded.values, marker_ids], dtype=np.int32, casting="unsafe")
        starts, lengths = np.empty((2, len(pieces)), np.int64)
        starts[::2], lengths[::2] = encoded.offsets[text_rows], encoded.lengths[text_rows]
        starts[1::2], lengths[1::2] = np.arange(len(encoded.values), len(table)), marker_ids >= 0
        ids = _runs(table, starts, lengths)

        first_pieces = np.append(0, counts.cumsum())
        shift = first_pieces[:-1].repeat([len(each.learned) for each in conversations])
        first, last = (shift + np.array([s[n] for s in learned], np.int64) for n in (0, 2))
        head_ids = _runs(table, encoded.offsets[head_rows], encoded.lengths[head_rows])
        head_widths = np.diff(self._reach(head_ids)[head_ids.offsets])
        # A span starts with the first token that reaches past its head. No token has a width of
        # 0, so only that many tokens of the piece need a look.
        near = _runs(table, starts[first], np.minimum(lengths[first], head_widths))
        reach = self._reach(near)
        past = reach.searchsorted(reach[near.offsets[:-1]] + head_widths, "right") - 1
        skipped = np.minimum(past, near.offsets[1:]) - near.offsets[:-1]

        # Between these edges, the tokens are not learned and learned by turns.
        edges = np.column_stack([ids.offsets[first] + skipped, ids.offsets[last + 1]]).ravel()
        sizes = np.diff(edges, prepend=0, append=len(ids.values))
        mask, borders = (np.arange(len(sizes)) % 2 == 1).repeat(sizes), ids.offsets[first_pieces]
        return Ragged(ids.values, borders), Ragged(mask, borders)

    def _reach(self, rows: Ragged) -> NDArray[np.int64]:
        """The width of all the tokens before each, and a last entry for the end."""
        return np.append(0, self._widths[rows.values].cumsum())

    def _with_leading_space(self, conversation: Pieces) -> Pieces:
        """The one that `between_markers` keeps the tokenizer from adding."""
        (start, *rest), learned = conversation if self._format.spaces_only_the_start else ([""], [])
        if start[:1] in ("", " ", "▁"):
            return conversation
        spaced = [(first, " " * (first == 0) + head, last) for first, head, last in learned]
        return Pieces([f" {start}", *rest], spaced)


@dataclass(frozen=True)
class Prompt:
    ids: list[int]  # They end in the opening of the assistant's turn.
    stops: list[int]  # Any of these ends that turn.


def prompt_for(folder: Path, messages: list[Message]) -> Prompt:
    """`folder` holds a tokenizer with its chat template."""
    settings = TokenizerSettings(name=str(folder.absolute()), eos=False)
    tokenizer = between_markers(resolve(settings, chats=True))
    assert tokenizer.chat
    (rendered,) = render_all(tokenizer.chat, [(messages, None, None)], prompt=True)
    if isinstance(rendered, str):
        raise UsageError(
            f"The chat template in {folder} does not take this prompt: {one_line(rendered)}"
        )
    ids, _ = ChatEncoder(tokenizer).encode([Pieces(rendered.pieces, [])], Encoder(tokenizer))
    return Prompt(ids.values.tolist(), json.loads(tokenizer.files[GENERATION])["eos_token_id"])


def _encode_each_once(
    texts: list[str], encoder: TextEncoder, threads: int
) -> tuple[Ragged, NDArray[np.int64]]:
    """Ids for the distinct texts, and each text's row. Headers and system prompts recur."""
    row_of = {text: row for row, text in enumerate(dict.fromkeys(["", *texts]))}
    encoded = encoder.encode(Texts.of(map(str.encode, list(row_of)[1:])), threads)
    rows = np.fromiter(map(row_of.__getitem__, texts), np.int64, len(texts))
    return Ragged(encoded.values, np.append(0, encoded.offsets)), rows


@lru_cache(maxsize=1)  # A worker needs the same for every task.
def _token_widths(definition: bytes) -> NDArray[np.int64]:
    """The length of each token's name, by id.

    The fast engine gives no offsets. These serve as well, since they add up to the same however a
    text is cut into tokens.
    """
    vocabulary = definitions.vocabulary(definitions.parse(definition))
    widths = np.zeros(max(vocabulary.values()) + 1, np.int64)
    widths[list(vocabulary.values())] = lengths_of(list(vocabulary))
    return widths


def _runs(values: NDArray[np.int32], starts: NDArray[np.int64], sizes: NDArray[np.int64]) -> Ragged:
    """A row for each run of `values`."""
    offsets = np.append(0, sizes.cumsum())
    places = (starts - offsets[:-1]).repeat(sizes)
    places += np.arange(len(places))
    return Ragged(values.take(places), offsets)

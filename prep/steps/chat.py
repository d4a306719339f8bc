"""The last step for conversations: it runs the chat template, and rejects those that fail."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from itertools import compress
from typing import Self

import numpy as np
from numpy.typing import NDArray

from prep.core import keys
from prep.core.columns import MASK, TokenFlags
from prep.core.conversations import UNPRINTABLE, Conversation, Conversations, is_learned
from prep.core.documents import Documents, Drops, TextEncoder
from prep.core.printable import one_line
from prep.steps.step import Step
from prep.tokenization.chat.encoding import ChatEncoder
from prep.tokenization.chat.rendering import Pieces, render_all
from prep.tokenization.tokenizer import ChatFormat, Tokenizer

_MOST_CHARS = 200


@dataclass(frozen=True, eq=False, kw_only=True)
class Rendered(Conversations):
    """Conversations with the template's text for each, which is what gets tokenized."""

    pieces: NDArray[np.object_]
    chat_encoder: ChatEncoder

    _arrays = (*Conversations._arrays, "pieces")

    def current(self) -> Iterator[Conversation]:
        return iter(self.conversations)  # No step comes after the one that brought them up to date.

    def encoded(self, encoder: TextEncoder, threads: int) -> Self:
        ids, learned = self.chat_encoder.encode(self.pieces.tolist(), encoder, threads)
        return replace(self, ids=ids).with_column(MASK, TokenFlags(learned))


@dataclass(frozen=True)
class Render(Step):
    tokenizer: Tokenizer  # As `between_markers` gives it.

    name = "chat"

    @property
    def format(self) -> ChatFormat:
        assert self.tokenizer.chat
        return self.tokenizer.chat

    def key(self) -> dict[str, object]:
        return keys.chat(self.format.digest)

    def apply(self, documents: Documents) -> Documents:
        assert isinstance(documents, Conversations)
        chats = [(each.messages, each.tools, each.variables) for each in documents.current()]
        has_answer = [
            any(m["role"] == "assistant" and is_learned(m) for m in messages)
            for messages, _, _ in chats
        ]
        documents = documents.drop(~np.array(has_answer, bool), "chat.no_assistant_turn")
        rendered = render_all(self.format, list(compress(chats, has_answer)))
        problems = list(map(self._problem, rendered))
        bad, drops = np.fromiter(map(bool, problems), bool), documents.drops
        if bad.any():
            listed, size = list(filter(None, problems)), documents.text_bytes(bad)
            drops += (Drops("bad", documents.origins[bad], listed, size),)
        given = {each.name: getattr(documents, each.name) for each in fields(documents)}
        given["drops"] = drops
        pieces, encoder = np.fromiter(rendered, object), ChatEncoder(self.tokenizer)
        return Rendered(**given, pieces=pieces, chat_encoder=encoder).select(~bad)

    def _problem(self, rendered: Pieces | str) -> str:
        if not isinstance(rendered, str) and rendered.learned:
            return ""
        why = rendered if isinstance(rendered, str) else "it prints none of the assistant's turns"
        return f"{UNPRINTABLE} {self.format.name} does not take it: {one_line(why[:_MOST_CHARS])}"

"""The last step for conversations: it runs the chat template, and drops those that fail."""

import logging
from dataclasses import dataclass, field, fields, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from prep.core import keys
from prep.core.columns import MASK, TokenFlags
from prep.core.conversations import Conversations
from prep.core.documents import Documents, TextEncoder
from prep.core.printable import one_line
from prep.steps.step import Step
from prep.tokenization.chat.encoding import ChatEncoder
from prep.tokenization.chat.rendering import renderer
from prep.tokenization.chat.sandbox import Rejected
from prep.tokenization.chat.turns import Unclear
from prep.tokenization.tokenizer import ChatFormat, Tokenizer

log = logging.getLogger(__name__)

_REASONS = ["chat.no_assistant_turn", "chat.rejected", "chat.unclear_turn"]
_KEPT, _NO_ASSISTANT_TURN, _REJECTED, _UNCLEAR = range(4)
_USUAL_ROLES = {"system", "developer", "user", "assistant", "tool", "ipython", "function"}
_MOST_WARNINGS = 5
_WARNING_CHARS = 200


@dataclass(frozen=True, eq=False, kw_only=True)
class Rendered(Conversations):
    """Conversations with the template's text for each, which is what gets tokenized."""

    pieces: NDArray[np.object_]
    chat_encoder: ChatEncoder

    _arrays = (*Conversations._arrays, "pieces")

    def encoded(self, encoder: TextEncoder, threads: int) -> Self:
        ids, learned = self.chat_encoder.encode(self.pieces.tolist(), encoder, threads)
        return replace(self, ids=ids).with_column(MASK, TokenFlags(learned))


@dataclass(frozen=True)
class Render(Step):
    tokenizer: Tokenizer  # As `between_markers` gives it.
    _warned: set[str] = field(default_factory=set)

    name = "chat"

    @property
    def format(self) -> ChatFormat:
        assert self.tokenizer.chat
        return self.tokenizer.chat

    def key(self) -> dict[str, object]:
        return keys.chat(self.format.digest)

    def apply(self, documents: Documents) -> Documents:
        assert isinstance(documents, Conversations)
        render = renderer(self.format).render
        rendered, verdicts = np.empty(len(documents), object), np.zeros(len(documents), np.int8)
        for row, conversation in enumerate(documents.current()):
            roles = {message["role"] for message in conversation.messages}
            for role in sorted(roles - _USUAL_ROLES):
                self._warn(
                    f"Messages with the role {role[:_WARNING_CHARS]!r} are not learned, and the "
                    'template may leave them out. If they are answers, rename it to "assistant".'
                )
            if "assistant" not in roles:
                verdicts[row] = _NO_ASSISTANT_TURN
                continue
            try:
                pieces = render(conversation.messages, conversation.tools)
                if not pieces.learned:
                    raise Unclear("it prints none of the assistant's turns")
                rendered[row] = pieces
            except (Rejected, Unclear) as error:
                verdicts[row] = _REJECTED if isinstance(error, Rejected) else _UNCLEAR
                self._warn(
                    f"The chat template {self.format.name} drops conversations as "
                    f"{_REASONS[verdicts[row] - 1]}: {str(error)[:_WARNING_CHARS]}"
                )
        given = {each.name: getattr(documents, each.name) for each in fields(documents)}
        batch = Rendered(**given, pieces=rendered, chat_encoder=ChatEncoder(self.tokenizer))
        return batch.drop_by_rule(verdicts, _REASONS)

    def _warn(self, message: str) -> None:
        """A template's error may quote a message, so it cannot go in the record of drops."""
        if message not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(message)
            log.warning("%s", one_line(message))

"""The last step for conversations: it runs the chat template, and drops those that fail."""

import logging
from dataclasses import dataclass, field, replace

import numpy as np

from prep.core.documents import RENDERED, Documents
from prep.core.printable import one_line
from prep.steps.step import Step
from prep.tokenization.chat.rendering import Pieces, renderer
from prep.tokenization.chat.sandbox import Rejected
from prep.tokenization.chat.turns import Unclear
from prep.tokenization.tokenizer import ChatFormat

log = logging.getLogger(__name__)

_REASONS = ["chat.no_assistant_turn", "chat.rejected", "chat.unclear_turn"]
_KEPT, _NO_ASSISTANT_TURN, _REJECTED, _UNCLEAR = range(4)
_USUAL_ROLES = {"system", "developer", "user", "assistant", "tool", "ipython", "function"}
_MOST_WARNINGS = 5
_WARNING_CHARS = 200


@dataclass(frozen=True)
class Render(Step):
    format: ChatFormat
    _warned: set[str] = field(default_factory=set)

    name = "chat"
    cost = 5

    def key(self) -> dict[str, object]:
        return {"chat": self.format.digest}

    def apply(self, documents: Documents) -> Documents:
        render = renderer(self.format).render
        rendered, verdicts = np.empty(len(documents), object), np.zeros(len(documents), np.int8)
        for row, conversation in enumerate(documents.conversations()):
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
                pieces: Pieces = render(conversation.messages, conversation.tools)
                if not pieces.learned:
                    raise Unclear("it prints none of the assistant's turns")
                rendered[row] = pieces
            except (Rejected, Unclear) as error:
                verdicts[row] = _REJECTED if isinstance(error, Rejected) else _UNCLEAR
                self._warn(
                    f"The chat template {self.format.name} drops conversations as "
                    f"{_REASONS[verdicts[row] - 1]}: {str(error)[:_WARNING_CHARS]}"
                )
        documents = replace(documents, fields={**documents.fields, RENDERED: rendered})
        return documents.drop_by_rule(verdicts, _REASONS)

    def _warn(self, message: str) -> None:
        """A template's error may quote a message, so it cannot go in the record of drops."""
        if message not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(message)
            log.warning("%s", one_line(message))

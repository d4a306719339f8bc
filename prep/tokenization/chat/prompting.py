"""A question for a fine-tuned model, in the ids that its training conversations started with."""

import json
from dataclasses import dataclass
from pathlib import Path

from prep.core.documents import Message
from prep.core.errors import UsageError
from prep.core.printable import one_line
from prep.recipe.settings import TokenizerSettings
from prep.tokenization.chat.encoding import ChatEncoder, between_markers
from prep.tokenization.chat.rendering import Pieces, renderer
from prep.tokenization.chat.sandbox import Rejected
from prep.tokenization.chat.turns import Unclear
from prep.tokenization.encoding import Encoder
from prep.tokenization.resolving import resolve
from prep.tokenization.tokenizer import GENERATION


@dataclass(frozen=True)
class Prompt:
    ids: list[int]  # They end in the opening of the assistant's turn.
    stops: list[int]  # Any of these ends that turn.


def prompt_for(folder: Path, messages: list[Message]) -> Prompt:
    """`folder` holds a tokenizer with its chat template."""
    settings = TokenizerSettings(name=str(folder.absolute()), eos=False)
    tokenizer = between_markers(resolve(settings, chats=True))
    assert tokenizer.chat
    try:
        pieces = renderer(tokenizer.chat).render(messages, None, prompt=True).pieces
    except (Rejected, Unclear) as error:
        raise UsageError(
            f"The chat template in {folder} does not take this prompt: {one_line(str(error))}"
        ) from None
    ids, _ = ChatEncoder(tokenizer, Encoder(tokenizer)).encode([Pieces(pieces, [])])
    return Prompt(ids.values.tolist(), json.loads(tokenizer.files[GENERATION])["eos_token_id"])

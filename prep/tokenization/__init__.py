"""Text to ids. See docs/tokenizers.md.

The driver calls `resolve` and `prepare`; each worker calls `encoder` with the result.
"""

from pathlib import Path
from typing import TYPE_CHECKING

from prep.tokenization.codec import Codec, load_codec
from prep.tokenization.encoding import Encoder, EnginesDisagree, encoder
from prep.tokenization.marked import prompt_ids
from prep.tokenization.resolving import resolve
from prep.tokenization.tokenizer import Tokenizer
from prep.tokenization.training import train_sentencepiece
from prep.tokenization.vetting import prepare

if TYPE_CHECKING:
    from prep.tokenization.chat.encoding import Prompt

__all__ = [
    "Codec",
    "Encoder",
    "EnginesDisagree",
    "Tokenizer",
    "chat_prompt",
    "encoder",
    "load_codec",
    "prepare",
    "prompt_ids",
    "resolve",
    "train_sentencepiece",
]


def chat_prompt(folder: Path, question: str, system: str | None = None) -> "Prompt":
    """For `trainer.sample`. `folder` holds a tokenizer with its chat template."""
    from prep.tokenization.chat.encoding import prompt_for  # Late: plain text needs no jinja2.

    said = {"user": question} if system is None else {"system": system, "user": question}
    # A command line may hold bytes that are not UTF-8.
    texts = {role: text.encode(errors="replace").decode() for role, text in said.items()}
    return prompt_for(folder, [{"role": role, "content": text} for role, text in texts.items()])

"""A model to evaluate, with its tokenizer: one of our runs, or a Hugging Face model."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from prep.core.errors import UsageError
from trainer.evaluation.items import EvalSet
from trainer.model.base import Model
from trainer.model.pretrained import Pretrained
from trainer.run.record import Run
from trainer.run.tokenizer import template_bos
from trainer.run.weights import find_weights, load_model

_DEFAULT_SEQ_LEN = 2048  # A published model's context may be far too long to fit in memory.
_MOST_LOST = 0.001  # Unicode normalization, which many tokenizers apply, changes less than this.


@dataclass(frozen=True)
class Tokenizer:
    encode: Callable[[str], list[int]]  # Adds no marker, and takes any that is spelled as text.
    decode: Callable[[Sequence[int]], str]

    @classmethod
    def in_folder(cls, folder: Path) -> "Tokenizer":
        """That of a dataset, or of a model that was trained on one."""
        try:
            from prep.tokenization import load_codec

            codec = load_codec(folder)
        except ImportError as error:
            raise UsageError(
                f"Evaluating needs the tokenizer's library. Install {error.name}."
            ) from error
        return cls(codec.encode, codec.decode)

    def describe_loss(self, on: EvalSet) -> str | None:
        """None if the ids hold the whole text. A model pays no bits for what they leave out."""
        lost = Counter[str]()
        for item in on.items:
            if (decoded := self.decode(self.encode(item.text))) != item.text:
                # Some decoders strip the space that a choice starts with.
                lost += Counter(item.text.removeprefix(" ")) - Counter(decoded)
        share = len("".join(lost.elements()).encode()) / on.sizes.sum()
        if share <= _MOST_LOST:
            return None
        example = json.dumps(lost.most_common(1)[0][0], ensure_ascii=False)
        return (
            f"loses {share:.1%} of the bytes in {on.name}, such as {example}, so its bits a byte "
            "are too low to compare with another tokenizer's"
        )


@dataclass(frozen=True)
class LanguageModel:
    model: Model
    tokenizer: Tokenizer
    start_id: int  # The token that comes before a document.
    seq_len: int  # The most tokens that it is given at once.


def open_model(name: str, device: torch.device, seq_len: int | None = None) -> LanguageModel:
    model: Model
    if found := find_weights(Path(name)):
        folder, run = found
        model, tokenizer = load_model(folder, run), Tokenizer.in_folder(folder)
        trained = run.settings.seq_len
        starts, seq_len = _start_ids(folder, run), seq_len or trained
        if seq_len > trained and not run.settings.init_from:
            raise UsageError(
                f"{name} was trained on rows of {trained:,} tokens, and would do worse on longer "
                f"ones for that reason alone. Pass --seq-len {trained}, or leave it out."
            )
    else:
        model = Pretrained(name)
        theirs = model.base_tokenizer
        tokenizer = Tokenizer(
            partial(
                theirs.encode, add_special_tokens=False, split_special_tokens=True, verbose=False
            ),
            partial(theirs.decode, clean_up_tokenization_spaces=False),
        )
        starts = [theirs.eos_token_id, theirs.bos_token_id][:: -1 if model.expects_bos else 1]
        seq_len = seq_len or min(max(model.context or 0, 0) or _DEFAULT_SEQ_LEN, _DEFAULT_SEQ_LEN)
    if isinstance(model, Pretrained):
        model.check_supports(seq_len, document_mask=False)
    start_id = next((each for each in starts if each is not None), None)
    if start_id is None:
        raise UsageError(
            f"The tokenizer of {name} has neither BOS nor EOS, so a document's first token cannot "
            "be predicted. Train on a dataset whose tokenizer has one of them."
        )
    return LanguageModel(model.to(device).eval(), tokenizer, start_id, seq_len)


def _start_ids(folder: Path, run: Run) -> list[int | None]:
    """In order of preference. Without BOS, a document followed the last one's EOS in training."""
    return [run.tokenizer.bos_id, template_bos(folder), run.tokenizer.eos_id]

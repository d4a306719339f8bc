"""The bits that a model needs for each item of an evaluation set.

A text follows the model's start token and its prompt, and each of its tokens is predicted exactly
once. One that is longer than the model's rows is predicted a row at a time, and a last, shorter
part gets as much of the text before it as fits. With rows of 4, and S for the start token:

    input   S a b c    d e f g    f g h i
    target  a b c d    e f g h    . . i j

These are lm-evaluation-harness's windows. The end of a text is not predicted, since it has no byte.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional as F

from prep.core.errors import DataError
from trainer.evaluation.items import EvalSet, Item
from trainer.evaluation.models import LanguageModel
from trainer.model.base import IGNORE, Model
from trainer.model.loss import chunk_tokens

# A row for each item: the bits of its text, and whether the right choice is the likeliest, as it
# stands and for its length in bytes.
SCORES = np.dtype([("bits", "<f8"), ("correct", "?"), ("correct_norm", "?")])
Scores = NDArray[Any]

_CPU_TOKENS, _GPU_TOKENS = 2**12, 2**14  # The most in one forward pass.


@dataclass(frozen=True)
class _Window:
    choice: int  # Counted over all the items.
    ids: NDArray[np.int32]  # The input, and one more.
    targets: int  # How many of the last ids are predicted.


def score(model: LanguageModel, items: Sequence[Item]) -> Scores:
    texts = [(item.prompt, choice) for item in items for choice in item.choices]
    windows = [
        window for number, text in enumerate(texts) for window in _windows(model, number, *text)
    ]
    bits = np.zeros(len(texts))
    for batch in _batches(model.model, windows):
        np.add.at(bits, [window.choice for window in batch], _bits(model.model, batch))
    if not np.isfinite(bits).all():
        raise DataError("The model's loss is not finite, so its weights are unusable.")

    scores = np.zeros(len(items), SCORES)
    ends = np.cumsum([len(item.choices) for item in items])
    for row, (item, own) in enumerate(zip(items, np.split(bits, ends[:-1]), strict=True)):
        per_byte = own / [len(choice.encode()) for choice in item.choices]
        scores[row] = (
            own[item.answer],
            own.argmin() == item.answer,
            per_byte.argmin() == item.answer,
        )
    return scores


def summarize(scores: Scores, sizes: NDArray[np.int64], on: EvalSet) -> dict[str, float]:
    """The figures that the commands print. `scores` may have a row for each of several seeds."""
    summary = {"bits_per_byte": float(scores["bits"].sum(-1).mean() / sizes.sum())}
    if on.has_questions:
        summary["accuracy"] = float(scores["correct"].mean())
        summary["accuracy_norm"] = float(scores["correct_norm"].mean())
    return summary | {"items": len(sizes), "bytes": int(sizes.sum())}


def _windows(model: LanguageModel, choice: int, prompt: str, text: str) -> Iterator[_Window]:
    encode = model.tokenizer.encode
    before, whole = encode(prompt) if prompt else [], encode(prompt + text)
    if whole[: len(before)] != before:  # A token spans the two, and so would hide part of the text.
        whole = before + encode(text)
    ids = np.array([model.start_id, *whole], np.int32)
    for first in range(1 + len(before), len(ids), model.seq_len):
        end = min(first + model.seq_len, len(ids))
        yield _Window(choice, ids[max(0, end - 1 - model.seq_len) : end], end - first)


def _batches(model: Model, windows: list[_Window]) -> Iterator[list[_Window]]:
    """Windows of like length together, with the longest of each batch first."""
    on_gpu = model.head.is_cuda
    tokens = min(chunk_tokens(model.vocab_size, on_gpu), _GPU_TOKENS if on_gpu else _CPU_TOKENS)
    windows, start = sorted(windows, key=lambda window: -len(window.ids)), 0
    while start < len(windows):
        rows = max(1, tokens // (len(windows[start].ids) - 1))
        yield windows[start : start + rows]
        start += rows


@torch.no_grad()
def _bits(model: Model, batch: list[_Window]) -> NDArray[np.float64]:
    """Each window's bits. Padding comes last, where a causal model's predictions cannot see it."""
    inputs = np.zeros((len(batch), len(batch[0].ids) - 1), np.int64)
    targets = np.full_like(inputs, IGNORE)
    for row, window in enumerate(batch):
        length = len(window.ids) - 1
        inputs[row, :length] = window.ids[:-1]
        targets[row, length - window.targets : length] = window.ids[-window.targets :]
    ids, wanted = (torch.from_numpy(each).to(model.head.device) for each in (inputs, targets))
    nats = F.cross_entropy(model.logits(ids).flatten(0, 1), wanted.flatten(), reduction="none")
    return (nats.view_as(ids).double().sum(1) / math.log(2)).cpu().numpy()

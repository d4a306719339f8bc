"""The interface between the trainer and a model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from prep.dataset.manifest import TokenizerInfo

IGNORE = -100  # A target with nothing to learn, as `F.cross_entropy` expects it.


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    heads: int
    kv_heads: int
    ffn: int
    tied: bool

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    def __str__(self) -> str:
        return (
            f"{self.layers} layers, width {self.width}, {self.heads}/{self.kv_heads} heads, "
            f"ffn {self.ffn}, {'tied' if self.tied else 'untied'}"
        )

    def parameters(self, vocab_size: int) -> int:
        attention = 2 * self.width * (self.heads + self.kv_heads) * self.head_size
        block = attention + 3 * self.width * self.ffn + 2 * self.width
        return self.layers * block + self.width + vocab_size * self.width * (2 - self.tied)


class Model(nn.Module):
    """What the trainer asks of a model, ours or a pretrained one.

    `ids`, `targets` and `positions` are (rows, seq_len). `positions` restart at 0 with each
    document; when they are given, a document cannot attend to the others in its row.
    """

    shape: Shape
    vocab_size: int

    @property
    def head(self) -> Tensor:
        """The output embeddings."""
        raise NotImplementedError

    def forward(self, ids: Tensor, targets: Tensor, positions: Tensor | None = None) -> Tensor:
        """The loss, summed over the targets that are not IGNORE."""
        logits = self.logits(ids, positions).flatten(0, 1)
        return F.cross_entropy(logits.float(), targets.flatten(), reduction="sum")

    def score(self, ids: Tensor, targets: Tensor, positions: Tensor | None = None) -> Tensor:
        """For evaluation: the summed loss, the correct predictions and the number of targets."""
        # Row by row, so that only one row's logits are ever held in 32 bits.
        rows = map(_score_logits, self.logits(ids, positions), targets)
        return torch.stack(list(rows)).sum(0)

    def logits(self, ids: Tensor, positions: Tensor | None = None) -> Tensor:
        """(rows, seq_len, vocab_size)."""
        raise NotImplementedError

    def next_token_logits(self, ids: Tensor, cache: Any) -> tuple[Tensor, Any]:
        """For sampling. Pass a prompt and None, then each new token and the cache returned last."""
        raise NotImplementedError

    def logits_held(self, tokens: int, on_gpu: bool) -> int:
        """How many logits `forward` holds at once, for the estimate of memory."""
        return tokens * self.vocab_size

    def grow_vocabulary(self, vocab_size: int) -> None:
        """Add embeddings for the tokens that the recipe added, if it added any."""
        raise NotImplementedError

    def configure(self, *, compile: bool, recompute: bool) -> None:
        """Turn on `torch.compile`, gradient checkpointing (`recompute`), or both."""
        raise NotImplementedError

    def save(
        self, folder: Path, weights: dict[str, Tensor], tokenizer: TokenizerInfo, seq_len: int
    ) -> None:
        """Write `weights`, a `state_dict` of this model, as `AutoModelForCausalLM` reads them.

        Another thread may be training the model meanwhile.
        """
        raise NotImplementedError


def _score_logits(logits: Tensor, targets: Tensor) -> Tensor:
    loss = F.cross_entropy(logits.float(), targets, reduction="sum")
    correct, counted = (logits.argmax(-1) == targets).sum(), (targets != IGNORE).sum()
    return torch.stack([loss.double(), correct.double(), counted.double()])

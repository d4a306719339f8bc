"""The output layer and the loss, a chunk of tokens at a time.

Logits, at (tokens, vocab_size), can outweigh all the other activations together. So each chunk's
are turned into its loss and its gradients at once, and dropped.
"""

from collections.abc import Iterator
from itertools import starmap
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from trainer.model.base import IGNORE

# A GPU needs large products to be busy. On a CPU, larger chunks only take more memory.
_GPU_LOGITS, _CPU_LOGITS = 2**29, 2**24
_VOCAB_MULTIPLE = 128  # Tensor cores are several times slower on a size such as 50,257.


def chunk_tokens(vocab_size: int, on_gpu: bool) -> int:
    """The tokens in a chunk: a power of two."""
    fitting = (_GPU_LOGITS if on_gpu else _CPU_LOGITS) // vocab_size
    return 1 << max(fitting.bit_length() - 1, 0)


class ChunkedLoss:
    """`x` is (tokens, width), `head` is (vocab_size, width), and `targets` is (tokens,)."""

    def __init__(self, compile: bool = False) -> None:
        def prepare(function: Any) -> Any:
            return torch.compile(function, fullgraph=True, dynamic=False) if compile else function

        self._loss = prepare(_loss)
        self._loss_and_gradient = prepare(_loss_and_gradient)

    def __call__(self, x: Tensor, head: Tensor, targets: Tensor) -> Tensor:
        """The loss, summed over the targets that are not IGNORE."""
        if _compute_dtype(x) != torch.float16:
            return _EarlyGradients.apply(x, head, targets, self._loss_and_gradient)  # type: ignore[no-any-return, no-untyped-call]
        # fp16's gradients need the loss scale, which only the backward pass knows. So that pass
        # computes the logits again.
        weight = _cast_and_pad(head)
        losses = [
            checkpoint(self._loss, part, weight, wanted, len(head), use_reentrant=False)
            for part, wanted in _chunks(x, targets, len(head))
        ]
        return torch.stack(losses).sum()

    def score(self, x: Tensor, head: Tensor, targets: Tensor) -> Tensor:
        """See `Model.score`."""
        weight = _cast_and_pad(head)

        def score_chunk(part: Tensor, wanted: Tensor) -> Tensor:
            logits = _logits(part, weight, len(head))
            # The gradient is wasted, but that takes less time than compiling another function.
            losses, _ = self._loss_and_gradient(logits, wanted)
            counts = (logits.argmax(-1) == wanted).sum(), (wanted != IGNORE).sum()
            return torch.stack([losses.sum().double(), *counts])

        return torch.stack(list(starmap(score_chunk, _chunks(x, targets, len(head))))).sum(0)


class _EarlyGradients(torch.autograd.Function):
    """Finds the gradients in the forward pass, so that no logit is kept or computed twice."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, head: Tensor, targets: Tensor, of_logits: Any) -> Tensor:
        weight = _cast_and_pad(head.detach())
        weight_grad = torch.zeros_like(weight, dtype=head.dtype)

        def of_chunk(part: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
            losses, grad = of_logits(_logits(part, weight, len(head)), wanted)
            _add_product(weight_grad, grad.T, part)
            return losses, grad @ weight

        chunks = _chunks(x.detach(), targets, len(head))
        losses, x_grads = zip(*starmap(of_chunk, chunks), strict=True)
        ctx.save_for_backward(torch.cat(x_grads).type_as(x), weight_grad[: len(head)])
        return torch.cat(losses).sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor, Tensor, None, None]:
        x_grad, head_grad = ctx.saved_tensors
        return x_grad.mul_(scale), head_grad.mul_(scale), None, None


def _loss_and_gradient(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's loss, and the gradient of their sum with respect to the logits."""
    counted, targets = (targets != IGNORE)[:, None], targets.clamp(min=0)[:, None]
    log_chances = logits.log_softmax(-1, dtype=torch.float32)
    of_target = log_chances.gather(-1, targets) * counted
    # A logit's gradient is its chance, less 1 for the target. The 1 is taken off in 32 bits,
    # because 16 would round a chance of 0.999 to 1.
    grad = log_chances.exp_().mul_(counted).type_as(logits)
    grad.scatter_(-1, targets, of_target.expm1().type_as(logits))
    return -of_target, grad


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add `left @ right` to `total`, which may have more bits than they do."""
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    else:
        total.add_(left @ right)


def _loss(x: Tensor, weight: Tensor, targets: Tensor, vocab_size: int) -> Tensor:
    return F.cross_entropy(_logits(x, weight, vocab_size).float(), targets, reduction="sum")


def _logits(x: Tensor, weight: Tensor, vocab_size: int) -> Tensor:
    logits = F.linear(x, weight)
    if len(weight) > vocab_size:
        logits[:, vocab_size:] = -torch.inf
    return logits


def _chunks(x: Tensor, targets: Tensor, vocab_size: int) -> Iterator[tuple[Tensor, Tensor]]:
    size = chunk_tokens(vocab_size, x.is_cuda)
    return zip(torch.split(x.to(_compute_dtype(x)), size), torch.split(targets, size), strict=True)


def _cast_and_pad(head: Tensor) -> Tensor:
    """The head in autocast's 16 bits. That takes a copy anyway, so its padding costs nothing."""
    if (dtype := _compute_dtype(head)) == head.dtype:
        return head
    vocab_size, width = head.shape
    weight = head.new_empty((vocab_size + -vocab_size % _VOCAB_MULTIPLE, width), dtype=dtype)
    weight[:vocab_size] = head
    weight[vocab_size:] = 0
    return weight


def _compute_dtype(tensor: Tensor) -> torch.dtype:
    kind = tensor.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else tensor.dtype

"""For holding flex attention against the dense mask, on either device."""

import copy

import numpy as np
import torch

from trainer.model.base import Shape
from trainer.model.llama import Llama


def packed_rows(seed, seq_len):
    """Ids and positions. A row is one document, then long ones, short ones and padding."""
    rng = np.random.default_rng(seed)
    rows = [np.arange(seq_len)]
    for lengths in [127, 128, 129, 256, 400], [1, 2, 60], [1, 1, 1, 300]:
        rows.append(np.concatenate(list(map(np.arange, rng.choice(lengths, seq_len))))[:seq_len])
    rows[-1][seq_len * 3 // 4 :] = 0
    return torch.from_numpy(rng.integers(300, size=(4, seq_len))), torch.from_numpy(np.stack(rows))


def twins(recompute):
    """A model with grouped queries, and a compiled copy."""
    torch.manual_seed(0)
    plain = Llama(Shape(2, 128, 4, 2, 64, tied=True), 300)
    compiled = copy.deepcopy(plain)
    compiled.configure(compile=True, recompute=recompute)
    return plain, compiled


def assert_same_gradients(model, reference, tolerance):
    for (name, ours), theirs in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() < tolerance * theirs.grad.norm(), name

"""Flex attention's path, as far as a CPU can take it. test_cuda.py has the rest."""

import shutil

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention import flex_attention

from tests.support.masks import assert_same_gradients, packed_rows, twins
from trainer.model import masks

LISTS = [
    f"{whole}{side}_{part}"
    for whole in ("", "full_")
    for side in ("kv", "q")
    for part in ("num_blocks", "indices")
]


@pytest.mark.parametrize("seq_len", [129, 255, 256, 700, 1024])
def test_a_block_mask_is_what_torch_makes_of_the_dense_one(seq_len):
    for seed in range(5):
        _, positions = packed_rows(seed, seq_len)
        ours, dense = masks.block_mask(positions), masks.dense_mask(positions)
        shape = len(positions), None, seq_len, seq_len, "cpu"
        assert torch.equal(flex_attention.create_mask(ours.mask_mod, *shape), dense)
        theirs = flex_attention.create_block_mask(lambda b, _, q, k, m=dense: m[b, 0, q, k], *shape)
        for name in LISTS:
            torch.testing.assert_close(getattr(ours, name), getattr(theirs, name), msg=name)


@pytest.mark.slow
@pytest.mark.parametrize("recompute", [False, True])
def test_flex_attention_compiles_once_and_gives_the_dense_masks_gradients(monkeypatch, recompute):
    """With torch's reference for the kernels, since a CPU has none for the backward pass."""
    torch.compiler.reset()
    backend, compile = CompileCounterWithBackend("aot_eager"), torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **more: compile(f, backend=backend, **more))
    monkeypatch.setattr(masks, "_runs_flex", lambda _: True)
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    dense, flex = twins(recompute)
    for seed in range(3):
        ids, positions = packed_rows(seed, seq_len=300)
        for model in dense, flex:
            model(ids, ids.roll(1), positions).backward()
    assert_same_gradients(flex, dense, tolerance=1e-4)
    assert ["flex_attention" in graph.code for graph in backend.graphs] == [True, False]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
@pytest.mark.skipif("AVX" not in torch.backends.cpu.get_cpu_capability(), reason="needs AVX2")
def test_a_compiled_flex_kernel_gives_the_dense_masks_logits_in_bf16(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(masks, "_runs_flex", lambda _: True)
    dense, flex = twins(recompute=False)
    ids, positions = packed_rows(seed=0, seq_len=700)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        expected = dense.logits(ids, positions)
        torch.testing.assert_close(flex.logits(ids, positions), expected, atol=0.1, rtol=0)
        assert (dense.logits(ids) - expected).abs().max() > 1

"""The paths that only a GPU takes, each held against the CPU's losses."""

import time

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask

from tests.support.masks import assert_same_gradients, packed_rows, twins
from tests.support.training import attempt, losses, metrics, on_ranks, train
from trainer.config import PRESETS, Options, Settings
from trainer.distributed import World
from trainer.hardware import choose_compute, gpu_memory, peak_flops, rows_that_fit
from trainer.learner import Learner
from trainer.model.base import Shape
from trainer.model.llama import Llama
from trainer.model.masks import document_mask
from trainer.run import checkpoint

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU"),
]


@pytest.fixture
def on_gpu(flags, tmp_path):
    torch.compiler.reset()  # One process may compile a function only so many times.
    return [*flags, "--device", "cuda", "--out", tmp_path]


@pytest.mark.parametrize(
    ("more", "tolerance"),
    [
        ("--precision fp32 --no-compile", 2e-3),
        ("--precision fp16 --no-compile --micro-batch 2", 0.05),
        ("--no-compile --gradient-checkpointing", 0.05),
        ("--compile", 0.05),
        ("--compile --gradient-checkpointing --document-mask --micro-batch 4", 0.05),
    ],
)
def test_a_gpu_learns_what_the_cpu_does(on_gpu, reference, tmp_path, more, tolerance):
    train(*on_gpu, *more.split())
    assert losses(tmp_path) == pytest.approx(losses(reference), abs=tolerance)
    last, expected = metrics(tmp_path)[-1], metrics(reference)[-1]
    assert last["val_loss"] == pytest.approx(expected["val_loss"], abs=tolerance)
    assert ("mfu" in last) == (peak_flops(torch.cuda.get_device_name()) is not None)


def test_a_run_moves_between_cpu_and_gpu(on_gpu, reference, tmp_path):
    train(*on_gpu, "--device", "cpu", "--stop-at", 7)
    train(*on_gpu, "--precision", "fp32", "--no-compile", "--stop-at", 13)
    train(*on_gpu, "--device", "cpu")
    assert losses(tmp_path) == pytest.approx(losses(reference), abs=2e-3)


def test_a_step_never_waits_for_the_gpu(on_gpu, monkeypatch):
    def watched(self, step, batch, plain=Learner.step):
        torch.cuda.set_sync_debug_mode("error" if step > 1 else "default")
        try:
            return plain(self, step, batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Learner, "step", watched)
    train(*on_gpu, "--precision", "bf16", "--no-compile", "--micro-batch", 2)


def test_figures_are_right_when_the_gpu_is_far_behind(on_gpu, reference, tmp_path, monkeypatch):
    def delayed(self, step, batch, plain=Learner.step):
        torch.cuda._sleep(10**8)  # Clock cycles.
        return plain(self, step, batch)

    monkeypatch.setattr(Learner, "step", delayed)
    began = time.perf_counter()
    train(*on_gpu, "--precision", "fp32", "--no-compile")
    assert losses(tmp_path) == pytest.approx(losses(reference), abs=2e-3)
    seconds = [6 * 32 / line["tokens_per_s"] for line in metrics(tmp_path)]
    assert min(seconds) > 10**8 / 5e9  # No GPU runs at 5 GHz.
    assert sum(seconds) < time.perf_counter() - began


def test_no_checkpoint_follows_a_loss_that_is_not_finite(on_gpu, tmp_path, monkeypatch):
    def poisoned(self, step, batch, plain=Learner.step):
        if step == 9:
            self.model.norm.weight.data.fill_(torch.nan)
        return plain(self, step, batch)

    monkeypatch.setattr(Learner, "step", poisoned)
    assert "loss is nan at step 9" in attempt(*on_gpu, "--no-compile").stderr
    assert checkpoint.saved_steps(tmp_path) == [5]


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_grouped_queries_get_a_fused_kernel(masked, dtype):
    if torch.cuda.get_device_capability() < (8, 0) and dtype == torch.bfloat16:
        pytest.skip("bf16 needs Ampere")
    model = Llama(Shape(1, 256, 4, 2, 64, tied=True), 300)
    ids = torch.randint(300, (2, 64))
    inputs = [ids, ids.roll(1), *([torch.arange(128).view(2, 64) % 16] if masked else [])]
    expected = model(*inputs).item()
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        with torch.autocast("cuda", dtype):
            loss = model.cuda()(*(tensor.cuda() for tensor in inputs))
        loss.backward()
    assert loss.item() == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("recompute", [False, True])
def test_flex_attention_gives_the_gradients_of_the_dense_mask(recompute):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("bf16 needs Ampere")
    torch.compiler.reset()
    dense, flex = twins(recompute)
    ids, positions = packed_rows(seed=0, seq_len=700)
    dense(ids, ids.roll(1), positions).backward()
    ids, positions = ids.cuda(), positions.cuda()
    with torch.autocast("cuda", torch.bfloat16):
        assert isinstance(document_mask(positions, flex.shape.head_size, True), BlockMask)
        loss = flex.cuda()(ids, ids.roll(1), positions)
    loss.backward()
    assert_same_gradients(flex.cpu(), dense, tolerance=0.05)


@pytest.mark.parametrize("recompute", [False, True])
def test_the_estimated_micro_batch_fits(recompute):
    memory, model = (
        min(gpu_memory(torch.device("cuda")), 16e9),
        Llama(PRESETS["124m"].shape, 50_257),
    )
    rows = rows_that_fit(memory, model, 1024, 64, recompute)
    settings = Settings(
        seq_len=1024, steps=2, global_batch=2 * rows, lr=1e-4, warmup=0, betas=[0.9, 0.95]
    )
    options = Options(compile=False, gradient_checkpointing=recompute, micro_batch=rows)
    compute = choose_compute(torch.device("cuda"), model, settings, options, World())
    learner, ids = (
        Learner(model, settings, compute, World()),
        torch.randint(50_257, (2 * rows, 1024), device="cuda"),
    )
    torch.cuda.reset_peak_memory_stats()
    for step in (1, 2):
        learner.step(step, {"input_ids": ids, "targets": ids}).result()
    assert torch.cuda.max_memory_allocated() < 0.9 * memory


def test_a_full_gpu_suggests_a_smaller_micro_batch(on_gpu, monkeypatch):
    monkeypatch.setattr(Learner, "step", lambda *_: torch.empty(2**45, device="cuda"))
    assert "--micro-batch" in attempt(*on_gpu, "--no-compile").stderr


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_on_nccl_learn_what_the_cpu_does(on_gpu, reference, tmp_path):
    assert [rank.returncode for rank in on_ranks(2, *on_gpu, "--micro-batch", 1)] == [0, 0]
    assert losses(tmp_path) == pytest.approx(losses(reference), abs=0.05)

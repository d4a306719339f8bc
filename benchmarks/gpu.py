"""Measure the trainer on one GPU: `make bench-gpu`. It makes its own data, and needs no network.

transformers' Llama, under `torch.compile`, gets the same weights, batches, optimizer and loop as
ours, so the two differ only in the model and its loss.
"""

import argparse
import gc
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers

import prep
from tests.support.by_hand import write_dataset
from trainer import hardware, train
from trainer.config import PRESETS, Options, Settings
from trainer.data import prefetch
from trainer.distributed import World
from trainer.learner import Learner
from trainer.loop import Step
from trainer.model.base import IGNORE, Model
from trainer.model.llama import Llama
from trainer.run import checkpoint
from trainer.run.metrics import read_metrics

WARM_UP, TIMED = 2, 3  # Steps.
SIDES = ("shardmill", "shardmill, masked", "transformers")
# `cases` are presets and row lengths. `tokens` is enough for a default run to choose `small`.
FULL = argparse.Namespace(
    cases=[("124m", 1024), ("350m", 4096)], batch_tokens=2**18, vocab_size=50_257, tokens=24_000_000
)
TINY = argparse.Namespace(cases=[("tiny", 64)], batch_tokens=128, vocab_size=300, tokens=2_000)


class TransformersLlama(Model):
    def __init__(self, ours, tokenizer, seq_len):
        super().__init__()
        self.shape, self.vocab_size = ours.shape, ours.vocab_size
        with tempfile.TemporaryDirectory() as folder:
            ours.save(Path(folder), ours.state_dict(), tokenizer, seq_len)
            self.inner = transformers.LlamaForCausalLM.from_pretrained(folder).train()

    @property
    def head(self):
        return self.inner.lm_head.weight

    def forward(self, ids, targets, positions=None):
        # With one item in the batch, their mean is the sum that the trainer asks for.
        more = {"shift_labels": targets, "num_items_in_batch": 1, "use_cache": False}
        return self.inner(ids, labels=targets, **more).loss

    def configure(self, *, compile, recompute):
        if compile:
            self.compile(dynamic=False)


def make_data(folder, size):
    """Random documents of about half a row, whose ids are as unevenly common as words are."""
    rng, seq_len = np.random.default_rng(0), size.cases[0][1]

    def documents(tokens):
        ids = (size.vocab_size ** rng.random(tokens)).astype(int) - 1
        ends = np.unique(rng.integers(1, tokens, 2 * tokens // seq_len))
        return np.split(ids, ends)

    splits = [documents(size.tokens)], [documents(size.tokens // 10)]
    pack = {"mode": "concat", "seq_len": seq_len}
    return write_dataset(folder, *splits, vocab_size=size.vocab_size, pack=pack)


def measure(side, preset, seq_len, dataset, size, device, profile):
    """The timed steps' metrics, the peak of memory in bytes, and a kernel profile or None."""
    masked, rows = "masked" in side, size.batch_tokens // seq_len
    torch.manual_seed(0)
    model = Llama(PRESETS[preset].shape, size.vocab_size)
    if side == "transformers":
        model = TransformersLlama(model, dataset.tokenizer, seq_len)
    settings = Settings(
        **vars(model.shape),
        seq_len=seq_len,
        global_batch=rows,
        document_mask=masked,
        steps=1000,
        warmup=100,
        lr=3e-4,
        betas=[0.9, 0.95],
    )
    compute = hardware.choose_compute(device, model, settings, Options(), World())
    learner = Learner(model, settings, compute, World())
    source = dataset["train"].rows(seq_len=seq_len, ignore=IGNORE)
    feed = prefetch(prep.Batches(source, rows, positions=masked), 0, WARM_UP + TIMED + 1, device)

    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    steps = [Step(number + 1, feed, learner) for number in range(WARM_UP + TIMED)]
    timed = [step.metrics() for step in steps[WARM_UP:]]
    peak, table = torch.cuda.max_memory_allocated() if on_gpu else 0, None
    if profile:
        with torch.profiler.profile() as profiler:
            Step(len(steps) + 1, feed, learner).metrics()
        order = "self_device_time_total" if on_gpu else "self_cpu_time_total"
        table = profiler.key_averages().table(order, row_limit=20)
    return timed, compute, peak, table


def compare(dataset, size, device):
    """Prints a line for each case and side. Returns whether all ran and their losses agree."""
    sound, tables = True, []
    for preset, seq_len in size.cases:
        speeds, losses = {}, {}
        for side in SIDES:
            release_memory()
            label = f"{preset} at {seq_len:<6}{side:<19}"
            try:
                timed, compute, peak, table = measure(
                    side, preset, seq_len, dataset, size, device, profile=not tables
                )
            except torch.OutOfMemoryError:
                print(f"{label}out of memory")
                sound = False
                continue
            tables += [f"Kernels of one step, {label}\n{table}"] if table else []
            middle = statistics.median_low(line["tokens_per_s"] for line in timed)
            (typical, *_) = (line for line in timed if line["tokens_per_s"] == middle)
            speeds[side], losses[side] = middle, timed[-1]["loss"]
            print(
                f"{label}{middle:10,.0f} tok/s  "
                + (f"MFU {typical['mfu']:.1%}  " if "mfu" in typical else "")
                + (f"peak {peak / 1e9:.1f} GB  " if peak else "")
                + f"loss {losses[side]:.3f}  {compute.micro_batch} rows a pass, {compute.precision}"
                + (", compiled" if compute.compile else ""),
                flush=True,
            )
        if len(speeds) == len(SIDES):
            ours, masked, theirs = speeds.values()
            print(f"  {ours / theirs:.2f} of transformers' speed; masks keep {masked / ours:.0%}")
            if not abs(losses["shardmill"] - losses["transformers"]) < 0.05:
                print("  The losses differ, so one side computes something else.")
                sound = False
    print(*tables)
    return sound


def default_run(shards, out, device):
    """Prints the share of a run with no flags that is not spent in steps. False if it fails."""
    release_memory()
    began = time.time()
    if train.main(["--shards", str(shards), "--out", str(out), "--device", device.type]):
        return False
    whole, lines = time.time() - began, read_metrics(out)
    in_steps = sum(lines[0]["tokens"] / line["tokens_per_s"] for line in lines)
    # One is written just before the first step, and the other ends the last checkpoint.
    first, last = out / "run.json", checkpoint.folder_for(out, len(lines)) / checkpoint.CHECKSUMS
    loop = last.stat().st_mtime - first.stat().st_mtime
    print(
        f"A default run of {len(lines):,} steps took {whole:.1f} s, {1 - in_steps / whole:.1%} of "
        f"it outside steps. Evaluation and checkpoints took {(loop - in_steps) / whole:.1%}."
    )
    return True


def release_memory():
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--dry-run", action="store_true", help="try this script on a CPU, at a tiny size"
    )
    dry = parser.parse_args(argv).dry_run
    if not dry and not torch.cuda.is_available():
        print(
            f"error: This benchmark needs a CUDA GPU, and torch {torch.__version__} sees none. "
            "--dry-run tries the script on a CPU.",
            file=sys.stderr,
        )
        return 2
    began, size = time.perf_counter(), TINY if dry else FULL
    tests = [sys.executable, "-m", "pytest", "-q", "tests/trainer", "-k", "cuda"]
    passed = dry or subprocess.run(tests, check=False).returncode == 0

    device = hardware.select_device("cpu" if dry else "cuda")
    print(
        f"{hardware.device_name(device)}, torch {torch.__version__}, "
        f"transformers {transformers.__version__}"
    )
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as work:
        shards = make_data(Path(work, "data"), size)
        sound = compare(prep.open_dataset(shards), size, device)
        finished = default_run(shards, Path(work, "run"), device)
    print(f"All this took {time.perf_counter() - began:.0f} s.")
    if not passed:
        print("The CUDA tests failed, so do not trust these figures.")
    return 0 if passed and sound and finished else 1


if __name__ == "__main__":
    sys.exit(main())

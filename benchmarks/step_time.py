"""Time a training step against transformers' Llama of the same shape in a plain loop.

    .venv-interop/bin/python benchmarks/step_time.py data/demo [--model tiny] [--steps 60]

Both sides start from the same weights and see the same batches, so their losses must agree. They
take turns step by step, and the ratio is the median over those pairs, so that a slow spell of the
machine falls on both. Exits 1 if a target is missed.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

import prep
from trainer import hardware
from trainer.config import PRESETS, Options, Settings
from trainer.data import prefetch
from trainer.distributed import World
from trainer.learner import Learner
from trainer.model.llama import Llama

LR, BETAS = 3e-4, (0.9, 0.95)
WARM_UP = 3


def our_step(model, args, seq_len, device):
    settings = Settings(
        **vars(model.shape),
        seq_len=seq_len,
        global_batch=args.batch,
        steps=10**6,
        warmup=0,
        schedule="constant",
        lr=LR,
        betas=list(BETAS),
        weight_decay=0,
    )
    compute = hardware.choose_compute(
        device, model, settings, Options(micro_batch=args.batch), World()
    )
    learner = Learner(model, settings, compute, World())
    return lambda batch: learner.step(1, batch).result().loss, compute


def their_step(model, compute):
    optimizer = torch.optim.AdamW(model.parameters(), LR, BETAS, weight_decay=0)
    scaler = torch.GradScaler(compute.device.type, enabled=compute.precision == "fp16")

    def step(batch):
        ids, targets = batch["input_ids"].long(), batch["targets"].long()
        with compute.autocast():
            loss = model(ids, labels=targets, shift_labels=targets, use_cache=False).loss
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return loss.item()

    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shards")
    parser.add_argument("--model", choices=PRESETS, default="tiny")
    parser.add_argument("--seq-len", type=int, help="by default the recipe's")
    parser.add_argument("--batch", type=int, default=12, help="rows")
    parser.add_argument("--steps", type=int, default=60, help="timed steps of each side")
    args = parser.parse_args()

    dataset, device = prep.open_dataset(args.shards), hardware.select_device()
    seq_len = args.seq_len or dataset.manifest.pack["seq_len"]
    batches = prep.Batches(dataset["train"].rows(seq_len=seq_len, ignore=-100), args.batch)
    torch.manual_seed(0)
    model = Llama(PRESETS[args.model].shape, dataset.tokenizer.vocab_size)
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        model.save(Path(folder), model.state_dict(), dataset.tokenizer, seq_len)
        theirs = transformers.LlamaForCausalLM.from_pretrained(folder).to(device).train()
    step, compute = our_step(model, args, seq_len, device)
    sides = {"shardmill": step, "transformers": their_step(theirs, compute)}

    feeds = {name: prefetch(batches, 0, WARM_UP + args.steps, device) for name in sides}
    seconds, waits = ({name: [] for name in sides} for _ in range(2))
    losses = {}
    for turn in range(WARM_UP + args.steps):
        for name in sorted(sides, reverse=turn % 2 == 1):
            began = time.perf_counter()
            batch = next(feeds[name])
            waited = time.perf_counter() - began
            losses[name] = sides[name](batch)
            if turn >= WARM_UP:
                seconds[name].append(time.perf_counter() - began)
                waits[name].append(waited)

    tokens, where = args.batch * seq_len, hardware.device_name(device)
    print(
        f"{args.model}, {hardware.count_parameters(model):,} parameters, {args.batch} rows of "
        f"{seq_len}, {where}, {torch.get_num_threads()} threads, {compute.precision}"
        + (", shardmill compiled" if compute.compile else "")
    )
    median = {name: statistics.median(times) for name, times in seconds.items()}
    for name, each in median.items():
        print(
            f"{name:<13}{each * 1e3:8.1f} ms {tokens / each:10,.0f} tok/s  loss {losses[name]:.4f}"
        )
    ratio = statistics.median(ours / theirs for ours, theirs in zip(*seconds.values(), strict=True))
    waiting = sum(waits["shardmill"]) / sum(seconds["shardmill"])
    print(f"step time: {ratio:.2f} of transformers' (target: at most 1)")
    print(f"waiting for data: {waiting:.2%} (target: under 2%)")
    if peak := hardware.peak_flops(where):
        flops = hardware.flops_per_token(model, seq_len) * tokens
        print(f"MFU: {flops / median['shardmill'] / peak:.1%}")
    agree = abs(losses["shardmill"] - losses["transformers"]) < 0.05
    return 0 if ratio <= 1 and waiting < 0.02 and agree else 1


if __name__ == "__main__":
    sys.exit(main())

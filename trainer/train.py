"""Train a language model on shards: `torchrun trainer/train.py --shards`."""

import contextlib
import logging
import math
import sys
import time
from collections.abc import Sequence
from pathlib import Path

if not __package__:  # Run as a script, which puts trainer/ on the path in place of the checkout.
    sys.path[0] = str(Path(__file__).resolve().parents[1])

import torch

from prep.errors import DataError
from trainer import checkpoint, config, hardware
from trainer.command import run_command
from trainer.data import prefetch
from trainer.evaluate import Validation
from trainer.files import locked
from trainer.finish import check_hub, finish
from trainer.learner import Learner
from trainer.metrics import Figures, Recorder
from trainer.run import batches_of
from trainer.start import Start, begin, first_model, locate, plan
from trainer.world import World, deferred_signals, join

log = logging.getLogger("trainer.train")


def main(argv: Sequence[str] | None = None) -> int:
    with join() as world:
        return run_command(lambda: _main(sys.argv[1:] if argv is None else argv, world), world)


def _main(argv: Sequence[str], world: World) -> int:
    if not world.leads and {"-h", "--help"} & set(argv):
        return 0
    given, options = config.parse(argv)
    device = world.device(options.device)

    with contextlib.ExitStack() as held:

        def claim() -> Start:
            if options.push_to_hub:
                check_hub(options.push_to_hub)
            out, asked = locate(options)
            held.enter_context(locked(out))
            memory = hardware.gpu_memory(device)
            return plan(out, asked, given, options.switch_data, memory, world.size)

        start = world.decide(claim)
        steps = start.run.settings.steps
        step, last, caught = start.step, min(options.stop_at or steps, steps), 0
        if step < last:
            step, caught = train(start, last, options, device, world)
        if not world.leads:
            return 0
        if step < steps:
            how = "The same command" if caught else "Without --stop-at, the same command"
            print(f"Stopped and saved after step {step:,} of {steps:,}. {how} resumes the run.")
            return 128 + caught if caught else 0
        print(finish(start.out, start.run, options.push_to_hub))
        return 0


def train(
    start: Start, last: int, options: config.Options, device: torch.device, world: World
) -> tuple[int, int]:
    """Take steps until `last` or a signal. Returns the step reached, and that signal or 0."""
    out, run, settings = start.out, start.run, start.run.settings
    dataset = run.sources[0].open()
    batches = batches_of(run.sources, settings, world.rank, world.size)
    model = first_model(start)
    machine = hardware.choose_machine(device, model, settings, options, world.size)
    learner = Learner(model, settings, machine, world)
    if start.step:
        checkpoint.restore(checkpoint.folder_for(out, start.step), learner)
    validation = Validation(run.sources, batches, learner)

    interval = min(max(settings.steps // 10, 50), 1000)
    eval_every, save_every = options.eval_every or interval, options.checkpoint_every or interval
    tokens = settings.global_batch * settings.seq_len
    peak = hardware.peak_flops(hardware.name_of(device))
    flops = hardware.flops_per_token(model, settings.seq_len) * tokens / world.size
    _announce(start, learner, batches.rows_per_epoch, bool(validation))

    with contextlib.ExitStack() as stack:
        signals = stack.enter_context(deferred_signals())
        feed = stack.enter_context(contextlib.closing(prefetch(batches, start.step, last, device)))
        if world.leads:
            begin(start)
            recorder = Recorder(out, start.step, settings.steps)
            stack.callback(recorder.close)

        for step in range(start.step + 1, last + 1):
            began = time.perf_counter()
            batch = next(feed)
            waited = time.perf_counter() - began
            outcome = learner.step(step, batch)
            seconds = time.perf_counter() - began

            figures: Figures = {"step": step, **vars(outcome), "tokens": step * tokens}
            figures |= {"tokens_per_s": tokens / seconds, "data_wait": waited / seconds}
            if peak:
                figures["mfu"] = flops / seconds / peak
            _check_finite(figures, out)

            if validation and (step % eval_every == 0 or step == settings.steps):
                # A quarter of the rows trained on keeps evaluation under a tenth of the time.
                trained = settings.global_batch * (step if step == settings.steps else eval_every)
                figures |= validation(options.eval_rows or max(trained // 4, 32))
                _check_finite(figures, out)

            caught = world.most(max(signals, default=0))
            if world.leads:
                recorder.record(figures)
            if caught or step == last or step % save_every == 0:
                if world.leads:
                    recorder.flush()
                    checkpoint.save(out, run, step, learner, dataset, options.keep)
                # Until the checkpoint is safe, no rank may leave and have torchrun end the rest.
                world.wait()
            if caught:
                break
    return step, caught


def _check_finite(figures: Figures, out: Path) -> None:
    for name in ("loss", "grad_norm", "val_loss"):
        if not math.isfinite(figures.get(name) or 0):
            step, saved = figures["step"], checkpoint.saved_steps(out)
            kept = checkpoint.folder_for(out, saved[-1]) if saved else None
            raise DataError(
                f"{name} is {figures[name]} at step {step}, so the run stops. "
                + (f"The last good checkpoint is {kept}.\n" if kept else "It has no checkpoint.\n")
                + f"`python -m trainer.show {out} --step {step}` lists that step's documents. "
                "A lower --lr often helps."
            )


def _announce(start: Start, learner: Learner, rows: int, validates: bool) -> None:
    settings, machine, ranks = learner.settings, learner.machine, learner.world.size
    tokens = settings.steps * settings.global_batch * settings.seq_len
    shape = f" ({settings.shape})" if settings.shape else ""
    lines = {
        "data": " ".join(map(str, start.run.sources)),
        "model": f"{settings.init_from or settings.model}, "
        f"{hardware.count_parameters(learner.model):,} parameters{shape}",
        "batch": f"{settings.global_batch} rows of {settings.seq_len} tokens, "
        f"{machine.micro_batch} at a time on each rank",
        "length": f"{settings.steps:,} steps, {tokens:,} tokens, "
        f"{settings.steps * settings.global_batch / rows:.2f} epochs",
        "update": f"{settings.optimizer}, lr {settings.lr:g}, {settings.warmup:,} steps of "
        f"warm-up, then {settings.schedule}",
        "device": f"{ranks} x {hardware.name_of(machine.device)}, {machine.precision}"
        + (", compiled" if machine.compile else ""),
        "out": f"{start.out}" + (f", resuming after step {start.step:,}" if start.step else ""),
    }
    log.info("\n".join(f"{name:<8}{text}" for name, text in lines.items()))
    if not validates:
        log.info("The validation split is empty or shorter than a row, so there is no evaluation.")


if __name__ == "__main__":
    sys.exit(main())

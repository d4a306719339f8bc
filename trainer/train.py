"""Train a language model on shards: `torchrun trainer/train.py --shards`."""

import contextlib
import logging
import sys
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

# Run as a script, Python puts trainer/ on the path. That hides the checkout, and lets our modules
# shadow libraries of the same name.
if not __package__:
    sys.path[0] = str(Path(__file__).resolve().parents[1])

import trainer.threads  # noqa: F401

# isort: split

import torch

from prep.core.errors import DataError
from prep.core.printable import printable
from prep.dataset import Batches
from prep.store.cache import TooSmall
from trainer import config, hardware
from trainer.banner import log_banner
from trainer.cli import deferred_signals, run_command
from trainer.data import prefetch
from trainer.distributed import World, init_world
from trainer.learner import Learner, start_learner
from trainer.loop import Loop
from trainer.run import checkpoint, stores
from trainer.run.datasets import check_takedowns, typed_urls
from trainer.run.extend import restore_ending, set_aside_ending
from trainer.run.finish import check_hub, finish
from trainer.run.folder import has_progress
from trainer.run.lock import write_lock
from trainer.run.metrics import (
    MetricsWriter,
    add_evaluation,
    lacks_evaluation,
)
from trainer.run.pins import write_run
from trainer.run.plan import Plan, folder_and_datasets, plan_new_run, plan_resume
from trainer.run.stages import training_batches
from trainer.run.tokenizer import dataset_for_saving
from trainer.run.weights import starting_model
from trainer.validation import Validation

log = logging.getLogger("trainer.train")  # Run as a script, this module is `__main__`.


def main(argv: Sequence[str] | None = None) -> int:
    with init_world() as world:
        return run_command(lambda: _main(sys.argv[1:] if argv is None else argv, world), world)


def _main(argv: Sequence[str], world: World) -> int:
    if not world.is_main and {"-h", "--help"} & set(argv):
        return 0
    return run_to_end(*config.parse(argv), world)


def run_to_end(given: dict[str, Any], options: config.Options, world: World) -> int:
    """Start or resume the run that these flags describe. Returns the command's exit code."""
    device = hardware.select_device(options.device)

    with contextlib.ExitStack() as stack:
        urls = typed_urls(options.shards or ())
        stack.enter_context(stores.using(stores.Stores(options.cache_dir, options.cache_gb, urls)))

        def lock_and_plan() -> Plan:
            if options.push_to_hub:
                check_hub(options.push_to_hub)
            out, requested = folder_and_datasets(options)
            stack.enter_context(write_lock(out, options.extend))
            restore_ending(out)
            if has_progress(out):
                return plan_resume(out, requested, given, options)
            gpu_memory = hardware.gpu_memory(device)
            return plan_new_run(out, requested, given, options, gpu_memory, world.size)

        plan = world.run_on_main(lock_and_plan)
        steps = plan.run.settings.steps
        step, last, caught = plan.steps_done, min(options.stop_at or steps, steps), 0
        if step < last:
            world.run_on_main(lambda: check_takedowns(plan.run.datasets))
            step, caught = train(plan, last, options, device, world)
        elif step == steps and world.run_on_main(lambda: lacks_evaluation(plan.out)):
            try:
                _repeat_last_evaluation(plan, options, device, world)
            except DataError as error:  # Waiting would not cure it, and the model is whole.
                log.warning(f"The last step goes without its evaluation. {error}")
        if not world.is_main:
            return 0
        if step < steps:
            how = "The same command" if caught else "Without --stop-at, the same command"
            print(f"Stopped and saved after step {step:,} of {steps:,}. {how} resumes the run.")
            return 128 + caught if caught else 0
        print(printable(finish(plan.out, plan.run, options.push_to_hub)))
        return 0


def train(
    plan: Plan, last: int, options: config.Options, device: torch.device, world: World
) -> tuple[int, int]:
    """Take steps until `last` or a signal. Returns the step reached, and that signal or 0."""
    out, run, done = plan.out, plan.run, plan.steps_done
    tokenizer_files, batches = world.run_on_all(lambda: _open_data(plan, world))
    learner = _load_learner(plan, options, device, world)
    validation = world.run_on_all(lambda: Validation(run, batches, learner))
    log_banner(plan, learner, batches)
    validation.log_missing()

    with contextlib.ExitStack() as stack:
        signals = stack.enter_context(deferred_signals())
        loaded = stack.enter_context(closing(prefetch(batches, done, last, device)))
        stack.callback(stores.stop_waiting)  # Or closing would wait for batches read ahead.
        # Reading may fail on one rank alone, and the others must not start a step without it.
        feed = (world.run_on_all(loaded.__next__) for _ in range(done, last))
        writer = None
        if world.is_main:
            if plan.extends:
                set_aside_ending(out, done)
            write_run(out, run)
            writer = stack.enter_context(closing(MetricsWriter(out, run, done, batches)))
        saver = stack.enter_context(closing(checkpoint.Writer(out, run, learner, tokenizer_files)))
        loop = Loop(run, learner, validation, writer, saver, done)
        caught = loop.train_until(last, feed, signals)
    return loop.step, caught


def _repeat_last_evaluation(
    plan: Plan, options: config.Options, device: torch.device, world: World
) -> None:
    """For a run that took all its steps, but whose store failed during the last evaluation."""
    _, batches = world.run_on_all(lambda: _open_data(plan, world))
    learner = _load_learner(plan, options, device, world)
    evaluation = world.run_on_all(lambda: Validation(plan.run, batches, learner))(plan.steps_done)
    world.run_on_main(lambda: add_evaluation(plan.out, evaluation))


def _load_learner(
    plan: Plan, options: config.Options, device: torch.device, world: World
) -> Learner:
    model = starting_model(plan.out, plan.run, plan.steps_done)
    learner = start_learner(model, plan.run.settings, options, device, world)
    if plan.steps_done:
        checkpoint.restore_optimizer(checkpoint.folder_for(plan.out, plan.steps_done), learner)
    return learner


def _open_data(plan: Plan, world: World) -> tuple[dict[str, bytes], Batches]:
    """The tokenizer's files, read now so that no checkpoint depends on a store, and the batches."""
    dataset = dataset_for_saving(plan.run.datasets)
    try:
        batches = training_batches(plan.run, plan.steps_done, world.rank, world.size)
    except TooSmall as error:
        advice = "\nA run keeps its window. For another, start a new run with --init-from this one."
        raise TooSmall(f"{error}{advice * (plan.steps_done > 0)}") from None
    names = dataset.tokenizer.files if world.is_main else {}
    return {name: (dataset.tokenizer_path / name).read_bytes() for name in names}, batches


if __name__ == "__main__":
    sys.exit(main())

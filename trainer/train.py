"""Train a language model on shards: `torchrun trainer/train.py --shards`."""

import contextlib
import logging
import math
import sys
from collections.abc import Sequence
from pathlib import Path

# Run as a script, Python puts trainer/ on the path. That hides the checkout, and lets our modules
# shadow libraries of the same name.
if not __package__:
    sys.path[0] = str(Path(__file__).resolve().parents[1])

import trainer.threads  # noqa: F401

# isort: split

import torch

from prep.core.errors import DataError, ShardmillError
from prep.core.printable import printable
from prep.dataset import Batches
from prep.dataset.remote.cache import TooSmall
from prep.dataset.remote.fetcher import stop_waiting
from trainer import config, hardware
from trainer.banner import log_banner
from trainer.cli import deferred_signals, run_command
from trainer.data import prefetch
from trainer.distributed import World, init_world
from trainer.evaluate import Validation, default_rows
from trainer.learner import Learner
from trainer.run import checkpoint, stores
from trainer.run.datasets import typed_urls
from trainer.run.extend import set_aside_ending
from trainer.run.finish import check_hub, finish
from trainer.run.folder import has_progress, write_lock
from trainer.run.metrics import (
    EVALUATION_FAILED,
    Metrics,
    MetricsWriter,
    add_evaluation,
    lacks_evaluation,
)
from trainer.run.pins import write_run
from trainer.run.plan import Plan, folder_and_datasets, plan_new_run, plan_resume
from trainer.run.stages import training_batches
from trainer.run.tokenizer import dataset_for_saving
from trainer.run.weights import starting_model
from trainer.step import Step

log = logging.getLogger("trainer.train")  # Run as a script, this module is `__main__`.


def main(argv: Sequence[str] | None = None) -> int:
    with init_world() as world:
        return run_command(lambda: _main(sys.argv[1:] if argv is None else argv, world), world)


def _main(argv: Sequence[str], world: World) -> int:
    if not world.is_main and {"-h", "--help"} & set(argv):
        return 0
    given, options = config.parse(argv)
    device = hardware.select_device(options.device)

    with contextlib.ExitStack() as stack:
        urls = typed_urls(options.shards or ())
        stack.enter_context(stores.using(stores.Stores(options.cache_dir, options.cache_gb, urls)))

        def lock_and_plan() -> Plan:
            if options.push_to_hub:
                check_hub(options.push_to_hub)
            out, requested = folder_and_datasets(options)
            stack.enter_context(write_lock(out, options.extend))
            if has_progress(out):
                return plan_resume(out, requested, given, options)
            gpu_memory = hardware.gpu_memory(device)
            return plan_new_run(out, requested, given, options, gpu_memory, world.size)

        plan = world.run_on_main(lock_and_plan)
        steps = plan.run.settings.steps
        step, last, caught = plan.steps_done, min(options.stop_at or steps, steps), 0
        if step < last:
            step, caught = train(plan, last, options, device, world)
        elif step == steps and world.run_on_main(lambda: lacks_evaluation(plan.out)):
            try:
                train(plan, last, options, device, world)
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
    out, run, settings = plan.out, plan.run, plan.run.settings
    tokenizer_files, batches = world.run_on_all(lambda: _open_data(plan, world))
    model = starting_model(out, run, plan.steps_done)
    compute = hardware.choose_compute(device, model, settings, options, world.size)
    learner = Learner(model, settings, compute, world)
    if plan.steps_done:
        checkpoint.restore_optimizer(checkpoint.folder_for(out, plan.steps_done), learner)
    validation = world.run_on_all(lambda: Validation(run, batches, learner))

    interval = min(max(settings.steps // 10, 50), 1000)
    eval_every = run.options.eval_every or interval
    save_every = run.options.checkpoint_every or interval

    def evaluate_at(step: int) -> Metrics:
        trained = settings.global_batch * (step if step == settings.steps else eval_every)
        return validation(run.options.eval_rows or default_rows(trained, settings.seq_len))

    if plan.steps_done == settings.steps:  # A store failed in the last evaluation.
        evaluation = evaluate_at(settings.steps)
        world.run_on_main(lambda: add_evaluation(out, evaluation))
        return settings.steps, 0

    log_banner(plan, learner, batches)
    validation.log_missing()

    with contextlib.ExitStack() as stack:
        signals = stack.enter_context(deferred_signals())
        loaded = prefetch(batches, plan.steps_done, last, device)
        stack.callback(loaded.close)
        stack.callback(stop_waiting.set)  # Or closing would wait for the batches read ahead.
        # Reading may fail on one rank alone, and the others must not start a step without it.
        feed = (world.run_on_all(loaded.__next__) for _ in range(plan.steps_done, last))
        if world.is_main:
            if plan.extends:
                set_aside_ending(out, plan.steps_done)
            write_run(out, run)
            writer = MetricsWriter(out, run, plan.steps_done, batches)
            stack.callback(writer.close)
        checkpoints = checkpoint.Writer(out, run, learner, tokenizer_files)
        stack.callback(checkpoints.close)

        step = saved = plan.steps_done

        def record(metrics: Metrics) -> None:
            _check_finite(metrics, checkpoints)
            if world.is_main:
                writer.write(metrics)

        def save_checkpoint() -> None:
            nonlocal saved
            if world.is_main and step > saved:
                writer.flush()
                checkpoints.save(step)
            saved = step

        unread: Step | None = None
        failure: ShardmillError | None = None  # In reading data.
        while step < last:
            try:
                current = Step(step + 1, feed, learner)
            except ShardmillError as error:
                failure = error
                break
            step += 1
            # Metrics are read one step late, so that a GPU always has work queued.
            if unread:
                record(unread.metrics())
            checkpoints.raise_if_failed()

            caught = world.all_reduce_max(max(signals, default=0))
            evaluate = validation and (step % eval_every == 0 or step == settings.steps)
            save = caught or step in (last, settings.before_decay) or step % save_every == 0
            if not (evaluate or save):
                unread = current
                continue

            # Only weights whose step is known to be sound are evaluated or saved.
            unread, metrics = None, current.metrics()
            _check_finite(metrics, checkpoints)
            if evaluate:
                try:
                    metrics |= evaluate_at(step)
                except ShardmillError as error:
                    failure, metrics[EVALUATION_FAILED] = error, True
            record(metrics)
            if save:
                save_checkpoint()
            if caught or failure:
                break

        if failure:
            if unread:
                record(unread.metrics())
            save_checkpoint()
            caught = world.all_reduce_max(max(signals, default=0))
        checkpoints.wait()
    if failure and (step == settings.steps or not caught):
        raise _stopped_by(failure, step)
    return step, caught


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


def _stopped_by(failure: ShardmillError, step: int) -> ShardmillError:
    kept = f"\nThe run is saved after step {step:,}, and the same command resumes it." * (step > 0)
    stopped = ShardmillError(f"{failure}{kept}")
    stopped.exit_code = failure.exit_code
    return stopped


def _check_finite(metrics: Metrics, checkpoints: checkpoint.Writer) -> None:
    for name in ("loss", "grad_norm", "val_loss"):
        if not math.isfinite(metrics.get(name) or 0):
            checkpoints.wait()
            step, out = metrics["step"], checkpoints.out
            saved = checkpoint.saved_steps(out)
            kept = checkpoint.folder_for(out, saved[-1]) if saved else None
            raise DataError(
                f"{name} is {metrics[name]} at step {step}, so the run stops. "
                + (f"The last good checkpoint is {kept}.\n" if kept else "It has no checkpoint.\n")
                + f"`python -m trainer.show {out} --step {step}` lists that step's documents. "
                "A lower --lr often helps."
            )


if __name__ == "__main__":
    sys.exit(main())

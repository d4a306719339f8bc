"""What the trainer says before the first step: what it chose, and what looks like a mistake."""

import logging

from prep.dataset import Batches
from prep.store.cache import gigabytes
from trainer import hardware
from trainer.learner import Learner
from trainer.run.datasets import describe
from trainer.run.plan import Plan
from trainer.run.record import Run
from trainer.run.stages import describe_stage, places_after, rows_read

log = logging.getLogger(__name__)


def log_banner(plan: Plan, learner: Learner, batches: Batches) -> None:
    settings, compute = learner.settings, learner.compute
    samples = settings.steps * settings.global_batch
    layouts = [rows.pack.mode for rows in batches.sources]
    shape = f" ({settings.shape})" if settings.shape else ""
    resuming = f", resuming after step {plan.steps_done:,}" if plan.steps_done else ""
    sizes = zip(plan.run.datasets, map(len, batches.sources), strict=True)
    epochs = samples / sum(size for ref, size in sizes if ref.weight != 0)
    decay = f", decaying from step {settings.before_decay + 1:,}" if settings.before_decay else ""
    window = settings.shuffle_window
    lines = {
        "data": describe(plan.run.datasets),
        "layout": (layouts[0] if len(set(layouts)) == 1 else " ".join(layouts))
        + (", with document masks" if settings.document_mask else "")
        + (f", in a window of {window:,} shards" if window else ""),
        "model": f"{settings.init_from or settings.model}, "
        f"{hardware.count_parameters(learner.model):,} parameters{shape}",
        "batch": f"{settings.global_batch} rows of {settings.seq_len} tokens, "
        f"{compute.micro_batch} at a time on each rank",
        "length": f"{settings.steps:,} steps, {samples * settings.seq_len:,} tokens, "
        f"{epochs:.2f} epochs",
        "update": f"{settings.optimizer}, lr {settings.lr:g}, {settings.warmup:,} steps of "
        f"warm-up, then {settings.schedule}{decay}",
        "device": f"{learner.world.size} x {hardware.device_name(compute.device)}, "
        f"{compute.precision}" + (", compiled" if compute.compile else ""),
        "out": f"{plan.out}{resuming}",
    }
    for rows in batches.sources:
        if cached := rows.split.dataset.cached:
            cache = cached.fetcher.cache
            lines["cache"] = f"{cache.folder}, up to {gigabytes(cache.limit, up=False)} GB"
    for name, text in lines.items():
        log.info(f"{name:<8}{text}")
    _log_mix(plan.run, batches)


def _log_mix(run: Run, batches: Batches) -> None:
    """The stages, and how much of each source the whole run will have read."""
    if not run.source_names and len(run.stages) == 1:
        return
    for number in range(len(run.stages)):
        log.info(f"{f'stage {number + 1}':<7} {describe_stage(run, number)}")
    settings, last = run.settings, run.stages[-1]
    read, places = rows_read(run, settings.steps), places_after(last, settings.steps, settings)
    for name, place, rows in zip(last.names, places, batches.sources, strict=True):
        tokens, epochs = read[name] * settings.seq_len, place.taken / len(rows)
        log.info(f"source  {name}: {tokens:,} tokens, ending after {epochs:.2f} epochs")

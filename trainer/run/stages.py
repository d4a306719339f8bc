"""A run's stages: which datasets it mixes from which step, and where each one has got to."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction

from prep.core.errors import UsageError
from prep.core.printable import some_of
from prep.dataset import Batches, order
from prep.dataset.batches import PlacedStages
from prep.dataset.order import Place
from trainer.config import Settings
from trainer.run.datasets import DatasetRef, causal_rows, describe, mix_weights, source_names
from trainer.run.record import Bookmark, Run, Stage
from trainer.timeline import StageFlag

log = logging.getLogger(__name__)


def training_batches(run: Run, steps_done: int, rank: int = 0, world_size: int = 1) -> Batches:
    """Step `n` trains on batch `n - 1`, for every step after `steps_done`."""
    settings = run.settings
    remaining = run.stages[run.stage_number(steps_done + 1) :]
    return Batches(
        causal_rows(run.datasets, "train", settings.pack, settings.seq_len),
        settings.global_batch,
        stages=PlacedStages(in_samples(stage, settings) for stage in remaining),
        shuffle=settings.shuffle,
        shuffle_window=settings.shuffle_window or 0,
        positions=settings.document_mask,
        rank=rank,
        world_size=world_size,
    )


def in_samples(stage: Stage, settings: Settings) -> order.Stage:
    """The stage as `prep`'s order takes it."""
    start = 0 if stage.as_if_first else (stage.first_step - 1) * settings.global_batch
    return order.Stage(start, stage.weights or _own_weights(stage.datasets, settings), stage.places)


def places_after(stage: Stage, step: int, settings: Settings) -> tuple[Place, ...]:
    return in_samples(stage, settings).places_at(step * settings.global_batch)


def rows_read(run: Run, step: int) -> Counter[str]:
    """The rows that each source gave in steps 1 to `step`."""
    rows: Counter[str] = Counter()
    for stage, last in _stages_until(run, step):
        before, after = (places_after(stage, n, run.settings) for n in (stage.first_step - 1, last))
        for name, start, end in zip(stage.names, before, after, strict=True):
            rows[name] += end.taken - start.taken
    return rows


def describe_stage(run: Run, number: int) -> str:
    stage = run.stages[number]
    weights = in_samples(stage, run.settings).weights
    pairs = zip(stage.names, weights, strict=True)
    mix = ", ".join(f"{name} {100 * w / sum(weights):.3g}%" for name, w in pairs if w)
    return f"steps {stage.first_step:,} to {run.last_step(number):,}: {mix}"


def bookmarks(run: Run, step: int) -> list[Bookmark]:
    """The place after `step` in every version that the run, or one before it, has read."""
    marks = list(run.inherited)
    for stage, last in _stages_until(run, step):
        places = places_after(stage, last, run.settings)
        marks += [
            Bookmark(d.version, d.name, p) for d, p in zip(stage.datasets, places, strict=True)
        ]
    marks.sort(key=lambda mark: mark.place.taken)  # So that the furthest in each order stays.
    return list({(m.version, m.place.seed, m.place.number): m for m in marks}.values())


def plan_stages(run: Run, datasets: Sequence[DatasetRef], steps_done: int) -> Run:
    """Keep the stages that have begun, and plan the rest: `datasets`, then each `--stage`."""
    settings = run.settings
    stages = [stage for stage in run.stages if stage.first_step <= steps_done]
    flags = _flags_to_come(settings, stages, steps_done)
    if not stages:
        stages = [_first_stage(run, datasets)]
    elif same := in_same_order(datasets, stages[-1].datasets):
        stages[-1] = replace(stages[-1], datasets=same)
    else:
        stages.append(_switched_stage(run, datasets, steps_done))
        log.info(f"Switching to {describe(datasets)} from step {steps_done + 1:,}.")

    for first_step, flag in flags:
        before = stages[-1]
        if before.first_step == first_step:
            stages.pop()
        places = places_after(before, first_step - 1, settings)
        weights = _flag_weights(flag, before.datasets)
        stages.append(Stage(first_step, before.datasets, weights, places, flag))
    planned = replace(run, stages=tuple(stages))
    _check_weights(planned, steps_done)
    return planned


def _stages_until(run: Run, step: int) -> Iterator[tuple[Stage, int]]:
    """Each stage that has begun by `step`, and its last step so far."""
    for number, stage in enumerate(run.stages):
        if stage.first_step <= step:
            yield stage, min(step, run.last_step(number))


def _first_stage(run: Run, datasets: Sequence[DatasetRef]) -> Stage:
    found = _find_places(datasets, run.inherited)
    places = (place or Place(run.settings.seed, number) for number, place in enumerate(found))
    return Stage(1, tuple(datasets), _own_weights(datasets, run.settings), tuple(places))


def _switched_stage(run: Run, datasets: Sequence[DatasetRef], steps_done: int) -> Stage:
    """The stage that `--switch-data` starts. It does not depend on the order of `datasets`."""
    current = run.stages[run.stage_number(steps_done)]
    ranks = {ref.name: rank for rank, ref in enumerate(current.datasets)}
    datasets = sorted(
        datasets, key=lambda d: (ranks.get(d.name, len(ranks)), d.name, d.version, d.weight)
    )
    marks = bookmarks(run, steps_done)
    # A new version gets a shuffle of its own. In the old one's, a version that only added some
    # rows would begin with the very rows that the run began with.
    unused = 1 + max(mark.place.number for mark in marks)
    places = []
    for found in _find_places(datasets, marks):
        places.append(found or Place(run.settings.seed, unused))
        unused += found is None

    # With the same weights in --shards, only versions have changed, so a --stage goes on.
    flag = current.flag if _shares_by_name(datasets) == _shares_by_name(current.datasets) else None
    weights = _flag_weights(flag, datasets) if flag else _own_weights(datasets, run.settings)
    return Stage(steps_done + 1, tuple(datasets), weights, tuple(places), flag)


def _find_places(datasets: Sequence[DatasetRef], marks: Iterable[Bookmark]) -> list[Place | None]:
    """Each dataset's place, found by its version. One listed twice has two, told apart by name."""
    unclaimed = sorted(marks, key=lambda mark: -mark.place.taken)
    places: list[Place | None] = [None] * len(datasets)
    for by_name in True, False:
        for number, ref in enumerate(datasets):
            fits = [m for m in unclaimed if m.version == ref.version]
            fits = [m for m in fits if m.name == ref.name or not by_name]
            if fits and places[number] is None:
                places[number] = fits[0].place
                unclaimed.remove(fits[0])
    return places


def _shares(datasets: Sequence[DatasetRef]) -> list[Fraction | None]:
    """The weights in `--shards`, whatever their scale."""
    weights = [Fraction(str(weight)) for weight in mix_weights(datasets) or ()]
    return [weight / sum(weights) for weight in weights] or [None] * len(datasets)


def _shares_by_name(datasets: Sequence[DatasetRef]) -> dict[str, Fraction | None]:
    return dict(zip(source_names(datasets), _shares(datasets), strict=True))


def in_same_order(
    new: Sequence[DatasetRef], old: Sequence[DatasetRef]
) -> tuple[DatasetRef, ...] | None:
    """`new` in the order of `old`, if the two have the same versions in the same shares."""
    offered = defaultdict(list)
    for ref, share in zip(new, _shares(new), strict=True):
        offered[ref.version, share].append(ref)
    wanted = [(ref.version, share) for ref, share in zip(old, _shares(old), strict=True)]
    if Counter(wanted) != {key: len(refs) for key, refs in offered.items()}:
        return None
    return tuple(offered[key].pop(0) for key in wanted)


def _own_weights(datasets: Sequence[DatasetRef], settings: Settings) -> tuple[float, ...]:
    """The weights in `--shards`, or else each dataset's rows."""
    if len(datasets) == 1 and datasets[0].weight is None:
        return (1,)
    if weights := mix_weights(datasets):
        return tuple(weights)
    # An early run saved no row counts, and may have lost a dataset since. Counting that one as
    # empty puts the others further on than they are, so that no row is read twice.
    rows = tuple(
        len(causal_rows([ref], "train", settings.pack, settings.seq_len)[0]) if ref.exists() else 0
        for ref in datasets
    )
    return rows if any(rows) else (1,) * len(rows)


def _flag_weights(flag: str, datasets: Sequence[DatasetRef]) -> tuple[float, ...]:
    weights, names = StageFlag.parse(flag).weights, source_names(datasets)
    if unknown := [name for name in weights if name not in names]:
        raise UsageError(
            f"--stage {flag}: there is no source named {some_of(unknown)}. "
            f"Give --stage with names from: {some_of(names, 20)}."
        )
    return tuple(weights.get(name, 0) for name in names)


def _flags_to_come(
    settings: Settings, begun: Sequence[Stage], steps_done: int
) -> list[tuple[int, str]]:
    """Each `--stage` that has not begun, after its first step."""
    flags: list[tuple[int, str]] = []
    for flag in settings.stage or ():
        first_step = StageFlag.parse(flag).first_step(settings.steps)
        starts = f"--stage {flag} starts at step {first_step:,}"
        if began := next((stage.first_step for stage in begun if stage.flag == flag), None):
            if began != first_step:
                log.warning(f"--stage {flag} began at step {began:,}, and stays there.")
            continue
        if first_step > settings.steps:
            raise UsageError(f"{starts}, and the run has only {settings.steps:,} steps.")
        if first_step <= steps_done:
            raise UsageError(f"{starts}, and the run has taken {steps_done:,}. Start it later.")
        if flags and first_step <= flags[-1][0]:
            raise UsageError(
                f"{starts}, and the one before it at step {flags[-1][0]:,}. "
                "Give the stages in order, each with a later start."
            )
        flags.append((first_step, flag))
    return flags


def _check_weights(run: Run, steps_done: int) -> None:
    remaining = run.stages[run.stage_number(steps_done + 1) :]
    weights = [in_samples(stage, run.settings).weights for stage in remaining]  # It checks them.
    for ref, own in zip(run.datasets, zip(*weights, strict=True), strict=True):
        # A mix may hold a source in reserve. A 0 that was typed for a new run is a mistake.
        if ref.weight == 0 and not (any(own) or ref.mix or steps_done):
            raise UsageError(
                f"{ref.name} has weight 0 in --shards, and no --stage reads it. "
                "Give it a weight above 0, or leave it out."
            )

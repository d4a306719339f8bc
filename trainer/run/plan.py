"""Decide what a command trains: a new run, or the rest of the one that its folder holds."""

import itertools
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from prep.core.errors import DataError, UsageError
from prep.dataset.shuffle import DEFAULT_WINDOW
from prep.store import is_url
from trainer.cli import display_path
from trainer.config import DEFAULT_KEEP, LENGTH_FLAGS, Options, Settings, flag_name
from trainer.run import chats, checkpoint
from trainer.run.datasets import (
    DatasetRef,
    as_named,
    describe,
    newest_dataset,
    parse_shards,
    resolve_shards,
)
from trainer.run.defaults import complete_settings
from trainer.run.extend import EXTENDABLE, longer_settings, needs_extending, step_to_extend_from
from trainer.run.folder import MODEL, RUN, has_progress
from trainer.run.held_out import with_validation_checked
from trainer.run.inherit import inherited_places, parent_run
from trainer.run.record import Run, SavedOptions, read_run
from trainer.run.stages import in_same_order, plan_stages

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    out: Path
    run: Run
    steps_done: int
    extends: bool = False  # Whether the folder still holds the shorter run.


def folder_and_datasets(options: Options) -> tuple[Path, list[DatasetRef]]:
    """`--out` and `--shards`, with their defaults. No datasets means those that the run saved."""
    requested = parse_shards(options.shards or ())
    if not requested and not (options.out and has_progress(options.out)):
        requested = [newest_dataset()]
    out = options.out or Path("runs", "+".join(Path(ref.path).name for ref in requested))
    try:
        str(out).encode()
    except UnicodeEncodeError:
        raise UsageError(
            f"The name {out} is not UTF-8, which TensorBoard needs. Choose another --out."
        ) from None
    return out, requested


def plan_new_run(
    out: Path,
    requested: list[DatasetRef],
    given: dict[str, Any],
    options: Options,
    gpu_memory: int,
    world_size: int,
) -> Plan:
    if options.extend:
        raise UsageError(f"There is no run in {out} to extend. Name its folder with --out.")
    datasets = resolve_shards(requested)
    settings = complete_settings(given, datasets, gpu_memory, world_size)
    settings = _with_window(settings, given, datasets)
    chats.check_new_data(datasets, settings)
    saved_options = SavedOptions(keep=DEFAULT_KEEP).updated(options)
    inherited = inherited_places(settings, datasets)
    tokenizer = datasets[0].open().tokenizer
    run = Run(settings, tokenizer, (), saved_options, inherited, whole_answers=True)
    return Plan(
        out, with_validation_checked(plan_stages(run, datasets, 0), parent_run(settings)), 0
    )


def _with_window(
    settings: Settings, given: dict[str, Any], datasets: Sequence[DatasetRef]
) -> Settings:
    """The window is saved with the run, so that it keeps its order wherever its data moves."""
    if settings.shuffle_window and not settings.shuffle:
        raise UsageError("With --no-shuffle there is no window. Leave out --shuffle-window.")
    in_a_store = any(is_url(ref.path) for ref in datasets)
    if in_a_store and settings.shuffle and "shuffle_window" not in given:
        return replace(settings, shuffle_window=DEFAULT_WINDOW)
    return settings


def plan_resume(
    out: Path, requested: list[DatasetRef], given: dict[str, Any], options: Options
) -> Plan:
    """Continue from a checkpoint, unless the command contradicts the saved run."""
    step = max(checkpoint.saved_steps(out), default=0)
    run, settings = _saved_run(out, step)
    # run.json knows of a --switch-data, a --stage or an --extend that came after the checkpoint.
    latest = read_run(out / RUN) if (out / RUN).exists() else run
    extends = options.extend and needs_extending(out, settings, given)
    if extends:
        datasets = _datasets_now(latest, requested, options.switch_data)
        _check_not_gone(out, datasets)
        longer = longer_settings(out, settings, given, datasets)
        step = step_to_extend_from(out, settings, longer)
        run, settings = _saved_run(out, step)[0], longer
    elif (out / MODEL).is_dir():
        step = settings.steps
    elif _can_go_on_from(latest, step):
        run, settings = latest, latest.settings
    finished = step == settings.steps
    switching = options.switch_data and not finished
    if "stage" in given and (switching or extends):
        settings = replace(settings, stage=given["stage"])
    _check_same_settings(out, settings, given, finished)

    replanning = switching or settings != run.settings
    run = replace(run, settings=settings, options=run.options.updated(options))
    if run.options.keep is None and not finished:
        log.warning(
            "This run began before --keep and the intervals were saved, so it keeps every "
            "checkpoint. Pass --keep N to limit them; that and any interval you give are saved."
        )

    datasets = _datasets_now(latest if switching else run, requested, switching)
    if switching:
        _check_can_switch(run, datasets)
        if not in_same_order(datasets, latest.datasets):
            chats.check_new_data(datasets, settings)
        pairs = itertools.product(run.datasets, datasets)
        # A store is not asked whether it still has the version, since it may be down.
        same = ((a, b) for a, b in pairs if a.version == b.version)
        moves = {a.path: b.path for a, b in same if is_url(a.path) or not a.exists()}
        run = _update_paths(run, moves)
    elif (found := _find_moves(run, requested)) is None:
        advice = "" if finished else " To carry this run on with other data, add --switch-data."
        raise _different_run(out, f"it reads {describe(run.datasets)}", advice)
    else:
        run = _update_paths(run, found)
        if not finished:
            _check_switch_holds(latest.datasets, datasets, step)
            _check_not_gone(out, datasets)
            _log_rebuilds(datasets)
    if not (finished or run.whole_answers):
        chats.check_same_rows(datasets, settings)
    if replanning and not finished:
        run = with_validation_checked(plan_stages(run, datasets, step), run)
    return Plan(out, run, step, extends)


def _saved_run(out: Path, step: int) -> tuple[Run, Settings]:
    """The run as of its checkpoint at `step`, with its latest options, and its settings now.

    Those differ from the checkpoint's if the run was extended after it.
    """
    latest = read_run(out / RUN) if (out / RUN).exists() else None
    if step:
        run = checkpoint.read_record(checkpoint.folder_for(out, step))
        if latest is None:
            return run, run.settings
        extended = latest.settings.steps > run.settings.steps
        return replace(run, options=latest.options), (latest if extended else run).settings
    if latest is None:
        raise UsageError(f"{out} holds something other than a run. Choose another --out.")
    return latest, latest.settings


def _can_go_on_from(run: Run, step: int) -> bool:
    """False if the run's last switch of data lies ahead, as when a checkpoint has been deleted."""
    remaining = run.stages[run.stage_number(step + 1) :]
    return all(stage.datasets == run.datasets for stage in remaining)


def _check_same_settings(out: Path, saved: Settings, given: dict[str, Any], finished: bool) -> None:
    for key, value in given.items():
        if (was := getattr(saved, key)) == value:
            continue
        advice = ""
        if key in LENGTH_FLAGS and saved.schedule in EXTENDABLE:
            advice = " To make this run longer, add --extend."
            if was and value < was:  # As when the first command is given after an extension.
                advice = "" if finished else f" To resume this run, give only --out {out}."
        if key == "stage":
            was, value = (flags and " ".join(flags) for flags in (was, value))
            advice = "" if finished else " To change the stages still to come, add --switch-data."
        was, value = ("not set" if was is None else was), ("unset" if value is None else value)
        raise _different_run(out, f"its {flag_name(key)} is {was}, not {value}", advice)


def _datasets_now(run: Run, requested: list[DatasetRef], switching: bool) -> Sequence[DatasetRef]:
    """What the run is about to read: its own versions, or what `--switch-data` moves it to."""
    if switching:
        current = [replace(ref, version="") for ref in as_named(run.datasets)]
        return resolve_shards(requested or current)
    return _update_paths(run, _find_moves(run, requested) or {}).datasets


def _find_moves(run: Run, requested: Sequence[DatasetRef]) -> dict[str, str] | None:
    """Each saved folder's path now. None unless `requested` names the run's data, in any order."""
    if not requested:
        return {}
    unmatched, moves = as_named(run.datasets), {}
    for new in sorted(requested, key=lambda ref: not ref.version):
        for old in sorted(unmatched, key=lambda ref: ref.path != new.path):
            sources = [ref for ref in run.datasets if ref.mix == old] or [old]
            paths = [os.path.join(new.path, s.name) if s.mix else new.path for s in sources]
            copies = [replace(ref, path=path) for ref, path in zip(sources, paths, strict=True)]
            if (
                new.weight == old.weight
                and old.version.startswith(new.version)
                and (new.path == old.path or all(copy.exists() for copy in copies))
            ):
                unmatched.remove(old)
                moves[old.path] = new.path
                moves |= {ref.path: path for ref, path in zip(sources, paths, strict=True)}
                break
        else:
            return None
    return None if unmatched else moves


def _update_paths(run: Run, moves: dict[str, str]) -> Run:
    """Follow datasets that were moved, in the earlier stages too."""

    def follow(ref: DatasetRef) -> DatasetRef:
        return replace(ref, path=moves.get(ref.path, ref.path), mix=ref.mix and follow(ref.mix))

    stages = (replace(stage, datasets=tuple(map(follow, stage.datasets))) for stage in run.stages)
    return replace(run, stages=tuple(stages))


def _check_not_gone(out: Path, datasets: Sequence[DatasetRef]) -> None:
    for ref in datasets:
        if not ref.exists():
            raise DataError(
                f"The run in {out} reads version {ref.version} of {display_path(ref.path)}, which "
                "is gone. Name a copy with --shards, or move to other data with --switch-data."
            )


def _log_rebuilds(datasets: Sequence[DatasetRef]) -> None:
    for ref in as_named(datasets):
        if ref.current_version() not in (ref.version, None):
            log.info(
                f"{display_path(ref.path)} has been rebuilt. This run stays on version "
                f"{ref.version}; --switch-data would move it."
            )


def _check_switch_holds(
    switched_to: Sequence[DatasetRef], before: Sequence[DatasetRef], step: int
) -> None:
    """A switch may have been for the decay alone, or for good. Only the user knows which."""
    if not in_same_order(switched_to, before):
        raise UsageError(
            f"The run would go on from step {step:,}, which is before its --switch-data. "
            "Add one of these to say which data it reads from there:\n"
            f"  --switch-data --shards {describe(switched_to)}\n"
            f"  --switch-data --shards {describe(before)}"
        )


def _check_can_switch(run: Run, datasets: Sequence[DatasetRef]) -> None:
    for ref in datasets:
        if ref.open().tokenizer.identity != run.tokenizer.identity:
            raise UsageError(
                f"{ref} has another tokenizer than this run ({run.tokenizer.name}), "
                "so the run cannot switch to it."
            )
        manifest = ref.open().manifest
        had_bos, has_bos = (each.bos_id is not None for each in (run.tokenizer, manifest.tokenizer))
        if had_bos and not (has_bos or manifest.masked):
            raise UsageError(
                f"This run starts every text with BOS, and {ref} does not. Build it with "
                "`--set tokenizer.bos=true`, and switch to that."
            )
        # If the run reads pairs already, it was told to read them this way.
        layout = run.settings.pack or manifest.pack["mode"]
        if manifest.pairs and layout != "pairs" and not _reads_pairs(run):
            raise UsageError(
                f"{ref} holds pairs, and this run's {layout} layout would learn their prompts too. "
                "Start a new run on it, with --init-from this one."
            )


def _reads_pairs(run: Run) -> bool:
    return any(ref.exists() and ref.open().manifest.pairs for ref in run.datasets)


def _different_run(out: Path, reason: str, more_advice: str = "") -> UsageError:
    return UsageError(
        f"{out} holds a different run: {reason}. Choose another --out or delete this one; "
        f"--init-from starts a new run from an old one's weights.{more_advice}"
    )

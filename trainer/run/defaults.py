"""Defaults for the settings of a new run, which depend on its data and its hardware."""

import math
from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from prep.core.errors import UsageError
from prep.dataset import Dataset
from trainer.config import DEFAULT_DECAY, PRESETS, Settings, flag_name
from trainer.model.base import Shape
from trainer.run.chats import seq_len_needed
from trainer.run.datasets import DatasetRef, causal_rows
from trainer.run.tokenizer import only_adds_tokens
from trainer.run.weights import find_weights

_SHAPE_KEYS = [key.name for key in fields(Shape)]
_TOKENS_PER_PARAMETER = 20  # Hoffmann et al., 2022.
_MAX_EPOCHS = 4  # Muennighoff et al., 2023: further repeats are worth little.
_CPU_FLOPS = 3e13  # The budget of a default run on a CPU: some minutes on a few cores.
_MIN_CPU_STEPS = 100


def complete_settings(
    given: dict[str, Any], refs: Sequence[DatasetRef], gpu_memory: int, world_size: int
) -> Settings:
    """The settings that were `given`, and a default for each of the rest."""
    datasets = [ref.open() for ref in refs]
    tokens = sum(dataset["train"].tokens for dataset in datasets)
    modes = {dataset.manifest.pack["mode"] for dataset in datasets}
    seq_len = datasets[0].manifest.pack["seq_len"]
    if "pack" not in given:
        _refuse_learned_prompts(datasets)

    if "init_from" in given:
        preset_name, batch_tokens = None, 2**16
        shape = _inherited_shape(given, datasets[0])
    else:
        preset_name = given.get("model") or preset_for(gpu_memory, tokens)
        preset = PRESETS[preset_name]
        shape, batch_tokens = _override_shape(preset.shape, given), preset.batch_tokens
        seq_len = preset.seq_len or seq_len
    needed = (seq_len_needed(dataset) for dataset in datasets if dataset.manifest.masked)
    seq_len = given.get("seq_len") or max([seq_len, *needed])

    rows = _rows_per_epoch(refs, given.get("pack"), seq_len)
    wanted = max(2, (batch_tokens if gpu_memory else 2048) // seq_len)
    batch = given.get("global_batch", max(1, min(wanted, rows) // world_size) * world_size)
    chats = [dataset.manifest.masked for dataset in datasets]
    tunes_on_chats = "init_from" in given and any(chats)
    packs = {given.get("pack") or mode for mode in modes} & {"concat", "best_fit"}
    chosen = {
        **(asdict(shape) if shape else {}),
        "model": preset_name,
        "pack": modes.pop() if len(modes) == 1 else None,
        "seq_len": seq_len,
        "global_batch": batch,
        # A model answers one conversation at a time, so it should not learn with others in view.
        "document_mask": bool(packs) and (tunes_on_chats or all(chats)),
        "lr": _learning_rate(shape, tunes_on_chats),
        # Small batches are noisy, so their second moment needs a longer memory.
        "betas": [0.9, 0.95 if batch * seq_len >= 2**16 else 0.99],
        "decay": DEFAULT_DECAY if given.get("schedule") == "wsd" else None,
        # Placeholders: the length depends on the other settings, and is chosen below.
        "steps": 1,
        "warmup": 0,
    }
    settings = Settings(**chosen | given)
    if settings.min_lr > settings.lr:
        raise UsageError(f"--min-lr {settings.min_lr:g} is above --lr {settings.lr:g}.")

    steps = given.get("steps") or _length_in_steps(settings, rows, datasets[0], gpu_memory > 0)
    settings = replace(settings, steps=steps, warmup=given.get("warmup", min(steps // 10, 2000)))
    check_schedule(settings)
    return settings


def _refuse_learned_prompts(datasets: Sequence[Dataset]) -> None:
    """Where the recipe may not have meant its layout for pairs.

    `concat` was once their default too, and the sources of a mix share one `pack.mode`.
    """
    mixed = not all(dataset.manifest.pairs for dataset in datasets)
    advice = "build it again without pack.mode" if mixed else "pass --pack pairs"
    for dataset in datasets:
        mode = dataset.manifest.pack["mode"]
        if dataset.manifest.pairs and (mode == "concat" or (mixed and mode != "pairs")):
            raise UsageError(
                f"{dataset.path} holds pairs, and its {mode} layout learns their prompts too. "
                f"To learn only the targets, {advice}. To learn both, pass --pack {mode}."
            )


def _learning_rate(shape: Shape | None, tunes_on_chats: bool) -> float:
    """`shape` is None for a Hugging Face model. Conversations should change a model only a bit."""
    if shape is None:
        return 2e-5 if tunes_on_chats else 5e-5
    return float(f"{(5e-4 if tunes_on_chats else 2e-3) * (128 / shape.width) ** 0.5:.1e}")


def check_schedule(settings: Settings) -> None:
    if settings.before_decay is None:
        return
    if settings.schedule != "wsd":
        raise UsageError(f"--decay is for --schedule wsd, and this run's is {settings.schedule}.")
    if settings.decay == "0%":
        raise UsageError("--decay 0% is no decay at all. Use --schedule constant.")
    if settings.before_decay < max(settings.warmup, 1):
        raise UsageError(
            f"--decay {settings.decay} must start after the first step and after the "
            f"{settings.warmup:,} of warm-up, in a run of {settings.steps:,}. "
            "Lower --decay or --warmup, or make the run longer."
        )


def length_in_steps(settings: Settings, refs: Sequence[DatasetRef]) -> int:
    """The steps that `settings.tokens` or `settings.epochs` come to."""
    rows = _rows_per_epoch(refs, settings.pack, settings.seq_len)
    return _length_in_steps(settings, rows, refs[0].open(), on_gpu=True)


def _rows_per_epoch(refs: Sequence[DatasetRef], layout: str | None, seq_len: int) -> int:
    mixed = [ref for ref in refs if ref.weight != 0]
    return sum(map(len, causal_rows(mixed, "train", layout, seq_len)))


def preset_for(gpu_memory: int, tokens: int) -> str:
    if gpu_memory >= 14e9 and tokens >= 400e6:
        return "124m"
    return "small" if gpu_memory and tokens >= 20e6 else "tiny"


def _length_in_steps(settings: Settings, rows: int, dataset: Dataset, on_gpu: bool) -> int:
    steps_per_epoch = max(1, rows / settings.global_batch)
    per_step = settings.global_batch * settings.seq_len
    if settings.tokens:
        return math.ceil(settings.tokens / per_step)
    if settings.epochs:
        return max(1, round(settings.epochs * steps_per_epoch))
    steps, cpu_limit = round(steps_per_epoch), _MIN_CPU_STEPS
    if settings.shape:
        parameters = settings.shape.parameters(dataset.tokenizer.vocab_size)
        cpu_limit = max(cpu_limit, round(_CPU_FLOPS / (6 * parameters * per_step)))
        if not settings.init_from:
            compute_optimal = math.ceil(_TOKENS_PER_PARAMETER * parameters / per_step)
            steps = min(compute_optimal, round(_MAX_EPOCHS * steps_per_epoch))
    return steps if on_gpu else min(steps, cpu_limit)


def _override_shape(preset: Shape, given: dict[str, Any]) -> Shape:
    changes = {key: given[key] for key in _SHAPE_KEYS if key in given}
    if "heads" in changes:
        changes.setdefault("kv_heads", changes["heads"])
    shape = replace(preset, **changes)
    if shape.width % (2 * shape.heads):
        raise UsageError(
            f"A width of {shape.width} does not divide into {shape.heads} heads of even size. "
            "Change --width or --heads."
        )
    if shape.heads % shape.kv_heads:
        raise UsageError(f"--kv-heads {shape.kv_heads} must divide the {shape.heads} heads.")
    return shape


def _inherited_shape(given: dict[str, Any], dataset: Dataset) -> Shape | None:
    """The shape of the run that `--init-from` names. None for a Hugging Face model."""
    if clash := next((key for key in ("model", *_SHAPE_KEYS) if key in given), None):
        raise UsageError(f"--init-from decides the model's shape. Leave out {flag_name(clash)}.")
    found = find_weights(Path(given["init_from"]))
    if found is None:
        return None
    folder, parent = found
    same = parent.tokenizer.identity == dataset.tokenizer.identity
    if not (same or only_adds_tokens(folder, dataset.tokenizer_path)):
        raise UsageError(
            f"The tokenizer of {given['init_from']} ({parent.tokenizer.name}) does not match the "
            f"shards in {dataset.path} ({dataset.tokenizer.name}). Build them with that run's: "
            f"`--tokenizer {folder}`."
        )
    return parent.settings.shape

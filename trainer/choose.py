"""The settings of a new run: those that were given, and a sound choice for each of the rest."""

import math
from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from prep.dataset import Dataset
from prep.errors import UsageError
from trainer.checkpoint import find_weights
from trainer.config import PRESETS, Settings, spelled
from trainer.model import Shape
from trainer.run import Source, rows_of

_SHAPE = [key.name for key in fields(Shape)]
_TOKENS_PER_PARAMETER = 20  # Hoffmann et al., 2022.
_MOST_EPOCHS = 4  # Muennighoff et al., 2023: further repeats are worth little.
_CPU_FLOPS = 3e13  # Minutes, not hours, on a few cores.
_FEWEST_CPU_STEPS = 100


def choose_settings(
    given: dict[str, Any], sources: Sequence[Source], gpu_memory: int, ranks: int
) -> Settings:
    datasets = [source.open() for source in sources]
    tokens = sum(dataset["train"].tokens for dataset in datasets)
    modes = {dataset.manifest.pack["mode"] for dataset in datasets}
    seq_len = datasets[0].manifest.pack["seq_len"]

    if "init_from" in given:
        preset_name, batch_tokens = None, 2**16
        shape = _inherited_shape(given, datasets[0])
    else:
        preset_name = given.get("model") or preset_for(gpu_memory, tokens)
        preset = PRESETS[preset_name]
        shape, batch_tokens = _reshape(preset.shape, given), preset.batch_tokens
        seq_len = preset.seq_len or seq_len
    seq_len = given.get("seq_len", seq_len)

    rows = sum(map(len, rows_of(sources, "train", given.get("pack"), seq_len)))
    wanted = max(2, (batch_tokens if gpu_memory else 2048) // seq_len)
    batch = given.get("global_batch", max(1, min(wanted, rows) // ranks) * ranks)
    chosen = {
        **(asdict(shape) if shape else {}),
        "model": preset_name,
        "pack": modes.pop() if len(modes) == 1 else None,
        "seq_len": seq_len,
        "global_batch": batch,
        "lr": float(f"{2e-3 * (128 / shape.width) ** 0.5:.1e}") if shape else 5e-5,
        # Small batches are noisy, so their second moment needs a longer memory.
        "betas": [0.9, 0.95 if batch * seq_len >= 2**16 else 0.99],
        "steps": 1,
        "warmup": 0,
    }
    settings = Settings(**chosen | given)
    if settings.min_lr > settings.lr:
        raise UsageError(f"--min-lr {settings.min_lr:g} is above --lr {settings.lr:g}.")

    epoch = max(1, rows / batch)
    steps = given.get("steps") or _steps(settings, epoch, datasets[0], on_gpu=gpu_memory > 0)
    return replace(settings, steps=steps, warmup=given.get("warmup", min(steps // 10, 2000)))


def preset_for(gpu_memory: int, tokens: int) -> str:
    if gpu_memory >= 14e9 and tokens >= 400e6:
        return "124m"
    return "small" if gpu_memory and tokens >= 20e6 else "tiny"


def _steps(settings: Settings, epoch: float, dataset: Dataset, on_gpu: bool) -> int:
    per_step = settings.global_batch * settings.seq_len
    if settings.tokens:
        return math.ceil(settings.tokens / per_step)
    if settings.epochs:
        return max(1, round(settings.epochs * epoch))
    steps, on_cpu = round(epoch), _FEWEST_CPU_STEPS
    if settings.shape:
        parameters = settings.shape.parameters(dataset.tokenizer.vocab_size)
        on_cpu = max(on_cpu, round(_CPU_FLOPS / (6 * parameters * per_step)))
        if not settings.init_from:
            worth = math.ceil(_TOKENS_PER_PARAMETER * parameters / per_step)
            steps = min(worth, round(_MOST_EPOCHS * epoch))
    return steps if on_gpu else min(steps, on_cpu)


def _reshape(preset: Shape, given: dict[str, Any]) -> Shape:
    changes = {key: given[key] for key in _SHAPE if key in given}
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
    if clash := next((key for key in ("model", *_SHAPE) if key in given), None):
        raise UsageError(f"--init-from decides the model's shape. Leave out {spelled(clash)}.")
    found = find_weights(Path(given["init_from"]))
    if found is None:
        return None
    _, parent = found
    if parent.tokenizer.identity != dataset.tokenizer.identity:
        raise UsageError(
            f"The tokenizer of {given['init_from']} ({parent.tokenizer.name}) does not match the "
            f"shards in {dataset.path} ({dataset.tokenizer.name}). Build them with that run's."
        )
    return parent.settings.shape

"""What a comparison trains: the same model and budget for every dataset.

A run's folder is named for its data and settings. So the same command finds its runs again, a
further dataset adds only its own, and a rebuilt dataset, another flag or other starting weights
never meet a stale one.
"""

import hashlib
import json
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from prep.core.errors import UsageError
from prep.core.frozen import to_table
from prep.dataset import Rows
from prep.dataset.manifest import TokenizerInfo
from prep.store import Location, is_url
from trainer import hardware
from trainer.config import PRESETS, Options, Settings
from trainer.run import checkpoint
from trainer.run.datasets import (
    DatasetRef,
    as_named,
    causal_rows,
    check_takedowns,
    parse_shards,
    resolve_shards,
    typed_urls,
)
from trainer.run.defaults import complete_settings
from trainer.run.folder import unreadable, write_text
from trainer.run.plan import plan_new_run
from trainer.run.stages import places_after
from trainer.run.weights import find_weights

Flags = dict[str, Any]  # The settings that were given, as `config.parse` returns them.

# The default budget of one run.
_CPU_FLOPS = 1e13  # Some minutes on one core.
_GPU_SECONDS, _GPU_UTILIZATION, _UNKNOWN_GPU_FLOPS = 900, 0.3, 5e13
_MIN_STEPS = 100
_FEWEST_TOKENS_PER_PARAMETER, _MOST_TOKENS_PER_PARAMETER = 10, 20

_MOST_UNEVEN_FILL = 0.1  # How much more text one dataset's rows may hold than another's.
_ROWS_TO_SAMPLE = 512


@dataclass(frozen=True)
class Data:
    """A dataset or a mix, held to the version that it had when the command began."""

    name: str  # As it was typed, less any credentials.
    location: str  # For --shards.
    refs: tuple[DatasetRef, ...]

    @classmethod
    def open(cls, typed: str) -> "Data":
        refs = resolve_shards(parse_shards([typed]))
        check_takedowns(refs)
        (named,) = as_named(refs)
        place = typed_urls([typed])[0] if is_url(typed) else Location(named.path)
        location = replace(place, address=f"{named.path}@{named.version}").with_credentials()
        shown = f"{place}@{place.version}" if place.version else str(place)
        return cls(shown if is_url(typed) else typed, location, refs)

    @property
    def named(self) -> DatasetRef:
        return as_named(self.refs)[0]


@dataclass(frozen=True)
class Arm:
    """One side of the comparison: a dataset, and how it is trained on."""

    data: Data
    flags: Flags
    settings: Settings
    folder: Path  # It has a run for each seed.
    epochs: dict[str, float]  # By source.
    fill: float  # The share of its tokens that are not padding.
    continues: bool  # Whether it goes on through data that the --init-from run began.

    @property
    def tokens_per_step(self) -> int:
        return self.settings.global_batch * self.settings.seq_len

    @property
    def tokens(self) -> int:
        return self.settings.steps * self.tokens_per_step


def plan_arms(
    datasets: Sequence[Data],
    given: Flags,
    allowed: Collection[str],
    out: Path,
    device: torch.device,
    precision: str | None = None,
) -> list[Arm]:
    """`given` has no seed. `allowed` is `--allow-different`."""
    if "tokenizers" not in allowed:
        _check_same_tokenizer(datasets)
    memory = hardware.gpu_memory(device)
    # The default depends on the machine and on every dataset. It is saved, so that another machine
    # or a further dataset does not make the finished runs useless.
    saved = out / "budgets" / f"{_digest(datasets[0].named.version, given)}.json"
    budget = _read_budget(saved) if saved.exists() else _choose_budget(datasets, given, device)
    if "init_from" in given and (found := find_weights(Path(given["init_from"]))):
        given = given | {"init_from": str(found[0])}  # An unfinished run may go on meanwhile.
    key = precision, _weights_digest(given.get("init_from"))
    arms = [_plan_arm(data, given, budget, key, out, memory) for data in datasets]
    if "rows" not in allowed:
        _check_same_rows(arms)
    if uneven := next((arm for arm in arms if arm.tokens != arms[0].tokens), None):
        raise UsageError(
            f"A step of {budget['tokens_per_step']:,} tokens does not divide into the rows of "
            f"{uneven.data.name}, which have {uneven.settings.seq_len:,}. Pass a --global-batch "
            f"(in rows of {datasets[0].name}) that does."
        )
    if not saved.exists():
        write_text(saved, json.dumps(budget) + "\n")
    return arms


def _digest(*values: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(values, sort_keys=True).encode())[:12]


def _weights_digest(model: str | None) -> list[str]:
    """Tells a model from the one that was in its folder before. Empty for a name on the Hub."""
    digests = []
    for path in sorted(Path(model).glob("*")) if model else ():
        if path.suffix in (".safetensors", ".bin") and path.name != checkpoint.OPTIMIZER:
            try:
                with path.open("rb") as file:
                    digests.append(hashlib.file_digest(file, "sha256").hexdigest())
            except OSError as error:
                raise unreadable(path, error) from error
    return digests


def _read_budget(path: Path) -> dict[str, Any]:
    try:
        table = json.loads(path.read_bytes())
        return {key: table[key] for key in ("model", "steps", "tokens_per_step")}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise unreadable(path, error) from error


def _choose_budget(datasets: Sequence[Data], given: Flags, device: torch.device) -> dict[str, Any]:
    """The model, the steps and the tokens in a step, where they were not given."""
    first, memory = datasets[0], hardware.gpu_memory(device)
    flops = _CPU_FLOPS
    if memory:
        peak = hardware.peak_flops(hardware.device_name(device)) or _UNKNOWN_GPU_FLOPS
        flops = peak * _GPU_UTILIZATION * _GPU_SECONDS
    vocab_size = first.refs[0].open().tokenizer.vocab_size
    one_epoch = min(map(_tokens_before_a_repeat, datasets))
    if not given.keys() & {"model", "init_from"}:
        tokens = given.get("tokens", one_epoch)
        given = given | {"model": choose_model(tokens, flops, vocab_size) if memory else "tiny"}

    settings = complete_settings(given, first.refs, memory, 1)
    per_step, steps = settings.global_batch * settings.seq_len, settings.steps
    if "global_batch" not in given:  # Whole rows of every dataset must fit.
        lengths = [complete_settings(given, data.refs, memory, 1).seq_len for data in datasets]
        per_step += -per_step % math.lcm(*lengths)
    if "tokens" in given:
        steps = math.ceil(given["tokens"] / per_step)
    elif "steps" not in given:
        tokens = min(one_epoch, steps * per_step)
        if settings.shape:
            tokens = _affordable_tokens(one_epoch, flops, settings.shape.parameters(vocab_size))
        steps = max(_MIN_STEPS, int(tokens // per_step))
    return {"model": settings.model, "steps": steps, "tokens_per_step": per_step}


def choose_model(tokens: float, flops: float, vocab_size: int) -> str:
    """The largest preset that this much data and compute can train to a useful point."""
    for name in ("124m", "small"):
        size = PRESETS[name].shape.parameters(vocab_size)
        if _affordable_tokens(tokens, flops, size) >= _FEWEST_TOKENS_PER_PARAMETER * size:
            return name
    return "tiny"


def _affordable_tokens(tokens: float, flops: float, parameters: int) -> float:
    return min(tokens, flops / (6 * parameters), _MOST_TOKENS_PER_PARAMETER * parameters)


def _tokens_before_a_repeat(data: Data) -> float:
    """A mix repeats its small sources on purpose, so it counts as the sum of them all."""
    return sum(ref.open()["train"].tokens for ref in data.refs if ref.weight != 0)


def _plan_arm(
    data: Data, given: Flags, budget: dict[str, Any], key: object, out: Path, memory: int
) -> Arm:
    """`key` is whatever decides a run's result beyond its data and its settings."""
    flags = {name: value for name, value in given.items() if name != "tokens"}
    flags |= {name: budget[name] for name in ("model", "steps") if budget[name]}
    seq_len = complete_settings(flags, data.refs, memory, 1).seq_len
    flags["global_batch"] = max(1, budget["tokens_per_step"] // seq_len)

    run = plan_new_run(out, [data.named], flags, Options(), memory, 1).run
    settings, stage = run.settings, run.stages[-1]
    places = places_after(stage, settings.steps, settings)
    rows = causal_rows(run.datasets, "train", settings.pack, settings.seq_len)
    epochs = {n: p.taken / len(r) for n, p, r in zip(stage.names, places, rows, strict=True)}
    name = f"{data.named.name}-{_digest(data.named.version, to_table(settings), key)}"
    fill = np.average(list(map(_fill, rows)), weights=[place.taken for place in places])
    begun = {mark.version for mark in run.inherited}
    continues = any(ref.version in begun for ref in data.refs)
    return Arm(data, flags, settings, out / "runs" / name, epochs, float(fill), continues)


def _fill(rows: Rows) -> float:
    if rows.pack.mode in ("concat", "best_fit"):
        return min(1.0, rows.split.tokens / (len(rows) * rows.pack.seq_len))
    # The other layouts may truncate documents, so the split's size does not tell.
    sample = range(0, len(rows), math.ceil(len(rows) / _ROWS_TO_SAMPLE))
    return float(rows.batch(sample, positions=False)["attention_mask"].mean())


def _check_same_tokenizer(datasets: Sequence[Data]) -> None:
    first, *others = (data.refs[0].open().tokenizer for data in datasets)
    for data, tokenizer in zip(datasets[1:], others, strict=True):
        if tokenizer.identity != first.identity:
            raise UsageError(
                f"{data.name} has another tokenizer ({tokenizer.name}) than {datasets[0].name} "
                f"({first.name}), so the same number of tokens is not the same amount of text. "
                "Build both with one tokenizer. If it is the tokenizers that you mean to compare, "
                "pass --allow-different tokenizers."
            )
        if _markers(tokenizer) != _markers(first):
            raise UsageError(
                f"The documents of {datasets[0].name} have {_markers(first)}, and those of "
                f"{data.name} have {_markers(tokenizer)}, which would change the result by itself. "
                "Build both with the same tokenizer.bos and tokenizer.eos. If it is these that you "
                "mean to compare, pass --allow-different tokenizers."
            )


def _markers(tokenizer: TokenizerInfo) -> str:
    ids = {"BOS": tokenizer.bos_id, "EOS": tokenizer.eos_id if tokenizer.appends_eos else None}
    return " and ".join(f"no {k}" if id_ is None else f"{k} (id {id_})" for k, id_ in ids.items())


def _check_same_rows(arms: Sequence[Arm]) -> None:
    def describe(settings: Settings) -> str:
        masks = " with document masks" if settings.document_mask else ""
        return f"{settings.pack or 'mixed'} rows of {settings.seq_len:,} tokens{masks}"

    first = describe(arms[0].settings)
    for arm in arms:
        if (rows := describe(arm.settings)) != first:
            raise UsageError(
                f"{arms[0].data.name} has {first}, and {arm.data.name} has {rows}, which would "
                "change the result by itself. Give all the same with --seq-len, --pack or "
                "--document-mask. If it is the rows that you mean to compare, pass "
                "--allow-different rows."
            )
        if not math.isclose(arm.fill, arms[0].fill, rel_tol=_MOST_UNEVEN_FILL):
            raise UsageError(
                f"The rows of {arms[0].data.name} are {1 - arms[0].fill:.0%} padding, and those of "
                f"{arm.data.name} are {1 - arm.fill:.0%}, so one would train on more text than the "
                "other. Pass --pack concat, which does not pad. To compare at the same cost "
                "instead, pass --allow-different rows."
            )

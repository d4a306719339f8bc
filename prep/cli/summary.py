"""The lines that end a build."""

import os
import shlex
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import prep
from prep.builder.result import BuildResult
from prep.core.printable import one_line
from prep.recipe.loading import Recipe
from prep.recipe.mix import MixRecipe


def print_summary(result: BuildResult, recipe: Recipe | MixRecipe) -> None:
    if result.status == "dry_run":
        lines = [line for each in result.sources.values() or [result] for line in _dry_run(each)]
    elif isinstance(recipe, MixRecipe):
        lines = [line for each in result.sources.values() for line in _built(each)]
        lines += [*_mixed(result, recipe), _next_step(result, recipe.first)]
    else:
        lines = [*_built(result), _next_step(result, recipe)]
    print("\n".join(map(one_line, lines)), flush=True)


def _dry_run(result: BuildResult) -> list[str]:
    path, size = _short(result.path), sum(unit["bytes"] for unit in result.pending) / 1e6
    built, reused = result.units["built"], result.units["reused"]
    return [
        *(f"  {unit['unit']}: {unit['reason']}" for unit in result.pending),
        f"{path}: would build {built:,} of {built + reused:,} units ({size:,.1f} MB).",
    ]


def _headline(result: BuildResult) -> str:
    path = _short(result.path)
    return {
        "built": f"Built {path}, version {result.version}",
        "unchanged": f"{path} is up to date at version {result.version}",
        "held": f"Built version {result.version}, but a rollback holds {path} where it is",
    }[result.status]


def _mixed(result: BuildResult, recipe: MixRecipe) -> list[str]:
    total, width = sum(recipe.weights.values()), max(map(len, recipe.weights))
    return [
        _headline(result),
        *(
            f"  {name:{width}}  {recipe.weights[name] / total:6.1%} of the rows, from "
            f"{each.splits['train']['tokens']:,} tokens"
            for name, each in result.sources.items()
        ),
    ]


def _built(result: BuildResult) -> list[str]:
    path, records, units = _short(result.path), result.records, result.units
    funnel = records.get("funnel")
    reasons = ", ".join(f"{n:,} {reason}" for reason, n in records["dropped"].items() if n)
    rows = {
        name: f"{split['documents']:,} documents, {split['tokens']:,} tokens"
        + (f", {split['learned_tokens']:,} learned" if split.get("learned_tokens") else "")
        for name, split in result.splits.items()
    }
    rows["records"] = (
        f"{records['read']:,} read = {records['kept']:,} kept + "
        f"{records['read'] - records['kept']:,} dropped"
        + (f" ({reasons})" if reasons and not funnel else "")
        + (f"; {records['repaired']:,} repaired" if records["repaired"] else "")
    )
    if result.scored:
        scored = (f"{count:,} for {name}" for name, count in result.scored.items())
        rows["scored"] = ", ".join(scored) if any(result.scored.values()) else "nothing new"
    if result.cutoffs:
        rows["cut-off"] = ", ".join(f"{name} >= {low!r}" for name, low in result.cutoffs.items())
    if result.skipped_files:
        rows["files"] = f"{len(result.skipped_files):,} skipped as damaged"
    if packing := result.packing:
        padding = packing["padding"] / max(1, packing["padding"] + packing["tokens"])
        length = f", {packing['seq_len']:,} long" if "seq_len" in packing else ""
        rows["rows"] = (
            f"{packing['rows']:,} ({packing['mode']}{length}), {padding:.1%} padding, "
            f"{packing['lost_tokens']:,} tokens lost"
        )
    rows["units"] = (
        f"{units['built']:,} built, {units['reused']:,} reused, in {result.seconds:.1f} s"
    )
    if units["built"]:
        rows["units"] += " on Ray" if result.executor == "ray" else " in this process"
    lines = [_headline(result), *(f"  {label:8}{text}" for label, text in rows.items())]
    if funnel and result.status != "unchanged":
        from prep.core.tables import aligned, funnel_table

        lines += ["", *(f"  {line}" for line in aligned(funnel_table(funnel)).splitlines()), ""]
        dataset = f"{path}@{result.version}" if result.status == "held" else path
        lines.append(
            f"See what went with: {_command('prep')} dropped {shlex.quote(dataset)} --limit 20"
        )
    return lines


def _next_step(result: BuildResult, recipe: Recipe) -> str:
    path = _short(result.path)
    if result.status == "held":
        return f"Release it with: {_command('prep')} rollback {shlex.quote(path)} --release"
    if recipe.pack.mode == "pairs" and not recipe.pack.causal:
        return f'Load it with: prep.open_dataset("{path}")["train"].rows()'
    if recipe.source.holds_chats and (model := _model_of_tokenizer(recipe)):
        return f"Fine-tune with: {_train_command(path, '--init-from', model)}"
    return f"Train with: {_train_command(path)}"


def _model_of_tokenizer(recipe: Recipe) -> str | None:
    """A tokenizer that is named by a Hub id or a model's folder comes with that model."""
    name = recipe.tokenizer.name or "bytes"
    on_hub = name != "bytes" and not os.path.isabs(name)
    return name if on_hub or os.path.isfile(os.path.join(name, "config.json")) else None


def _train_command(path: str, *flags: str) -> str:
    """A command that works as printed, whether or not torch is installed or on the PATH."""
    checkout = Path(prep.__file__).parents[1]
    if (checkout / "Makefile").exists() and (checkout / "trainer").is_dir():
        elsewhere = [] if checkout == Path.cwd() else ["-C", str(checkout)]
        shards = os.path.abspath(path) if elsewhere and "://" not in path else path
        more = [f"ARGS={shlex.join(flags)}"] if flags else []
        return shlex.join(["make", *elsewhere, "train", f"DATASET={shards}", *more])
    train = f"{_command('torchrun')} -m trainer.train --shards {shlex.join([path, *flags])}"
    missing = [name for name in ("torch", "safetensors") if not find_spec(name)]
    install = shlex.join([sys.executable, "-m", "pip", "install", *missing])
    return f"{install} && {train}" if missing else train


def _command(name: str) -> str:
    beside = Path(sys.executable).with_name(name)
    return name if shutil.which(name) == str(beside) else shlex.quote(str(beside))


def _short(path: str) -> str:
    inside = Path(path).is_relative_to(Path.cwd())
    return os.path.relpath(path) if inside else path

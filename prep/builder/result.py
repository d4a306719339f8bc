"""What a build reports: its result, which `prep build --json` prints, and its line in the log."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from prep.builder.unit_stage import Units
from prep.core.frozen import to_table
from prep.dataset import packing
from prep.dataset.index import decode_index
from prep.dataset.manifest import Manifest, SplitInfo
from prep.dataset.packing.layout import Array
from prep.dataset.packing.settings import PackSettings
from prep.dataset.packing.whole_answers import TOO_LONG, Cuts
from prep.recipe.loading import Recipe
from prep.store import Store
from prep.versions.runlog import library_versions

_QUICK_DOCUMENTS = 20_000_000  # Measuring the rows of more is left to `prep inspect`.

Status = Literal["built", "unchanged", "held", "dry_run"]


@dataclass(frozen=True, kw_only=True)
class BuildResult:
    status: Status
    path: str
    version: str | None = None
    executor: str = "inline"
    units: dict[str, int]  # "built" and "reused"
    records: dict[str, Any] = field(default_factory=dict)  # As in the manifest.
    splits: dict[str, dict[str, int]] = field(default_factory=dict)
    skipped_files: tuple[str, ...] = ()
    packing: dict[str, Any] = field(default_factory=dict)  # The training split's rows.
    scored: dict[str, int] = field(default_factory=dict)  # The documents that each model ran on.
    cutoffs: dict[str, float] = field(default_factory=dict)  # The lowest that `select.top` keeps.
    source_bytes: int = 0  # In the units that were built.
    seconds: float = 0
    pending: list[dict[str, Any]] = field(default_factory=list)  # A dry run's units, and why.
    sources: dict[str, "BuildResult"] = field(default_factory=dict)  # Those of a mix.


def summarize(
    manifest: Manifest, pack: PackSettings, is_new: bool, units: Units, store: Store
) -> BuildResult:
    train, measured = manifest.splits["train"], {}
    if is_new and manifest.masked:
        measured = _rows_of_chats(manifest)
    elif is_new and pack.mode != "concat" and train.documents <= _QUICK_DOCUMENTS:
        stats = packing.measure(_lengths(train, store), pack, 1 + manifest.pairs)
        measured = {"mode": pack.mode, **asdict(stats)}
    return BuildResult(
        status="built" if is_new else "unchanged",
        path=store.url,
        version=manifest.version,
        units=units.counts(),
        records=to_table(manifest.records),
        splits={name: _counts(each, manifest.masked) for name, each in manifest.splits.items()},
        skipped_files=manifest.skipped_files,
        packing=measured,
        source_bytes=sum(job.input.size for job in units.built),
    )


def run_facts(result: BuildResult, recipe: Recipe, units: Units, workers: int) -> dict[str, object]:
    """A build's line in the run log."""
    listing = units.listing
    facts = asdict(result) | {"commit": listing.commit, "passed_over": len(listing.passed_over)}
    if units.built:
        facts |= {"workers": workers, "engines": units.engines, "libraries": library_versions()}
    return {name: fact for name, fact in facts.items() if fact} | {"max_bad": recipe.source.max_bad}


def _counts(split: SplitInfo, masked: bool) -> dict[str, int]:
    counts = {"documents": split.documents, "tokens": split.tokens, "shards": len(split.shards)}
    if masked:
        counts["learned_tokens"] = sum(shard.learned_tokens or 0 for shard in split.shards)
    return counts


def _lengths(split: SplitInfo, store: Store) -> Iterator[Array]:
    return (decode_index(store.read(shard.idx) or b"", shard.idx)[0] for shard in split.shards)


def _rows_of_chats(manifest: Manifest) -> dict[str, Any]:
    train, pack = manifest.splits["train"], PackSettings.recorded(manifest.pack)
    cuts = Cuts(**manifest.pack.get(TOO_LONG, {}).get("train", {}))
    rows = sum(shard.rows or 0 for shard in train.shards) or train.documents - cuts.left_out
    tokens = train.tokens - cuts.lost_tokens
    stats = packing.PackingStats(rows, tokens, rows * pack.seq_len - tokens, cuts.lost_tokens)
    counts = {"too_long": cuts.cut + cuts.left_out, "cut": cuts.cut, "left_out": cuts.left_out}
    return {"mode": pack.mode, "seq_len": pack.seq_len, **asdict(stats), **counts}

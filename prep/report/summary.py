"""The figures of `prep inspect`. None of them needs the tokens.

A `Summary` describes one dataset, with its `Changes` since the version before. For a mix, a `Share`
says what each source gives to a training run, and how often it repeats.
"""

import json
import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from prep.core.errors import ShardmillError
from prep.dataset import Dataset, Split
from prep.dataset.manifest import Manifest, RecordCounts, SplitInfo, TokenizerInfo
from prep.dataset.packing import PackSettings
from prep.report.columns import describe_columns
from prep.report.lengths import LayoutCost, Lengths, compare_layouts, count_longer, describe_lengths
from prep.report.quotable import Quoting, drop_log
from prep.report.repeated_lines import OftenCut, most_repeated
from prep.store import Store, read_by_content
from prep.versions.history import History
from prep.versions.version import load_dataset

log = logging.getLogger(__name__)

# Up to here, repeated text is worth nearly as much as new (Muennighoff et al., 2023).
_MOST_EPOCHS = 4


@dataclass(frozen=True)
class SplitSummary:
    documents: int
    tokens: int
    text_bytes: int
    shards: int
    bytes_per_token: float | None
    unknown_tokens: int
    unknown_rate: float | None
    lengths: Lengths | None
    layouts: list[LayoutCost]
    # These are None unless the documents are conversations.
    learned_tokens: int | None
    learned_rate: float | None
    too_long: int | None  # The documents that are longer than a row.


@dataclass(frozen=True)
class Summary:
    name: str
    version: str
    dtype: str
    pairs: bool
    tokenizer: TokenizerInfo
    records: RecordCounts
    skipped_files: tuple[str, ...]
    seq_len: int
    global_batch: int | None
    splits: dict[str, SplitSummary]
    columns: dict[str, dict[str, Any]]  # Of the training split.
    changes: "Changes | None"
    repeated_lines: list[OftenCut]

    @property
    def masked(self) -> bool:
        return self.splits["train"].learned_tokens is not None


def summarize(dataset: Dataset, seq_len: int | None, global_batch: int | None) -> Summary:
    manifest = dataset.manifest
    seq_len = seq_len or PackSettings.recorded(manifest.pack).seq_len
    splits = {name: dataset[name] for name in dataset}
    columns, lines = describe_columns(splits["train"]), most_repeated(dataset)
    texts = [column for column in columns.values() if column["type"] == "text"]
    if (texts or lines) and not Quoting.of(dataset, drop_log(dataset)).dataset:
        log.info("This version is from before the last takedown, so none of its text is shown.")
        lines = []
        for column in texts:
            column["commonest"] = None
    return Summary(
        name=dataset.name,
        version=dataset.version,
        dtype=manifest.dtype,
        pairs=manifest.pairs,
        tokenizer=manifest.tokenizer,
        records=manifest.records,
        skipped_files=manifest.skipped_files,
        seq_len=seq_len,
        global_batch=global_batch,
        splits={name: _summarize_split(splits[name], seq_len, global_batch) for name in splits},
        columns=columns,
        changes=find_changes(dataset),
        repeated_lines=lines,
    )


def _summarize_split(split: Split, seq_len: int, global_batch: int | None) -> SplitSummary:
    unknown = sum(shard.unknown_tokens for shard in split.shards)
    learned = sum(shard.learned_tokens or 0 for shard in split.shards)
    return SplitSummary(
        documents=len(split),
        tokens=split.tokens,
        text_bytes=split.text_bytes,
        shards=len(split.shards),
        bytes_per_token=split.text_bytes / split.tokens if split.tokens else None,
        unknown_tokens=unknown,
        unknown_rate=unknown / split.tokens if split.tokens else None,
        lengths=describe_lengths(split),
        layouts=compare_layouts(split, seq_len, global_batch),
        learned_tokens=learned if split.masked else None,
        learned_rate=learned / split.tokens if split.masked else None,
        too_long=count_longer(split, seq_len) if split.masked else None,
    )


@dataclass(frozen=True)
class SplitChange:
    documents: int
    tokens: int
    shards_added: int
    shards_removed: int


@dataclass(frozen=True)
class Changes:
    """Counts are differences: this version's less the previous one's."""

    previous: str
    splits: dict[str, SplitChange]
    dropped: dict[str, int]
    files_added: list[str]
    files_removed: list[str]
    settings: dict[str, tuple[Any, Any]]  # Key -> its value before and now.


def find_changes(dataset: Dataset) -> Changes | None:
    try:
        if (previous := _previous_version(dataset)) is None:
            return None
        return _compare(load_dataset(dataset.store, previous)[0], dataset.manifest, dataset.store)
    except (OSError, ShardmillError) as error:
        # gc may be removing it just now, and the rest of the report holds without it.
        log.warning(f"Cannot compare with the previous version: {error}")
        return None


def _previous_version(dataset: Dataset) -> str | None:
    """A version with no date has only a guessed place in the history, and does not count."""
    history = History(dataset.store)
    earlier = history.before(dataset.version) if history[dataset.version].made else []
    return next((entry.version for entry in earlier if entry.made), None)


def _compare(old: Manifest, new: Manifest, store: Store) -> Changes:
    dropped_before, dropped = old.records.dropped, new.records.dropped
    files_before, files = _source_files(old, store), _source_files(new, store)
    settings_before, settings = _settings(old), _settings(new)
    return Changes(
        previous=old.version,
        splits={name: _compare_split(old.splits[name], new.splits[name]) for name in new.splits},
        dropped={
            reason: difference
            for reason in sorted({*dropped_before, *dropped})
            if (difference := dropped.get(reason, 0) - dropped_before.get(reason, 0))
        },
        files_added=sorted(files - files_before),
        files_removed=sorted(files_before - files),
        settings={
            key: (settings_before[key], value)
            for key, value in settings.items()
            if settings_before[key] != value
        },
    )


def _compare_split(old: SplitInfo, new: SplitInfo) -> SplitChange:
    before, now = ({shard.bin for shard in split.shards} for split in (old, new))
    return SplitChange(
        documents=new.documents - old.documents,
        tokens=new.tokens - old.tokens,
        shards_added=len(now - before),
        shards_removed=len(before - now),
    )


def _source_files(manifest: Manifest, store: Store) -> set[str]:
    units = json.loads(read_by_content(store, manifest.origins))
    return {path for unit in units for path, _, _ in unit}


def _settings(manifest: Manifest) -> dict[str, Any]:
    """The settings that a manifest records."""
    tables = {
        "tokenizer": asdict(manifest.tokenizer),
        "pack": asdict(PackSettings.recorded(manifest.pack)),
    }
    return {"dtype": manifest.dtype, "pairs": manifest.pairs} | {
        f"{name}.{key}": value
        for name, table in tables.items()
        for key, value in table.items()
        if key not in ("path", "files")
    }


@dataclass(frozen=True)
class Share:
    weight: float
    share: float  # Of the rows.
    tokens: int  # In its training split.
    rows: int
    rows_estimated: bool
    # These two need a budget.
    tokens_drawn: int | None  # Without the padding, and with each repeat.
    epochs: float | None


def share_out(
    summaries: Mapping[str, Summary], weights: Mapping[str, float], budget: int | None
) -> dict[str, Share]:
    """`budget` counts every position of every row, as the trainer's --tokens does."""
    shares = {}
    for name, summary in summaries.items():
        train, share = summary.splits["train"], weights[name] / sum(weights.values())
        layout = next(cost for cost in train.layouts if cost.recipe)
        drawn = epochs = None
        if budget and layout.rows:
            epochs = share * budget / (layout.tokens + layout.padding)
            drawn = round(share * budget * (1 - layout.padding_rate))
        shares[name] = Share(
            weights[name], share, train.tokens, layout.rows, layout.rows_estimated, drawn, epochs
        )
    return shares


def warn_of_repeats(shares: Mapping[str, Share]) -> None:
    for name, each in shares.items():
        if not each.rows:
            log.warning("%s is too short to fill one row, so it cannot be trained on.", name)
        elif each.epochs and each.epochs > _MOST_EPOCHS:
            log.warning(
                "%s would be read %s times, and past %d a model gains little. Lower its weight, "
                "add to it, or train on fewer tokens.",
                *(name, f"{each.epochs:,.2f}", _MOST_EPOCHS),
            )

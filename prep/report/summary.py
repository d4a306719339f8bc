"""The figures of `prep inspect`. None of them needs the tokens."""

from dataclasses import asdict, dataclass
from typing import Any

from prep.dataset import Dataset, Split
from prep.dataset.manifest import RecordCounts, TokenizerInfo
from prep.dataset.packing import PackSettings
from prep.report.changes import Changes, find_changes
from prep.report.layouts import LayoutCost, compare_layouts
from prep.report.lengths import Lengths, count_longer, describe_lengths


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
    changes: Changes | None

    @property
    def masked(self) -> bool:
        return self.splits["train"].learned_tokens is not None

    def as_table(self) -> dict[str, Any]:
        return asdict(self)


def summarize(dataset: Dataset, seq_len: int | None, global_batch: int | None) -> Summary:
    manifest = dataset.manifest
    seq_len = seq_len or PackSettings.recorded(manifest.pack).seq_len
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
        splits={name: _summarize_split(dataset[name], seq_len, global_batch) for name in dataset},
        changes=find_changes(dataset),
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

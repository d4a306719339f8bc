"""What a run on conversations must not do: mix templates, or learn answers without questions."""

from collections.abc import Sequence

from prep.core.errors import UsageError
from prep.dataset import Dataset, Rows
from prep.dataset.packing.whole_answers import TOO_LONG
from trainer.config import Settings
from trainer.run.datasets import DatasetRef, causal_rows
from trainer.run.tokenizer import chat_template

_ROW_STEP = 64


def seq_len_needed(dataset: Dataset) -> int:
    """The shortest rows that cut no more of its conversations than its recipe's rows do."""
    return int(
        min(dataset.manifest.pack["seq_len"], -(-_longest(dataset) // _ROW_STEP) * _ROW_STEP)
    )


def check_new_data(datasets: Sequence[DatasetRef], settings: Settings) -> None:
    """For the datasets that a run starts on, or switches to."""
    chats = _chats(datasets, settings)
    for ref, rows in chats:
        dataset, (first, its_rows) = rows.split.dataset, chats[0]
        templates = (chat_template(r.split.dataset.tokenizer_path) for r in (rows, its_rows))
        if len(set(templates)) > 1:
            raise UsageError(
                f"{ref} has another chat template than {first}, and a model is saved with only "
                "one. Build both with the same tokenizer.chat_template and [tokenizer] table."
            )
        is_old_plan = rows.split.has_plans_for(rows.pack) and TOO_LONG not in dataset.manifest.pack
        if is_old_plan and _longest(dataset) > settings.seq_len:
            raise UsageError(
                f"An earlier release built {ref}, and split its long conversations over rows, so "
                "answers would be learned without their questions. Build it again."
            )


def check_same_rows(datasets: Sequence[DatasetRef], settings: Settings) -> None:
    """For a run that an earlier release began. Stored row plans give its batches as they were."""
    for ref in datasets:
        try:
            differs = any(rows.cuts for _, rows in _chats([ref], settings))
        except UsageError:  # Its layout is concat, or it would lose too much.
            differs = True
        if differs:
            raise UsageError(
                f"This run cannot resume on the same batches. Its rows of {settings.seq_len:,} "
                f"tokens cut the conversations of {ref} in the middle, which rows no longer do. "
                "Start a new run, with --init-from to keep this one's weights."
            )


def _chats(datasets: Sequence[DatasetRef], settings: Settings) -> list[tuple[DatasetRef, Rows]]:
    refs = [ref for ref in datasets if ref.open().manifest.masked]
    return list(zip(refs, causal_rows(refs, "train", settings.pack, settings.seq_len), strict=True))


def _longest(dataset: Dataset) -> int:
    splits = [dataset[name] for name in dataset]
    return max(int(s.shard_index(n)[0].max()) for s in splits for n in range(len(s.shards)))

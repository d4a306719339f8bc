"""A summary as tables of words and figures, which the terminal and the page both show.

`describe_summary` lays them out as plain text. Its caller makes that safe to print.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict

from prep.core.columns import TOKENS
from prep.core.documents import FunnelRow
from prep.core.printable import one_line, some_of
from prep.core.tables import Table, aligned, count, funnel_table, percent, size
from prep.dataset.columns import HOW_TO_COUNT_COPIES, lacks_copies
from prep.report.repeated_lines import repeated_lines_table
from prep.report.summary import Changes, Share, Summary

ESTIMATE_NOTE = "~ is estimated from a sample across the shards. Everything else is exact."
_SHOWN_VALUES, _VALUE_CHARS = 4, 40


def describe_summary(summary: Summary) -> str:
    tokenizer = summary.tokenizer
    parts = [
        f"{one_line(summary.name)}, version {summary.version}\n"
        f"{tokenizer.name}: {tokenizer.vocab_size:,} ids in {summary.dtype}, "
        f"{markers(summary)}",
        aligned(splits_table(summary)),
        aligned(lengths_table(summary)),
        aligned(numbers_table(summary)),
        values_lines(summary),
        aligned(records_table(summary)),
        aligned(funnel_table(summary.records.funnel)),
        aligned(benchmarks_table(summary.records.funnel)),
        aligned(repeated_lines_table(summary.repeated_lines)),
    ]
    if lacks_copies(summary.records, summary.columns):
        parts.append(HOW_TO_COUNT_COPIES)
    if summary.skipped_files:
        parts.append(f"Skipped as damaged: {some_of(summary.skipped_files)}")
    parts += [aligned(layouts_table(summary)), too_long_note(summary)]
    if summary.changes:
        lines = change_lines(summary.changes)
        width = max(len(what) for what, _ in lines)
        parts.append(
            f"Since version {summary.changes.previous}\n"
            + "\n".join(f"{what:{width}}  {how}" for what, how in lines)
        )
    if has_estimates(summary):
        parts.append(ESTIMATE_NOTE)
    return "\n\n".join(filter(None, parts))


def number(value: float) -> str:
    """Whole numbers in full, and others to four digits."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value + 0:.4g}"


def splits_table(summary: Summary) -> Table:
    head = ["Split", "documents", "tokens", "shards", "text", "bytes/token", "unknown"]
    head += ["learned"] if summary.masked else []
    rows = [
        [
            name,
            count(split.documents),
            count(split.tokens),
            count(split.shards),
            size(split.text_bytes),
            "-" if split.bytes_per_token is None else f"{split.bytes_per_token:.2f}",
            "-" if split.unknown_rate is None else percent(split.unknown_rate),
            "-" if split.learned_rate is None else percent(split.learned_rate),
        ][: len(head)]
        for name, split in summary.splits.items()
    ]
    return Table(head, rows)


def lengths_table(summary: Summary) -> Table:
    columns = ["min", "p10", "p25", "p50", "p75", "p90", "p99", "max"]
    rows = [
        [name, f"{lengths.mean:,.1f}"]
        + [count(asdict(lengths)[column], lengths.estimated) for column in columns]
        for name, split in summary.splits.items()
        if (lengths := split.lengths)
    ]
    return Table(["Length", "mean", *columns], rows)


def numbers_table(summary: Summary) -> Table:
    """The columns of numbers or times, but for `tokens`, which has a table of its own."""
    keys = ["min", "p1", "p10", "p25", "p50", "p75", "p90", "p99", "max"]

    def cell(value: float | str | None, estimated: bool) -> str:
        if value is None:
            return "-"
        return "~" * estimated + (
            value.partition("T")[0] if isinstance(value, str) else number(value)
        )

    rows = [
        [one_line(name), *(cell(column[key], column["estimated"]) for key in ("nulls", *keys))]
        for name, column in summary.columns.items()
        if "min" in column and name != TOKENS
    ]
    return Table(["Column", "nulls", *keys], rows)


def values_lines(summary: Summary) -> str:
    """The commonest values of the other columns."""
    columns = summary.columns.items()
    counted = {one_line(n): each for n, each in columns if each.get("commonest") is not None}
    lines = []
    for name, column in counted.items():
        estimated, commonest = column["estimated"], column["commonest"]
        parts = [
            f"{_value(each['value'])} {percent(each['share'], estimated)}"
            for each in commonest[:_SHOWN_VALUES]
        ]
        if len(commonest) > _SHOWN_VALUES and commonest[0]["documents"] == 1:
            where = " in a sample" * estimated
            parts = [f"all different{where}, such as {_value(commonest[0]['value'])}"]
        parts += [f"{count(column['nulls'], estimated)} null"] * bool(column["nulls"])
        lines.append(f"{name:{max(map(len, counted))}}  {', '.join(parts)}")
    return "\n".join(["Commonest values", *lines]) if lines else ""


def _value(value: str | bool) -> str:
    is_long = isinstance(value, str) and len(value) > _VALUE_CHARS
    return json.dumps(f"{value!s:.{_VALUE_CHARS}}…" if is_long else value, ensure_ascii=False)


def records_table(summary: Summary) -> Table:
    records = summary.records
    dropped = sorted(records.dropped.items(), key=lambda item: -item[1])
    counts = [("read", records.read), ("kept", records.kept)]
    counts += [("kept after repair", records.repaired)] if records.repaired else []
    if records.funnel:  # Which has the reasons.
        counts.append(("dropped", records.read - records.kept))
    else:
        counts += [(f"dropped: {reason}", number) for reason, number in dropped if number]
    rows = [[label, count(n), percent(n / max(1, records.read))] for label, n in counts]
    return Table(["Records", "count", "share"], rows)


def benchmarks_table(funnel: Sequence[FunnelRow]) -> Table:
    rows = []
    for stage in funnel:
        for name, items in stage.get("benchmarks", {}).items():
            dropped = stage["dropped"].get(f"{stage['step']}.{name}")
            hits = dropped["documents"] if dropped else 0
            rows.append([name, *map(count, [items["items"], items["too_short"], hits])])
    return Table(["Benchmark", "items", "too short to match", "documents dropped"], rows)


def layouts_table(summary: Summary) -> Table:
    head = [f"Train in rows of {summary.seq_len:,}", "rows", "padding", "lost tokens", "lost"]
    head += [f"batches of {summary.global_batch:,}"] if summary.global_batch else []
    rows = [
        [
            cost.name + " (recipe)" * cost.recipe,
            count(cost.rows, cost.rows_estimated),
            percent(cost.padding_rate, cost.estimated),
            count(cost.lost_tokens, cost.loss_estimated),
            percent(cost.lost_rate, cost.loss_estimated),
            count(cost.batches_per_epoch or 0, cost.rows_estimated),
        ][: len(head)]
        for cost in summary.splits["train"].layouts
    ]
    return Table(head, rows)


def too_long_note(summary: Summary) -> str:
    """For conversations, whose later turns lose their context if they are cut."""
    train = summary.splits["train"]
    if train.too_long is None or train.lengths is None:
        return ""
    estimated = train.lengths.estimated
    return (
        f"Conversations longer than a row: {count(train.too_long, estimated)} of "
        f"{train.documents:,} ({percent(train.too_long / train.documents, estimated)})"
    )


def change_lines(changes: Changes) -> list[tuple[str, str]]:
    """What changed, and how."""
    lines = [
        (
            name,
            f"{split.documents:+,} documents, {split.tokens:+,} tokens; "
            f"shards: {split.shards_added:,} added, {split.shards_removed:,} removed"
            if any(asdict(split).values())
            else "the same tokens",
        )
        for name, split in changes.splits.items()
    ]
    lines += [(f"dropped: {reason}", f"{number:+,}") for reason, number in changes.dropped.items()]
    files = {"files added": changes.files_added, "files removed": changes.files_removed}
    lines += [(label, some_of(names)) for label, names in files.items() if names]
    return lines + [
        (key, f"{json.dumps(before)} -> {json.dumps(now)}")
        for key, (before, now) in changes.settings.items()
    ]


def shares_table(shares: Mapping[str, Share], budget: int | None) -> Table:
    head = ["Source", "weight", "share", "tokens", "rows"]
    head += [f"tokens of {budget:,}", "epochs"] if budget else []
    rows = [
        [
            *(name, f"{each.weight:g}", percent(each.share), count(each.tokens)),
            count(each.rows, each.rows_estimated),
            "-" if each.tokens_drawn is None else count(each.tokens_drawn),
            "-" if each.epochs is None else f"{each.epochs:,.2f}",
        ][: len(head)]
        for name, each in shares.items()
    ]
    return Table(head, rows)


def has_estimates(summary: Summary) -> bool:
    lengths = (split.lengths for split in summary.splits.values())
    figures = (*lengths, *summary.splits["train"].layouts)
    columns = summary.columns.values()
    return any(item and item.estimated for item in figures) or any(c["estimated"] for c in columns)


def markers(summary: Summary) -> str:
    if summary.masked:
        return "with the markers of its chat template"
    tokenizer = summary.tokenizer
    parts = [f"BOS {tokenizer.bos_id} before"] if tokenizer.bos_id is not None else []
    parts += [f"EOS {tokenizer.eos_id} after"] if tokenizer.appends_eos else []
    each = "each input and target" if summary.pairs else "each document"
    return f"{' and '.join(parts)} {each}" if parts else "no BOS or EOS"

"""Summaries, documents and rows as plain text. The caller makes it safe to print."""

from prep.core.printable import one_line, some_of
from prep.report import tables
from prep.report.dropped import Dropped
from prep.report.passages import MaskedPassage, Passage, Row
from prep.report.summary import Summary

_SHOWN_CHARS = 400


def describe_summary(summary: Summary) -> str:
    tokenizer = summary.tokenizer
    parts = [
        f"{one_line(summary.name)}, version {summary.version}\n"
        f"{tokenizer.name}: {tokenizer.vocab_size:,} ids in {summary.dtype}, "
        f"{tables.markers(summary)}",
        aligned(tables.splits_table(summary)),
        aligned(tables.lengths_table(summary)),
        aligned(tables.records_table(summary)),
        aligned(tables.funnel_table(summary.records.funnel)),
        aligned(tables.benchmarks_table(summary.records.funnel)),
    ]
    if summary.skipped_files:
        parts.append(f"Skipped as damaged: {some_of(summary.skipped_files)}")
    parts += [aligned(tables.layouts_table(summary)), tables.too_long_note(summary)]
    if summary.changes:
        lines = tables.change_lines(summary.changes)
        width = max(len(what) for what, _ in lines)
        parts.append(
            f"Since version {summary.changes.previous}\n"
            + "\n".join(f"{what:{width}}  {how}" for what, how in lines)
        )
    if tables.has_estimates(summary):
        parts.append(tables.ESTIMATE_NOTE)
    return "\n\n".join(filter(None, parts))


def describe_passage(passage: Passage, split: str) -> str:
    size, text = f"{len(passage.ids):,} tokens", passage.text
    if isinstance(passage, MaskedPassage):
        size += f", {sum(passage.learned):,} of them ⟦learned⟧"
        for start, stop in reversed(passage.learned_text):
            text = f"{text[:start]}⟦{text[start:stop]}⟧{text[stop:]}"
    target = "" if passage.target is None else f"\n--- target\n{passage.target}"
    return f"--- {split} document {passage.document}: {passage.origin} ({size})\n{text}{target}"


def describe_row(row: Row, split: str) -> str:
    tokens = sum(len(passage.ids) for passage in row.documents)
    title = f"{split} row {row.row} ({row.layout}): {tokens:,} tokens, {row.padding:,} of padding"
    return "\n\n".join([title, *(describe_passage(passage, split) for passage in row.documents)])


def describe_dropped(dropped: Dropped, source: str | None) -> str:
    title = f"--- {dropped.reason}{of_source(source)}: {dropped.origin}"
    lines = [one_line(title), _start_of(dropped.text)]
    if kept := dropped.kept:
        where = f"{kept.source}@{kept.version}" if kept.source else None
        title = f"+++ kept in {where}"
        if kept.origin:
            title = f"+++ kept as {kept.split} document {kept.document}{of_source(where)}"
            title += f": {kept.origin}"
        lines += [one_line(title), _start_of(kept.text)]
    return "\n".join(filter(None, lines))


def of_source(name: str | None) -> str:
    return f" in {name}" if name else ""


def _start_of(text: str | None) -> str | None:
    if text is None or len(text) <= _SHOWN_CHARS:
        return text
    return f"{text[:_SHOWN_CHARS]} [{len(text) - _SHOWN_CHARS:,} more characters]"


def aligned(table: tables.Table) -> str:
    if not table.rows:
        return ""
    lines = [table.head, *table.rows]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join(
        "  ".join([label.ljust(first), *map(str.rjust, cells, widths)]).rstrip()
        for label, *cells in lines
    )

"""Tables of words and figures, and the funnel as one."""

from collections.abc import Sequence
from dataclasses import dataclass

from prep.core.documents import FunnelRow

# What a funnel's first row leaves, if it drops any. Those are the bad and the empty records, and
# without `clean.steps` also the ones that the plain keys of [clean] dropped.
USABLE = "usable"


@dataclass(frozen=True)
class Table:
    head: list[str]
    rows: list[list[str]]


def aligned(table: Table) -> str:
    if not table.rows:
        return ""
    lines = [table.head, *table.rows]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join(
        "  ".join([label.ljust(first), *map(str.rjust, cells, widths)]).rstrip()
        for label, *cells in lines
    )


def funnel_table(funnel: Sequence[FunnelRow]) -> Table:
    """What is left after each step. The lines under a step say where the rest went."""
    rows, before = [], 0
    total = max(1, funnel[0]["bytes"]) if funnel else 1
    for stage in funnel:
        left = stage["bytes"]
        step = stage["step"]
        if stage is funnel[0] and stage["dropped"]:
            read = stage["documents"] + sum(each["documents"] for each in stage["dropped"].values())
            rows.append([step, count(read), "", ""])
            step = USABLE
        rows.append([step, count(stage["documents"]), size(left), percent(left / total)])
        dropped = sorted(stage["dropped"].items(), key=lambda item: -item[1]["documents"])
        for reason, amount in dropped:
            rule = reason.removeprefix(f"{stage['step']}.")
            rule = "no match" if reason == "where" else rule
            rows.append([f"  {rule}", f"{-amount['documents']:,}", _change(-amount["bytes"]), ""])
            before -= amount["bytes"]
        if stage is not funnel[0] and left != before:
            how = "lines cut" if step == "paragraphs" else "rewritten"
            rows.append([f"  {how}", "", _change(left - before), ""])
        before = left
    return Table(["Left after", "documents", "text", "share"], rows)


def _change(number: int) -> str:
    return f"{'-' if number < 0 else '+'}{size(abs(number))}" if number else ""


def count(number: int, estimated: bool = False) -> str:
    return f"{'~' * estimated}{number:,}"


def percent(share: float, estimated: bool = False) -> str:
    """Shows 0% and 100% only when they are exact."""
    if 0 < share < 0.0001:
        figure = "<0.01%"
    elif 0.999 < share < 1:
        figure = ">99.9%"
    else:
        figure = f"{share:.{0 if share in (0, 1) else 2 if share < 0.01 else 1}%}"
    return "~" * estimated + figure


def size(number: int) -> str:
    power = min(4, (len(str(number)) - 1) // 3)
    return f"{number / 1000**power:,.{int(power > 0)}f} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"

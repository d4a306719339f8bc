"""Results as a table of aligned text."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from prep.core.printable import one_line

Result = dict[str, Any]

# By the key in a result: the column's heading, and how to write a value.
_COLUMNS: Mapping[str, tuple[str, Callable[[Any], str]]] = {
    "run": ("run", one_line),
    "dataset": ("dataset", one_line),
    "on": ("on", one_line),
    "bits_per_byte": ("bits/byte", "{:.4f}".format),
    "accuracy": ("accuracy", "{:.1%}".format),
    "difference": ("difference", "{:+.4f}".format),
    "interval": ("95% interval", "{0[0]:+.4f} to {0[1]:+.4f}".format),
    "verdict": ("verdict", str),
}


def format_table(results: Sequence[Result]) -> str:
    columns = []
    for key, (heading, write) in _COLUMNS.items():
        values = [result.get(key) for result in results]
        if any(value is not None for value in values):
            cells = [heading, *("" if value is None else write(value) for value in values)]
            align = str.ljust if any(isinstance(value, str) for value in values) else str.rjust
            columns.append([align(cell, max(map(len, cells))) for cell in cells])
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))

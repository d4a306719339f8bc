"""Raw text in, memory-mapped token shards out.

The names in `__all__` are the public interface. Every module below this package is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from prep.errors import DataError, ShardmillError, TryLater, UsageError

if TYPE_CHECKING:
    from prep.builder.api import build
    from prep.curate.function import Drop
    from prep.dataset import (
        Batches,
        Dataset,
        EncoderDecoderRows,
        Mix,
        Rows,
        Split,
        each_row_once,
        open_dataset,
    )

__all__ = [
    "Batches",
    "DataError",
    "Dataset",
    "Drop",
    "EncoderDecoderRows",
    "Mix",
    "Rows",
    "ShardmillError",
    "Split",
    "TryLater",
    "UsageError",
    "build",
    "each_row_once",
    "open_dataset",
]


_HOMES = {"build": "prep.builder.api", "Drop": "prep.curate.function"}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that a machine that only reads shards needs only NumPy, and the
    # command can set the process up before NumPy loads.
    if name in __all__:
        return getattr(import_module(_HOMES.get(name, "prep.dataset")), name)
    if name == "dataset":
        return import_module("prep.dataset")
    raise AttributeError(f"module 'prep' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

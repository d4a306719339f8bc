"""Raw text in, memory-mapped token shards out.

The names in `__all__` are the public interface. Every module below this package is private.
"""

from prep.dataset import (
    Batches,
    Dataset,
    EncoderDecoderRows,
    Rows,
    Split,
    each_row_once,
    open_dataset,
)
from prep.errors import DataError, ShardmillError, TryLater, UsageError

__all__ = [
    "Batches",
    "DataError",
    "Dataset",
    "EncoderDecoderRows",
    "Rows",
    "ShardmillError",
    "Split",
    "TryLater",
    "UsageError",
    "each_row_once",
    "open_dataset",
]

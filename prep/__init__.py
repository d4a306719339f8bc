"""Raw text in, memory-mapped token shards out.

The names in `__all__` are the public interface. Every module below this package is private.
"""

from prep.dataset import Dataset, Split, open_dataset
from prep.errors import DataError, ShardmillError, TryLater, UsageError

__all__ = [
    "DataError",
    "Dataset",
    "ShardmillError",
    "Split",
    "TryLater",
    "UsageError",
    "open_dataset",
]

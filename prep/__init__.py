"""Raw text in, memory-mapped token shards out.

The names in `__all__` are the public interface. Every module below this package is private.
"""

from typing import TYPE_CHECKING

from prep import dataset
from prep.core.errors import DataError, ShardmillError, TryLater, UsageError
from prep.core.lazy import lazy_names

if TYPE_CHECKING:
    from prep.builder.api import build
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
    from prep.steps.function import Drop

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


# So that a machine that only reads shards needs only NumPy.
__getattr__, __dir__ = lazy_names(
    globals(),
    {
        "prep.builder.api": ["build"],
        "prep.steps.function": ["Drop"],
        "prep.dataset": [name for name in __all__ if name in dataset.__all__],
    },
)

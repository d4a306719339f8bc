"""The on-disk format, its reader, and batches of its rows. Needs only NumPy."""

from typing import TYPE_CHECKING

from prep.core.lazy import lazy_names

if TYPE_CHECKING:
    from prep.dataset.batches import Batches, each_row_once
    from prep.dataset.opening import Mix, open_dataset
    from prep.dataset.reader import Dataset, EncoderDecoderRows, Rows, Split

__all__ = [
    "Batches",
    "Dataset",
    "EncoderDecoderRows",
    "Mix",
    "Rows",
    "Split",
    "each_row_once",
    "open_dataset",
]

# So that a build, which needs only the format, does not wait for the reader.
__getattr__, __dir__ = lazy_names(
    globals(),
    {
        "prep.dataset.batches": ["Batches", "each_row_once"],
        "prep.dataset.opening": ["Mix", "open_dataset"],
        "prep.dataset.reader": ["Dataset", "EncoderDecoderRows", "Rows", "Split"],
    },
)

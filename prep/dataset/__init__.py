"""The on-disk format, its reader, and batches of its rows. Needs only NumPy."""

from prep.dataset.batches import Batches, each_row_once
from prep.dataset.mix import Mix
from prep.dataset.opening import open_dataset
from prep.dataset.reader import Dataset, EncoderDecoderRows, Origin, Rows, Split

__all__ = [
    "Batches",
    "Dataset",
    "EncoderDecoderRows",
    "Mix",
    "Origin",
    "Rows",
    "Split",
    "each_row_once",
    "open_dataset",
]

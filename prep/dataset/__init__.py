"""The on-disk format and its reader. Needs only NumPy."""

from prep.dataset.reader import Dataset, Origin, Split, open_dataset

__all__ = ["Dataset", "Origin", "Split", "open_dataset"]

"""Rows of different lengths in one buffer, as Arrow holds strings and lists."""

import io
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")
Mask = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class Ragged:
    """Row `n` is `values[offsets[n] : offsets[n + 1]]`. The rows cover all of `values`."""

    values: NDArray[Any]
    offsets: NDArray[np.int64]

    @classmethod
    def from_lengths(cls, values: NDArray[Any], lengths: NDArray[Any]) -> Self:
        offsets = np.zeros(len(lengths) + 1, np.int64)
        np.cumsum(lengths, out=offsets[1:])
        return cls(values, offsets)

    @classmethod
    def from_rows(cls, rows: Sequence[NDArray[Any]]) -> Self:
        values = np.concatenate([np.empty(0, np.int32), *rows], dtype=np.int32, casting="unsafe")
        return cls.from_lengths(values, lengths_of(rows))

    @classmethod
    def gathered(cls, values: NDArray[Any], starts: NDArray[Any], lengths: NDArray[Any]) -> Self:
        """One or more rows from anywhere in `values`. A run of neighbours is copied in one go."""
        stops = starts + lengths
        apart = starts[1:] != stops[:-1]
        runs = map(slice, starts[np.r_[True, apart]].tolist(), stops[np.r_[apart, True]].tolist())
        return cls.from_lengths(np.concatenate(list(map(values.__getitem__, runs))), lengths)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        values = np.concatenate([part.values for part in parts])
        return cls.from_lengths(values, np.concatenate([part.lengths for part in parts]))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: int) -> bytes:
        return self.values[self.offsets[row] : self.offsets[row + 1]].tobytes()

    @cached_property
    def lengths(self) -> NDArray[np.int64]:
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def are_long(self) -> bool:
        """Whether a Python call for each row is cheaper than one more pass over all the values."""
        return len(self.values) > 500 * len(self)

    def astype(self, dtype: Any) -> "Ragged":
        return Ragged(self.values.astype(dtype, copy=False), self.offsets)

    def select(self, keep: Mask) -> Self:
        """The rows where `keep` is true. Each run of neighbours is copied in one go."""
        if keep.all():
            return self
        return self.from_lengths(np.concatenate(self._runs(keep)), self.lengths[keep])

    def take(self, rows: NDArray[Any]) -> Self:
        """The numbered rows, in that order."""
        starts = self.offsets[rows]
        return self.gathered(self.values, starts, self.offsets[rows + 1] - starts)

    def view(self, rows: slice) -> Self:
        """Neighbouring rows, as a view."""
        start, stop, _ = rows.indices(len(self))
        offsets = self.offsets[start : stop + 1]
        return type(self)(self.values[offsets[0] : offsets[-1]], offsets - offsets[0])

    def replace(self, rows: NDArray[np.intp], new: "Ragged") -> Self:
        """With the rows of `new` in place of the numbered ones, which must be in order."""
        if not len(rows):
            return self
        borders = np.stack([self.offsets[rows], self.offsets[rows + 1]], axis=1).ravel()
        runs = _split(self.values, borders)
        runs[1::2] = _split(new.astype(self.values.dtype).values, new.offsets[1:-1])
        lengths = self.lengths.copy()
        lengths[rows] = new.lengths
        return self.from_lengths(np.concatenate(runs), lengths)

    def wrapped(
        self, prefix: Sequence[int], suffix: Sequence[int], dtype: Any, keep: Mask
    ) -> "Ragged":
        """The rows where `keep` is true, each between `prefix` and `suffix`, as `dtype`."""
        lengths = self.lengths[keep] + len(prefix) + len(suffix)
        result = Ragged.from_lengths(np.empty(lengths.sum(), dtype), lengths)
        values, starts, stops = result.values, result.offsets[:-1], result.offsets[1:]
        if self.are_long:
            before, after = np.array(prefix, dtype), np.array(suffix, dtype)
            rows = compress(_split(self.values, self.offsets[1:-1]), keep.tolist())
            pieces = [piece for row in rows for piece in (before, row, after)]
            np.concatenate([before[:0], *pieces], out=values, casting="unsafe")
            return result
        unmarked = np.ones(len(values), bool)
        for firsts, markers in (starts, prefix), (stops - len(suffix), suffix):
            for shift, marker in enumerate(markers):
                values[firsts + shift], unmarked[firsts + shift] = marker, False
        values[unmarked] = np.concatenate(self._runs(keep), dtype=dtype, casting="unsafe")
        return result

    def _runs(self, keep: Mask) -> list[NDArray[Any]]:
        """The values of each run of neighbouring rows that are kept, after an empty one."""
        edges = self.offsets.take(np.flatnonzero(np.diff(keep, prepend=False, append=False)))
        slices = map(slice, [0, *edges[::2].tolist()], [0, *edges[1::2].tolist()])
        return list(map(self.values.__getitem__, slices))


class Texts(Ragged):
    """Rows of UTF-8, which read like a list of `bytes`."""

    @classmethod
    def of(cls, texts: Iterable[bytes]) -> "Texts":
        if isinstance(texts, Texts):
            return texts
        texts = list(texts)
        return cls.from_lengths(np.frombuffer(b"".join(texts), np.uint8), lengths_of(texts))

    @classmethod
    def from_arrow(cls, array: Any) -> "Texts":
        """A view of a `binary` or `large_binary` array."""
        _, offsets, values = array.buffers()
        width = np.int64 if str(array.type) == "large_binary" else np.int32
        offsets = np.frombuffer(offsets, width, array.offset + len(array) + 1)[array.offset :]
        values = np.frombuffer(values or b"", np.uint8)[offsets[0] : offsets[-1]]
        return cls(values, np.subtract(offsets, offsets[0], dtype=np.int64))

    def __iter__(self) -> Iterator[bytes]:
        if self.are_long:
            return map(bytes, self.buffers())
        return map(io.BytesIO(self.values.data).read, self.lengths.data)

    def buffers(self) -> Iterator[bytes | memoryview]:
        """For a caller that needs no `bytes`: long rows are then not copied."""
        if not self.are_long:
            return iter(self)
        offsets = self.offsets.tolist()
        return map(self.values.data.__getitem__, map(slice, offsets, offsets[1:]))


TextList = Texts | list[bytes]


def _split(values: NDArray[Any], borders: NDArray[np.int64]) -> list[NDArray[Any]]:
    """`np.split`, which takes ten times as long for each piece."""
    places = borders.tolist()
    return list(map(values.__getitem__, map(slice, [0, *places], [*places, None])))


def lengths_of(items: Sequence[Sized]) -> NDArray[np.int64]:
    return np.fromiter(map(len, items), np.int64, len(items))


def gather(items: Iterable[T], least: int, size_of: Callable[[T], int]) -> Iterator[list[T]]:
    """Lists of neighbours, each but the last with a size of at least `least`."""
    gathered, size = [], 0
    for item in items:
        gathered.append(item)
        if (size := size + size_of(item)) >= least:
            yield gathered
            gathered, size = [], 0
    if gathered:
        yield gathered

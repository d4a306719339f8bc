"""Results that are slow to compute, kept on disk for the next command. Any may be deleted."""

import contextlib
import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from prep.core.files import write_atomically
from trainer.run.folder import translate_write_errors

_METHOD = 1  # Raise it when the scores or the search for seen text change.


def read_array(folder: Path, key: Sequence[object]) -> NDArray[Any] | None:
    """None if it is missing or damaged."""
    with contextlib.suppress(OSError, ValueError, EOFError):
        array: NDArray[Any] = np.load(_path(folder, key))
        return array
    return None


def kept_array(
    folder: Path, key: Sequence[object], compute: Callable[[], NDArray[Any]]
) -> NDArray[Any]:
    if (array := read_array(folder, key)) is None:
        array, buffer = compute(), io.BytesIO()
        np.save(buffer, array)
        with translate_write_errors(folder):
            write_atomically(_path(folder, key), buffer.getvalue())
    return array


def _path(folder: Path, key: Sequence[object]) -> Path:
    name = " ".join(map(str, [_METHOD, *key]))
    return folder / f"{xxhash.xxh3_64_hexdigest(name.encode())}.npy"

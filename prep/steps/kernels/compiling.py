"""How kernels are compiled."""

import logging
import pickle
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import event
from numba.extending import register_jitable
from numpy.typing import NDArray

from prep.core.ragged import Texts
from prep.steps.kernels import cache_folder

log = logging.getLogger(__name__)

Function = TypeVar("Function", bound=Callable[..., Any])
Text = NDArray[np.uint8]  # Valid UTF-8.
Offsets = NDArray[np.int64]
Record = Any  # A row of a structured array. In a kernel, its fields are attributes.
Records = Any

# Without numba's runtime, passing an array costs no reference counting, and nothing can allocate.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def compiled(function: Function) -> Function:
    """For a function that only kernels call."""
    return cast(Function, register_jitable(**_OPTIONS)(function))


def inlined(function: Function) -> Function:
    """Like `compiled`, for a small function that runs for every character or word."""
    return cast(Function, register_jitable(forceinline=True, **_OPTIONS)(function))


class Kernel:
    """Makes `function(values, offsets, ...)` callable from Python as `function(texts, ...)`."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        self._folder = cache_folder()
        self._dispatcher = _dispatcher(function, self._folder)

    def __call__(self, texts: Texts, *arguments: object) -> None:
        arguments = (read_only(texts.values), read_only(texts.offsets), *arguments)
        if not self._dispatcher.signatures:
            self._compile(tuple(map(numba.typeof, arguments)))
        self._dispatcher(*arguments)

    def _compile(self, signature: tuple[object, ...]) -> None:
        with event.install_listener("numba:compile", _Notice()):
            try:
                self._dispatcher.compile(signature)
            except (OSError, EOFError, pickle.UnpicklingError):  # A full disk, or a cut file.
                if self._folder:
                    shutil.rmtree(self._folder, ignore_errors=True)
                self._dispatcher = _dispatcher(self._function, None)
                self._dispatcher.compile(signature)


class _Notice(event.Listener):  # type: ignore[misc]
    """numba calls this when it compiles, and not when it loads from the cache."""

    given = False

    def on_start(self, _: object) -> None:
        if not _Notice.given:
            log.info("Compiling the text filters. Later builds skip this.")
        _Notice.given = True

    def on_end(self, _: object) -> None:
        pass


def read_only(array: NDArray[Any]) -> NDArray[Any]:
    """numba would compile a second time for a writable array."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


def _dispatcher(function: Callable[..., None], folder: Path | None) -> Any:
    # numba has one setting for the whole process, and reads it when a function is decorated.
    usual, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
    try:
        return numba.njit(cache=folder is not None, nogil=True, **_OPTIONS)(function)
    finally:
        numba.config.CACHE_DIR = usual

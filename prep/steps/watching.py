"""Finds the files that a user's function depends on, so that changing one builds again.

Python reports every file that it opens and every folder that it lists to an audit hook, and that
covers imports. Compiled libraries open files unseen, so `named_in` also finds those that the code
spells out. Installed libraries, the user's cache and the function's own output are left out.
"""

import functools
import hashlib
import importlib.util
import os
import re
import stat
import sys
import sysconfig
import threading
import traceback
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any
from urllib.parse import unquote, urlsplit

import numpy as np

from prep.core.user_cache import cache_path
from prep.sources import local
from prep.steps import step_file

ABSENT = ""  # The digest of a path where there is nothing to read.
_LARGE_BYTES = 10_000_000
_MOST_JOINS = 3  # In a path such as HERE / "models" / "en" / "lid.bin".
_INSTALLED = re.compile(r"/(site|dist)-packages/")
_READS = frozenset(["open", "sqlite3.connect"])
_LISTS = frozenset(["os.listdir", "os.scandir"])
_WRITES = frozenset(["os.rename", "os.remove", "os.mkdir"])
_EVENTS = _READS | _LISTS | _WRITES

_PACKAGE = f"{Path(__file__).parents[1]}/"

_watchers: dict[threading.Thread, "Watcher"] = {}  # The threads that are in a user's function.


class Watcher:
    """What one function has read in this process. It may keep any of that in memory."""

    def __init__(self, file: str, sent: Collection[str]) -> None:
        """`sent` are the files whose source travels with the function in `file`."""
        self.seen: dict[str, str] = {}  # Paths as it gave them, with their digests at that time.
        self._folder, self._ignored = os.path.dirname(file), set(sent)
        self._modules: dict[str, ModuleType] = {}
        self.older_threads, self.first_cwd = set(threading.enumerate()), os.getcwd()
        cache = cache_path("")
        roots = [*_library_folders(), "/proc/", "/sys/", "/dev/"]
        roots += [f"{cache.parent}/"] if cache else []
        self._unwatched = tuple(root for root in roots if not file.startswith(root))

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around the user's code, which gets its own copies of the user's modules.

        A copy that was imported earlier would open no file, and may be older than its file.
        """
        _install_hook()
        hidden, writes_bytecode = _take_user_modules(), sys.dont_write_bytecode
        sys.modules.update(self._modules)
        sys.path.append(self._folder)
        # Python would take a module that is edited within a second for its cached bytecode.
        sys.dont_write_bytecode = True
        _watchers[threading.current_thread()] = self
        try:
            yield
        finally:
            del _watchers[threading.current_thread()]
            sys.dont_write_bytecode = writes_bytecode
            with suppress(ValueError):
                del sys.path[~sys.path[::-1].index(self._folder)]
            self._modules = _take_user_modules()
            sys.modules.update(hidden)

    def named_in(self, strings: Iterable[str]) -> list[str]:
        """The files that these name from the function's folder or the current one, alone or joined.

        A joined path may also start in the folder above the function's.
        """
        names = {name for text in strings if text.strip("./") for name in (text, text.lstrip("/"))}

        def within(folders: Iterable[str]) -> set[str]:
            return {os.path.join(folder, name) for folder in folders for name in names}

        paths = within([self._folder, ""])
        last = paths | within([os.path.dirname(self._folder)])
        for _ in range(_MOST_JOINS):
            paths |= (last := within(filter(os.path.isdir, last)))
        return sorted(path for path in paths if os.path.isfile(path) and self._counts(path))

    def note(self, path: str) -> None:
        if path not in self.seen and self._counts(path):
            self.seen[path] = digest(path, self._folder)

    def note_written(self, path: str) -> None:
        """What it makes itself is no input, and nor is anything in a folder that it makes."""
        self._ignored.add(os.path.abspath(path))
        for spelling in path, os.path.abspath(path):
            self.seen.pop(spelling, None)

    def _counts(self, path: str) -> bool:
        full = os.path.abspath(path)
        is_system = f"{full}/".startswith(self._unwatched) or _INSTALLED.search(f"{full}/")
        return not is_system and self._ignored.isdisjoint([full, *map(str, Path(full).parents)])


def digest(path: str, own_folder: str) -> str:
    """Of a file's content, or of the names in a folder."""
    watcher = _watchers.pop(threading.current_thread(), None)  # Our own reading does not count.
    try:
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            # The folders beside a function include the build's own output.
            files_only = os.path.abspath(path) == own_folder
            entries = (each for each in os.scandir(path) if each.is_file() or not files_only)
            names = sorted(each.name for each in entries if not each.name.startswith((".", "__")))
            return hashlib.sha256(os.fsencode("/".join(names))).hexdigest()
        return sha256_of(path) if stat.S_ISREG(status.st_mode) else ABSENT
    except (OSError, ValueError):
        return ABSENT
    finally:
        if watcher:
            _watchers[threading.current_thread()] = watcher


def sha256_of(path: str) -> str:
    """With its write-ahead log, where SQLite keeps a database's latest changes."""
    with suppress(FileNotFoundError):
        if os.path.exists(log := f"{path}-wal") and os.path.getsize(log):
            return hashlib.sha256((_sha256_of(path) + _sha256_of(log)).encode()).hexdigest()
    return _sha256_of(path)


def _sha256_of(path: str) -> str:
    """A large file is read only if it has changed since the last time."""
    if os.path.getsize(path) >= _LARGE_BYTES:
        return step_file.sha256_of(local.describe(os.path.abspath(path)))
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_installed(module: str) -> bool:
    """Whether a top-level module is Python's or a library's, and so not the user's."""
    if module in sys.stdlib_module_names:
        return True
    with suppress(ValueError):
        spec = importlib.util.find_spec(module)
        places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
        return any(_is_library(place) for place in places if place)
    return False


@functools.cache
def _install_hook() -> None:
    sys.addaudithook(_audit)  # For good: Python cannot remove one.


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event not in _EVENTS or not _watchers or not (watcher := _watcher_of_thread()):
        return
    given = args[event == "os.rename"]
    if isinstance(given, int):  # A descriptor, which was reported when it was opened.
        return
    if event == "os.remove" and args[1] != -1:  # The name is relative to an open folder.
        return
    path = os.fsdecode(given or ".")
    if event == "sqlite3.connect" and path.startswith("file:"):
        path = unquote(urlsplit(path).path)
    if not os.path.isabs(path) and os.getcwd() != watcher.first_cwd:
        path = os.path.abspath(path)
    if event not in _LISTS and os.path.isdir(path):
        return
    if event in _WRITES or (event == "open" and args[2] & (os.O_WRONLY | os.O_CREAT)):
        watcher.note_written(path)
    elif path not in watcher.seen and not _is_for_a_library(sys._getframe(1), event):
        with suppress(ValueError):
            path = importlib.util.source_from_cache(path)
        watcher.note(path)


def _watcher_of_thread() -> Watcher | None:
    """A thread that is newer than a running function, and is none of ours, works for it."""
    if (thread := threading.current_thread()) in _watchers:
        return _watchers[thread]
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(2)))
    if any(file.startswith(_PACKAGE) for file in files):
        return None
    return next((w for w in _watchers.copy().values() if thread not in w.older_threads), None)


def _is_for_a_library(frame: FrameType | None, event: str) -> bool:
    """Whether Python is looking for modules, or a library is being imported.

    What those read depends on what the process has imported already, and not on the function.
    """
    while frame and _is_library(file := frame.f_code.co_filename):
        if frame.f_code.co_name == "<module>" or (event in _LISTS and "importlib" in file):
            return True
        frame = frame.f_back
    return False


def _take_user_modules() -> dict[str, ModuleType]:
    """Remove them from `sys.modules`. A package with compiled parts cannot be imported twice."""
    files = {
        name: file
        for name, module in sys.modules.copy().items()
        if type(module) is ModuleType
        and isinstance(file := vars(module).get("__file__"), str)
        and not _is_library(file)
    }
    staying = {name.partition(".")[0] for name, file in files.items() if not file.endswith(".py")}
    packages = {name.partition(".")[0] for name in files} - staying - {"__main__", "__mp_main__"}
    names = [name for name in list(sys.modules) if name.partition(".")[0] in packages]
    return {name: sys.modules.pop(name) for name in names if name in files or _is_bare(name)}


def _is_bare(name: str) -> bool:
    """A package with no `__init__.py`, which would still hold its modules as attributes."""
    return getattr(sys.modules[name], "__file__", "") is None


@functools.cache
def _is_library(file: str) -> bool:
    return file.startswith(("<", *_library_folders())) or bool(_INSTALLED.search(file))


@functools.cache
def _library_folders() -> tuple[str, ...]:
    """Python's own, shardmill's, and the one where its dependencies are installed."""
    return f"{sysconfig.get_path('stdlib')}/", _PACKAGE, f"{Path(np.__file__).parents[1]}/"

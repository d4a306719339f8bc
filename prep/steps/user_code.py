"""A user's function as a value: its source travels to the workers, and goes into the cache key."""

import ast
import builtins
import functools
import hashlib
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from prep.core.errors import TryLater, UsageError


@dataclass(frozen=True)
class UserCode:
    label: str  # For messages: where the recipe names it.
    file: str
    name: str
    main: bytes
    siblings: tuple[tuple[str, bytes], ...]  # The modules beside it that it imports, by name.
    watched: tuple[tuple[str, str], ...]  # Data files, and the SHA-256 of each.

    @classmethod
    def read(cls, reference: str, label: str, watch: Sequence[str], siblings: bool) -> Self:
        file, _, name = reference.rpartition(":")
        try:
            main, found = Path(file).read_bytes(), dict[str, bytes]()
            waiting = [main] if siblings else []
            while waiting:
                for module in _imported_names(waiting.pop()):
                    path = Path(file).with_name(f"{module}.py")
                    if module not in found and path != Path(file) and path.is_file():
                        found[module] = path.read_bytes()
                        waiting.append(found[module])
            watched = tuple((path, _sha256(path)) for path in watch)
        except OSError as error:
            raise UsageError(f"{label}: cannot read {error.filename}: {error.strerror}.") from None
        return cls(label, file, name, main, tuple(sorted(found.items())), watched)

    def function(self) -> Callable[[str, dict[str, Any]], Any]:
        return _load(self)

    def check_watched(self) -> None:
        """The function reads these files itself, so it may have seen others than were hashed."""
        for path, sha256 in self.watched:
            try:
                status = os.stat(path)
                if _sha256_as_of(path, status.st_size, status.st_ctime_ns) == sha256:
                    continue
            except OSError:
                pass
            _load.cache_clear()
            raise TryLater(
                f"{self.label}: {path} changed during the build, or is not the same on every node. "
                "Build again once it is."
            )


def describe_error(error: BaseException) -> str:
    """With the place in the user's code."""
    ours = os.path.dirname(__file__)
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((f for f in frames if os.path.dirname(f.filename) != ours), None)
    place = f" ({Path(frame.filename).name}, line {frame.lineno})" if frame else ""
    return f"{type(error).__name__}: {error}{place}"


@functools.lru_cache(maxsize=32)
def _load(code: UserCode) -> Callable[[str, dict[str, Any]], Any]:
    """Siblings are seen only by the user's own imports, so they can hide nothing from ours."""
    sources, loaded = dict(code.siblings), dict[str, ModuleType]()

    def run(name: str, file: str, source: bytes) -> ModuleType:
        module = loaded[name] = ModuleType(f"shardmill_function_{name}")
        module.__file__ = file
        if sources:
            vars(module)["__builtins__"] = vars(builtins) | {"__import__": import_}
        sys.modules[module.__name__] = module  # Dataclasses look their module up here.
        exec(compile(source, file, "exec"), vars(module))
        return module

    def import_(name: str, *args: Any, **kwargs: Any) -> ModuleType:
        if name not in sources:
            return builtins.__import__(name, *args, **kwargs)
        file = str(Path(code.file).with_name(f"{name}.py"))
        return loaded.get(name) or run(name, file, sources[name])

    try:
        module = run(Path(code.file).stem, code.file, code.main)
    except (Exception, SystemExit) as error:
        problem = describe_error(error)
        raise UsageError(f"{code.label}: cannot load {code.file}: {problem}") from error
    code.check_watched()
    found: Callable[..., Any] | None = getattr(module, code.name, None)
    if not callable(found):
        raise UsageError(
            f"{code.label}: {code.file} defines no function {code.name}(text, record)."
        )
    return found


def _imported_names(source: bytes) -> Iterator[str]:
    try:
        nodes = ast.walk(ast.parse(source))
    except (SyntaxError, ValueError):  # Loading it reports that, with the place.
        return
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module


def _sha256(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@functools.lru_cache(maxsize=1024)
def _sha256_as_of(path: str, size: int, changed_ns: int) -> str:
    return _sha256(path)

"""A user's function as a value: its source travels to the workers, and goes into the cache key.

So do the files that it is known to read once it has loaded. Those that it opens only when it is
called are stored with each unit that it then helps to build: see `read_later`.
"""

import ast
import builtins
import importlib
import inspect
import os
import re
import sys
import traceback
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import date, datetime, time
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, Self

import msgspec

from prep.core.errors import TryLater, UsageError
from prep.steps.watching import Watcher, digest, is_installed, sha256_of

_OPENS = re.compile(
    r"open|read_\w+|load|load_\w+|loadtxt|from_file|connect|[ir]?glob|iterdir|listdir|import_module"
)
_WRITES = re.compile(rb"""open\(.*["'][wax][bt+]*["']|write_text|\.touch\(|FileHandler|filename=""")


class _Loaded(NamedTuple):
    function: Callable[..., Any]
    watcher: Watcher


_loaded: dict[str, _Loaded] = {}  # By `UserCode.instance`.


@dataclass(frozen=True)
class UserCode:
    label: str  # For messages: where the recipe names it.
    file: str
    name: str
    main: bytes
    siblings: tuple[tuple[str, bytes], ...]  # The modules beside it that it imports, by name.
    instance: str  # Each build loads it afresh, since it may hold what it read for the last one.
    watched: tuple[tuple[str, str], ...]  # The files that the recipe lists, and their digests.
    found: tuple[tuple[str, str], ...] = ()  # The others that it names, or opens as it loads.
    parameters: str = "text, record"  # For messages.

    @classmethod
    def read(
        cls,
        reference: str,
        label: str,
        watch: Sequence[str],
        args: Iterable[str],
        parameters: str = parameters,
        load: bool = True,
    ) -> Self:
        """`args` are the strings among its arguments, which may name files.

        Without `load` none of it runs yet, and what it opens as it loads counts as read later.
        """
        file, _, name = reference.rpartition(":")
        try:
            main, siblings = Path(file).read_bytes(), dict[str, bytes]()
            waiting = [main]
            while waiting:
                for module in _imported_names(_nodes(waiting.pop())):
                    path = Path(file).with_name(f"{module}.py")
                    if module not in siblings and path != Path(file) and path.is_file():
                        siblings[module] = path.read_bytes()
                        waiting.append(siblings[module])
            watched = tuple((path, sha256_of(path)) for path in watch)
        except OSError as error:
            raise UsageError(f"{label}: cannot read {error.filename}: {error.strerror}.") from None
        sent = tuple(sorted(siblings.items()))
        code = cls(label, file, name, main, sent, uuid.uuid4().hex, watched, parameters=parameters)
        watcher = code._load().watcher if load else code._watcher()
        modules = [Path(path) for path in watcher.seen if path.endswith(".py")]
        sources = [*code._sources(), *(path.read_bytes() for path in modules if path.is_file())]
        writes = any(map(_WRITES.search, sources))
        for named in watcher.named_in([*args, *_strings(sources)]):
            if not writes or _is_binary(named):  # A text file may be its own log.
                watcher.note(named)
        listed = set(map(os.path.realpath, watch))
        found = [each for each in watcher.seen.items() if os.path.realpath(each[0]) not in listed]
        code = replace(code, found=tuple(sorted(found)))
        weakref.finalize(code, _loaded.pop, code.instance, None)
        return code

    def found_key(self) -> list[str]:
        """The digests in `found`, in an order that holds when the recipe moves."""
        files = {os.path.abspath(path): sha256 for path, sha256 in self.found}
        return [files[path] for path in sorted(files, key=lambda path: path.split("/")[::-1])]

    def check_call(
        self, where: str, given: list[str], args: Mapping[str, Any], setting: str
    ) -> None:
        """Loads the function, and raises unless it takes the `given` arguments and then `args`."""
        try:
            inspect.signature(self.function()).bind(*given, **args)
        except TypeError as error:
            raise UsageError(
                f"{where}: cannot call {self.name}({', '.join(given)}, **args): {error}. "
                f"Correct the function, or {setting}."
            ) from None
        except ValueError:  # A compiled function may have no signature.
            pass

    def function(self) -> Callable[..., Any]:
        return self._load().function

    @contextmanager
    def running(self) -> Iterator[None]:
        with self._load().watcher.running():
            yield

    def read_later(self) -> dict[str, str]:
        """The files that it has opened in this process and that its key leaves out, with digests.

        It reads the others itself too, so this checks that it saw what was hashed.
        """
        seen, known = self._load().watcher.seen.copy(), dict(self.watched + self.found)
        for path, sha256 in known.items():
            is_own = path not in seen and (path, sha256) in self.found  # It has since written it.
            if not is_own and not os.path.isdir(path) and self.digest(path) != sha256:
                raise self.changed(path)
        in_key = set(map(os.path.abspath, known))
        return {
            path: sha256 for path, sha256 in seen.items() if os.path.abspath(path) not in in_key
        }

    def digest(self, path: str) -> str:
        return digest(path, os.path.dirname(self.file))

    def changed(self, path: str) -> TryLater:
        return TryLater(
            f"{self.label}: {path} changed during the build, or is not the same on every node. "
            "Build again once it is. If the function itself changes it, keep it under ~/.cache."
        )

    def may_open_files_later(self) -> bool:
        """Whether any function in its source seems to open a file, or to import the user's code."""
        nodes = (node for source in self._sources() for node in _nodes(source))
        functions = (node for node in nodes if isinstance(node, ast.FunctionDef | ast.Lambda))
        inside = [node for function in functions for node in ast.walk(function)]
        called = (ast.unparse(node.func) for node in inside if isinstance(node, ast.Call))
        imported = {name.partition(".")[0] for name in _imported_names(inside)}
        opens = any(_OPENS.fullmatch(name.rpartition(".")[2]) for name in called)
        return opens or not all(map(is_installed, imported - dict(self.siblings).keys()))

    def may_read_field(self, field: str) -> bool:
        """False if it plainly uses its second argument only to look up other fields."""
        functions = [node for node in _nodes(self.main) if isinstance(node, ast.FunctionDef)]
        named = [each for each in functions if each.name == self.name]
        if len(named) != 1 or named[0].decorator_list or len(named[0].args.args) < 2:
            return True
        record, body = named[0].args.args[1].arg, "\n".join(map(ast.unparse, named[0].body))
        other_field = rf"(\[|\.get\()'(?!{field}')[^']*'[],)]"
        return bool(re.search(rf"\b{record}\b(?!{other_field})", body))

    def _sources(self) -> list[bytes]:
        return [self.main, *(source for _, source in self.siblings)]

    def _watcher(self) -> Watcher:
        beside = [str(Path(self.file).with_name(f"{name}.py")) for name, _ in self.siblings]
        return Watcher(self.file, [self.file, *beside])

    def _load(self) -> _Loaded:
        if self.instance not in _loaded:
            watcher = self._watcher()
            watcher.seen |= self.found
            importlib.invalidate_caches()
            with watcher.running():
                _loaded[self.instance] = _Loaded(_execute(self), watcher)
        return _loaded[self.instance]


def plain_args(args: dict[str, Any], label: str) -> Any:
    """In a form that is spelled the same way in every process."""
    try:
        kept = date, datetime, time
        return msgspec.to_builtins(args, builtin_types=kept, enc_hook=os.fspath, order="sorted")
    except TypeError:
        raise UsageError(
            f"{label}: args takes text, numbers, dates, true or false, lists and tables."
        ) from None


def describe_error(error: BaseException) -> str:
    """With the place in the user's code."""
    ours = f"{Path(__file__).parents[1]}/"
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((f for f in frames if not f.filename.startswith(ours)), None)
    place = f" ({Path(frame.filename).name}, line {frame.lineno})" if frame else ""
    return f"{type(error).__name__}: {error}{place}"


def _execute(code: UserCode) -> Callable[..., Any]:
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
    found: Callable[..., Any] | None = getattr(module, code.name, None)
    if not callable(found):
        raise UsageError(
            f"{code.label}: {code.file} defines no function {code.name}({code.parameters})."
        )
    return found


def _is_binary(path: str) -> bool:
    with suppress(OSError), open(path, "rb") as file:
        return b"\0" in file.read(4096)
    return False


def _nodes(source: bytes) -> Iterable[ast.AST]:
    try:
        return ast.walk(ast.parse(source))
    except (SyntaxError, ValueError):  # Loading it reports that, with the place.
        return ()


def _imported_names(nodes: Iterable[ast.AST]) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module


def _strings(sources: Iterable[bytes]) -> Iterator[str]:
    for node in (node for source in sources for node in _nodes(source)):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value

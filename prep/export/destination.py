"""Replaces an export's folder atomically, and refuses to if it holds any other files."""

import contextlib
import ctypes
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from prep.core.errors import TryLater, UsageError
from prep.core.files import fsync_path, lock_file
from prep.dataset.manifest import MANIFEST, MIX

FILE_LIST = ".shardmill-export.json"

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


def resolve(to: str | os.PathLike[str], dataset: Path | str) -> Path:
    """The real path of a folder that an export may replace."""
    if "://" in os.fspath(to):
        raise UsageError(f"Exports go to a disk. Export to a folder, then upload that to {to}.")
    folder = Path(os.path.realpath(to))
    if isinstance(dataset, Path) and folder.is_relative_to(dataset.resolve()):
        raise UsageError(f"{to} is in the dataset's own folder. Export to one outside it.")
    if os.path.ismount(folder) or folder == Path.cwd():
        raise UsageError(
            f"An export replaces its whole folder, and {folder} is a mount point or the working "
            f"directory. Name a new folder, such as {Path(to, 'export')}."
        )
    _refuse_other_files(folder)
    return folder


@contextlib.contextmanager
def replacing(folder: Path, about: Mapping[str, object]) -> Iterator[Path]:
    """An empty folder to fill. If all goes well, it takes the place of `folder`."""
    with _workspace(folder) as workspace:
        new = workspace / "new"
        new.mkdir()
        yield new
        (new / FILE_LIST).write_text(json.dumps({**about, "files": _sizes(new)}, indent=2) + "\n")
        for path in [*new.rglob("*"), new]:
            fsync_path(path)
        _refuse_other_files(folder)  # Writing may have taken an hour.
        if folder.exists():
            shutil.copymode(folder, new)
            _swap(new, folder, spare=workspace / "old")
        else:
            new.rename(folder)
        fsync_path(folder.parent)


def written(folder: Path) -> dict[str, int]:
    """The size of each file that the last export wrote here, by name."""
    try:
        return dict(json.loads((folder / FILE_LIST).read_bytes())["files"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return {}


def _sizes(folder: Path) -> dict[str, int]:
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.stat().st_size for path in paths}


def _refuse_other_files(folder: Path) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise UsageError(f"{folder} is a file. Give --to a new or empty folder.")
    if (folder / MANIFEST).exists() or (folder / MIX).exists():
        raise UsageError(f"{folder} holds a dataset. Give --to a new or empty folder.")
    exported = written(folder)
    subfolders = {str(parent) for name in exported for parent in Path(name).parents}
    # Lazily, and from the top, so that a huge unrelated tree is refused at once.
    for path in folder.rglob("*"):
        name = str(path.relative_to(folder))
        if path.is_symlink() or not (name in exported or name in subfolders or name == FILE_LIST):
            problem = "is not part of an earlier export"
        elif name in exported and path.stat().st_size != exported[name]:
            problem = "has changed since it was exported"
        else:
            continue
        raise UsageError(
            f"An export replaces its whole folder, but {path} {problem}. "
            "Move it away, or give --to a new or empty folder."
        )


@contextlib.contextmanager
def _workspace(folder: Path) -> Iterator[Path]:
    """A locked folder beside `folder`, cleared of whatever a killed export left in it."""
    workspace = folder.with_name(f".{folder.name}.shardmill-export")
    workspace.mkdir(parents=True, exist_ok=True)
    try:
        lock = lock_file(workspace / "lock", best_effort=True)
    except (BlockingIOError, FileNotFoundError):
        raise TryLater(
            f"Another export is writing {folder}. Try again when it has finished."
        ) from None
    try:
        _clear(workspace)
        yield workspace
    finally:
        with lock:  # Closed before the rmdir, since NFS keeps a deleted file while it is open.
            _clear(workspace)
            os.unlink(lock.name)
        with contextlib.suppress(OSError):
            workspace.rmdir()


def _clear(workspace: Path) -> None:
    for name in ("new", "old"):
        shutil.rmtree(workspace / name, ignore_errors=True)


def _swap(new: Path, folder: Path, spare: Path) -> None:
    if _exchange(new, folder):
        return
    # The folder is missing for an instant, but never holds a mix of two exports.
    folder.rename(spare)
    try:
        new.rename(folder)
    finally:
        if not folder.exists():
            spare.rename(folder)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders atomically. Only Linux can, and not on every file system."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    arguments = (_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE)
    return rename is not None and rename(*arguments) == 0

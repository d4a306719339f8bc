"""A run's folder: what it holds, and writes that a crash cannot leave half done."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError

from prep.core.errors import DataError
from prep.core.files import fsync_path, write_atomically

RUN = "run.json"
METRICS = "metrics.jsonl"
CHECKPOINTS = "checkpoints"
MODEL = "model"
LOSS_PLOT = "loss.png"
EARLIER = "earlier"  # The endings that --extend replaced, each as a run's folder.

_DRAFT = ".draft"


def has_progress(out: Path) -> bool:
    """Whether `out` holds work to keep. A run that failed before its first step holds none."""
    has_metrics = (out / METRICS).is_file() and (out / METRICS).stat().st_size > 0
    return has_metrics or (out / MODEL).exists() or any(out.glob(f"{CHECKPOINTS}/*"))


def unreadable(path: Path, cause: Exception | str) -> DataError:
    """The error for a missing or damaged file of a run."""
    reason = str(cause).strip().partition("\n")[0]
    checkpoints = path.parent.parent
    if checkpoints.name != CHECKPOINTS:
        advice = "Restore it, or start again in another folder."
    elif any(other.name < path.parent.name for other in checkpoints.glob("step-*")):
        advice = "Delete that checkpoint to use the one before it."
    else:
        advice = "There is no earlier checkpoint. Restore this one, or delete it to start over."
    return DataError(f"Cannot read {path}: {reason}. {advice}")


@contextlib.contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise DataError(
            f"Cannot write {path}: {getattr(error, 'strerror', None) or error}. "
            "Put that right, then run the same command again."
        ) from error


def write_text(path: Path, text: str) -> None:
    with translate_write_errors(path):
        write_atomically(path, text.encode())


@contextlib.contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder to fill. Once it is whole and on the disk, it is renamed to `path`."""
    draft = path.parent / _DRAFT
    shutil.rmtree(draft, ignore_errors=True)
    try:
        with translate_write_errors(path):
            draft.mkdir(parents=True)
            yield draft
            for written in (*draft.rglob("*"), draft):
                fsync_path(written)
            draft.rename(path)
            fsync_path(path.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def remove_folder(path: Path) -> None:
    """Rename, then delete, so that a crash leaves no partial folder under the old name."""
    draft = path.parent / _DRAFT
    shutil.rmtree(draft, ignore_errors=True)
    with translate_write_errors(path):
        path.rename(draft)
    shutil.rmtree(draft, ignore_errors=True)

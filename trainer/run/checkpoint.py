"""A checkpoint is a Hugging Face folder plus the optimizer's state. Nothing in it is pickled."""

import hashlib
import json
import re
import shutil
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from trainer.data import Tensors
from trainer.hardware import Timestamp
from trainer.learner import Learner
from trainer.run.folder import CHECKPOINTS, atomic_folder, remove_folder, unreadable
from trainer.run.record import Run, read_run
from trainer.run.tokenizer import files_for_saving

RECORD = "checkpoint.json"
OPTIMIZER = "optimizer.safetensors"
CHECKSUMS = "checksums.json"  # The SHA-256 of every other file. Early checkpoints have none.
NOT_MODEL_FILES = (RECORD, OPTIMIZER, CHECKSUMS)


def folder_for(out: Path, step: int) -> Path:
    return out / CHECKPOINTS / f"step-{step:08d}"


def saved_steps(out: Path) -> list[int]:
    names = (re.fullmatch(r"step-(\d+)", path.name) for path in out.glob(f"{CHECKPOINTS}/*"))
    return sorted(int(name[1]) for name in names if name)


class Writer:
    """Writes checkpoints in a thread of rank 0, one at a time, while training goes on."""

    def __init__(
        self, out: Path, run: Run, learner: Learner, tokenizer_files: dict[str, bytes]
    ) -> None:
        self.out, self.run, self.learner = out, run, learner
        self._tokenizer_files = files_for_saving(tokenizer_files)
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None

    def save(self, step: int) -> None:
        """Copy the weights and the optimizer's state to the host, and start to write them."""
        self._finish()  # First, so that the host never holds two copies.
        weights = _host_copy(self.learner.model.state_dict(keep_vars=True))
        state = _host_copy(self.learner.state())
        copied = Timestamp(self.learner.compute.device)
        self._writing = self._thread.submit(self._write, step, weights, state, copied)

    def raise_if_failed(self) -> None:
        if self._writing and self._writing.done():
            self._finish()

    def wait(self) -> None:
        """Every rank calls this before it exits, because torchrun then ends all the others."""
        self.learner.world.run_on_main(self._finish)

    def close(self) -> None:
        """Finish the write in progress, even if training has failed."""
        self._thread.shutdown()
        self._finish()

    def _finish(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _write(self, step: int, weights: Tensors, state: Tensors, copied: Timestamp) -> None:
        """Write a checkpoint, then delete those that `--keep` has no room for."""
        out, run = self.out, self.run
        copied.wait()
        with atomic_folder(folder_for(out, step)) as folder:
            for name, data in self._tokenizer_files.items():
                (folder / name).write_bytes(data)
            self.learner.model.save(folder, weights, run.tokenizer, run.settings.seq_len)
            save_file(state, folder / OPTIMIZER)
            (folder / RECORD).write_text(run.to_json(step=step))
            for tensors in folder.glob("*.safetensors"):
                shutil.copymode(folder / RECORD, tensors)  # safetensors writes them with mode 0600.
            checksums = {path.name: _sha256(path) for path in sorted(folder.iterdir())}
            (folder / CHECKSUMS).write_text(json.dumps(checksums, indent=2) + "\n")
        if run.options.keep:
            for old in saved_steps(out)[: -run.options.keep]:
                if old != run.settings.before_decay:  # --extend goes on from that one.
                    remove_folder(folder_for(out, old))


def _host_copy(tensors: Tensors) -> Tensors:
    """From a GPU the copy goes to pinned memory, and is only queued, ahead of the next step.

    Tied weights, which are one tensor under two names, stay tied.
    """
    unique = set(tensors.values())
    copies = {each: each.detach().to("cpu", copy=True, non_blocking=True) for each in unique}
    return {name: copies[tensor] for name, tensor in tensors.items()}


def read_record(folder: Path) -> Run:
    run = read_run(folder / RECORD)  # First, so that a newer format is reported as such.
    _verify(folder, lambda name: name == RECORD)
    return run


def restore_optimizer(folder: Path, learner: Learner) -> None:
    _verify(folder, lambda name: name == OPTIMIZER)
    try:
        learner.restore(load_file(folder / OPTIMIZER))
    except (OSError, SafetensorError) as error:
        raise unreadable(folder / OPTIMIZER, error) from error


def verify_model(folder: Path) -> None:
    """Check the weights, configuration and tokenizer. The optimizer's state may be absent."""
    _verify(folder, lambda name: name not in NOT_MODEL_FILES)


def _verify(folder: Path, wanted: Callable[[str], bool]) -> None:
    path = folder / CHECKSUMS
    if not path.exists():
        return
    try:
        for name, expected in dict(json.loads(path.read_bytes())).items():
            path = folder / name
            if wanted(name) and _sha256(path) != expected:
                raise unreadable(path, f"its SHA-256 is not the one in {CHECKSUMS}")
    except (OSError, ValueError, TypeError) as error:
        raise unreadable(path, error) from error


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

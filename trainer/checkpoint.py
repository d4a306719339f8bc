"""A checkpoint is a Hugging Face folder plus the optimizer's state. Nothing in it is pickled."""

import re
import shutil
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from prep.dataset import Dataset
from prep.errors import UsageError
from trainer.files import new_folder, remove_folder
from trainer.learner import Learner
from trainer.model import Llama, Model
from trainer.pretrained import Pretrained
from trainer.run import CHECKPOINTS, MODEL, RUN, Run, damaged, read_run

RECORD = "checkpoint.json"
STATE = "optimizer.safetensors"


def folder_for(out: Path, step: int) -> Path:
    return out / CHECKPOINTS / f"step-{step:08d}"


def saved_steps(out: Path) -> list[int]:
    names = (re.fullmatch(r"step-(\d+)", path.name) for path in out.glob(f"{CHECKPOINTS}/*"))
    return sorted(int(name[1]) for name in names if name)


def save(out: Path, run: Run, step: int, learner: Learner, dataset: Dataset, keep: int) -> None:
    with new_folder(folder_for(out, step)) as folder:
        for name in dataset.tokenizer.files:
            shutil.copyfile(dataset.tokenizer_path / name, folder / name)
        learner.model.save(folder, run.tokenizer, run.settings.seq_len)
        save_file(learner.state(), folder / STATE)
        (folder / RECORD).write_text(run.to_json(step=step))
        for tensors in folder.glob("*.safetensors"):
            shutil.copymode(folder / RECORD, tensors)  # safetensors lets only their owner read.
    for old in saved_steps(out)[:-keep]:
        remove_folder(folder_for(out, old))


def restore(folder: Path, learner: Learner) -> None:
    try:
        learner.restore(load_file(folder / STATE))
    except (OSError, SafetensorError) as error:
        raise damaged(folder / STATE, error) from error


def load_model(folder: Path, run: Run) -> Model:
    try:
        if run.settings.shape is None:
            return Pretrained(folder)
        model = Llama(run.settings.shape, run.tokenizer.vocab_size)
        model.load(folder)
    except (OSError, SafetensorError) as error:
        raise damaged(folder / "model.safetensors", error) from error
    return model


def find_weights(path: Path) -> tuple[Path, Run] | None:
    """The newest weights in a run, its model or a checkpoint. None for any other path."""
    if (path / RECORD).is_file():
        return path, read_run(path / RECORD)
    out = path.parent if path.name == MODEL and (path.parent / RUN).is_file() else path
    if not (out / RUN).is_file():
        return None
    if (out / MODEL).is_dir():
        return out / MODEL, read_run(out / RUN)
    if steps := saved_steps(out):
        return find_weights(folder_for(out, steps[-1]))
    raise UsageError(f"The run in {out} has not reached its first checkpoint yet.")

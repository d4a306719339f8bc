"""Where a model's weights come from: a seed, a checkpoint, a finished run, or Hugging Face."""

import json
from pathlib import Path

import torch
from safetensors import SafetensorError

from prep.core.errors import DataError, UsageError
from prep.dataset import Dataset
from trainer.model.base import Model
from trainer.model.llama import Llama
from trainer.model.pretrained import Pretrained, check_tokenizer
from trainer.run import checkpoint
from trainer.run.folder import MODEL, RUN, unreadable
from trainer.run.record import Run, read_run
from trainer.run.tokenizer import chat_template


def starting_model(out: Path, run: Run, steps_done: int) -> Model:
    """The model as it was after `steps_done` steps."""
    settings, vocab_size = run.settings, run.tokenizer.vocab_size
    torch.manual_seed(settings.seed)
    if steps_done:
        folder = checkpoint.folder_for(out, steps_done)
        if not folder.is_dir():
            raise DataError(
                f"Rank 0 resumes from {folder}, which this machine does not have. "
                "Put --out on a file system that every machine shares, or copy it there."
            )
        return load_model(folder, run)
    if settings.init_from is None:
        assert settings.shape is not None
        return Llama(settings.shape, vocab_size)
    if found := find_weights(Path(settings.init_from)):
        folder, parent = found
        model, expects_bos = load_model(folder, parent), parent.tokenizer.bos_id is not None
        had_template = bool(chat_template(folder))
    else:
        check_tokenizer(settings.init_from, run.datasets[0].open())
        model = Pretrained(settings.init_from)
        expects_bos, had_template = model.expects_bos, bool(model.base_tokenizer.chat_template)
    if isinstance(model, Pretrained):
        model.check_supports(settings.seq_len, settings.document_mask)
    model.grow_vocabulary(vocab_size)
    for ref in run.datasets if expects_bos else ():
        if advice := _how_to_keep_bos(ref.open(), had_template):
            raise UsageError(
                f"{settings.init_from} starts every text with BOS, and {ref} does not, so the "
                f"model would be tuned on text that it does not expect. To keep BOS, {advice}."
            )
    return model


def _how_to_keep_bos(dataset: Dataset, had_template: bool) -> str | None:
    """None if the dataset has BOS, or if that is for a chat model's template to decide."""
    advice = "build the dataset with `--set tokenizer.bos=true`"
    if not dataset.manifest.masked:
        return advice if dataset.tokenizer.bos_id is None else None
    if had_template or "bos_token" in (chat_template(dataset.tokenizer_path) or ""):
        return None
    return advice + " (a template of your own must print `bos_token` itself)"


def find_weights(path: Path) -> tuple[Path, Run] | None:
    """The folder with the newest weights at `path`, and their run.

    `path` is a run's folder, its `model/` or one of its checkpoints. Any other gives None.
    """
    if (path / checkpoint.RECORD).is_file():
        return path, checkpoint.read_record(path)
    out = path.parent if path.name == MODEL and (path.parent / RUN).is_file() else path
    if not (out / RUN).is_file():
        return None
    if (out / MODEL).is_dir():
        return out / MODEL, read_run(out / RUN)
    if steps := checkpoint.saved_steps(out):
        return find_weights(checkpoint.folder_for(out, steps[-1]))
    raise UsageError(f"The run in {out} has not reached its first checkpoint yet.")


def steps_behind(folder: Path, run: Run) -> int:
    """The steps that trained the weights that `find_weights` found."""
    record = folder / checkpoint.RECORD
    return int(json.loads(record.read_bytes())["step"]) if record.is_file() else run.settings.steps


def load_model(folder: Path, run: Run) -> Model:
    checkpoint.verify_model(folder)
    try:
        if run.settings.shape is None:
            return Pretrained(folder)
        model = Llama(run.settings.shape, run.tokenizer.vocab_size)
        model.load(folder)
    except (OSError, SafetensorError) as error:
        raise unreadable(folder / "model.safetensors", error) from error
    return model

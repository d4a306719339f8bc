"""Which run a command means: a new one, or the one already in its folder."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from prep.dataset import open_dataset
from prep.dataset.manifest import MANIFEST, version_path
from prep.dataset.versions import pin, split_version, unpin
from prep.errors import DataError, ShardmillError, UsageError
from trainer import checkpoint
from trainer.choose import choose_settings
from trainer.config import Options, spelled
from trainer.files import shown, write_text
from trainer.model import Llama, Model
from trainer.pretrained import Pretrained, check_tokenizer
from trainer.run import CHECKPOINTS, METRICS, MODEL, RUN, Run, Source, Stage, read_run

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    out: Path
    run: Run
    step: int  # Steps already taken.


def locate(options: Options) -> tuple[Path, list[Source]]:
    """The run's folder, and the data asked for. A version that was left open is empty."""
    asked = [_parse_source(text) for text in options.shards or ()]
    if len({source.weight is None for source in asked}) > 1:
        raise UsageError("Give every dataset in --shards a weight, or none of them.")
    if not asked and not (options.out and _has_progress(options.out)):
        asked = [Source(str(_newest_dataset().resolve()), "")]
    return options.out or Path("runs", "+".join(Path(s.path).name for s in asked)), asked


def plan(
    out: Path, asked: list[Source], given: dict[str, Any], switch: bool, gpu_memory: int, ranks: int
) -> Start:
    if not _has_progress(out):
        sources = tuple(map(_resolved, asked))
        settings = choose_settings(given, sources, gpu_memory, ranks)
        return Start(out, Run(settings, sources[0].open().tokenizer, (Stage(1, sources),)), 0)

    step = max(checkpoint.saved_steps(out), default=0)
    record = checkpoint.folder_for(out, step) / checkpoint.RECORD if step else out / RUN
    if not record.exists() and not step:
        raise UsageError(f"{out} holds something other than a run. Choose another --out.")
    run = read_run(record)
    for key, value in given.items():
        if (saved := getattr(run.settings, key)) != value:
            was = "not set" if saved is None else saved
            raise _different(out, f"its {spelled(key)} is {was}, not {value}")
    step = run.settings.steps if (out / MODEL).is_dir() else step
    asked = asked or [replace(source, version="") for source in run.sources]
    if switch and step < run.settings.steps:
        return Start(out, _switched(run, asked, step), step)
    return Start(out, _same_data(out, run, asked, step), step)


def begin(start: Start) -> None:
    """Claim the folder for this run, and keep `prep gc` from its data."""
    out, run = start.out, start.run
    before = read_run(out / RUN).versions() if (out / RUN).exists() else set()
    write_text(out / RUN, run.to_json())
    for folder, version in run.versions():
        if not pin(folder, version, out):
            log.warning(f"Cannot write to {folder}, so `prep gc` may remove version {version}.")
    for folder, version in before - run.versions():
        unpin(folder, version, out)


def first_model(start: Start) -> Model:
    """The model as it was after `start.step` steps."""
    settings, vocab_size = start.run.settings, start.run.tokenizer.vocab_size
    torch.manual_seed(settings.seed)
    if start.step:
        folder = checkpoint.folder_for(start.out, start.step)
        if not folder.is_dir():
            raise DataError(
                f"Rank 0 resumes from {folder}, which this machine does not have. "
                "Put --out on a file system that every machine shares, or copy it there."
            )
        return checkpoint.load_model(folder, start.run)
    if settings.init_from is None:
        assert settings.shape is not None
        return Llama(settings.shape, vocab_size)
    if found := checkpoint.find_weights(Path(settings.init_from)):
        model = checkpoint.load_model(*found)
    else:
        check_tokenizer(settings.init_from, start.run.sources[0].open())
        model = Pretrained(settings.init_from)
    if isinstance(model, Pretrained):
        model.fit_to(vocab_size, settings.seq_len, settings.document_mask)
    return model


def _has_progress(out: Path) -> bool:
    """A run that failed before its first step has nothing to lose."""
    has_metrics = (out / METRICS).is_file() and (out / METRICS).stat().st_size > 0
    return has_metrics or (out / MODEL).exists() or any(out.glob(f"{CHECKPOINTS}/*"))


def _parse_source(text: str) -> Source:
    location, weight = text, None
    if "=" in text and not Path(split_version(text)[0]).is_dir():
        location, _, number = text.rpartition("=")
        try:
            weight = float(number)
        except ValueError:
            weight = math.nan
        if not 0 < weight < math.inf:
            raise UsageError(f"--shards {text}: the weight after = must be a number above 0.")
    folder, version = split_version(location)
    return Source(folder if "://" in folder else str(Path(folder).resolve()), version or "", weight)


def _newest_dataset() -> Path:
    manifests = list(Path("data").glob(f"*/{MANIFEST}"))
    if not manifests:
        raise UsageError(
            "There is no dataset under data/. Build one with `make shards DATASET=tinystories`, "
            "or name its folder: --shards DIR."
        )
    newest = max(manifests, key=lambda m: (m.parent.name != "demo", m.stat().st_mtime_ns)).parent
    log.info(f"Using {newest}, the newest dataset under data/.")
    return newest


def _resolved(source: Source) -> Source:
    location = f"{source.path}@{source.version}" if source.version else source.path
    return replace(source, version=open_dataset(location).version)


def _holds(path: str, version: str) -> bool:
    try:
        return Path(path, version_path(version)).exists() or open_dataset(path).version == version
    except ShardmillError:
        return False


def _same_data(out: Path, run: Run, asked: Sequence[Source], step: int) -> Run:
    """The run on the versions that it saved, wherever those datasets lie now."""
    finished = step == run.settings.steps
    pairs = list(zip(asked, run.sources, strict=False))
    if len(asked) != len(run.sources) or not all(
        new.weight == old.weight
        and old.version.startswith(new.version)
        and (new.path == old.path or _holds(new.path, old.version))
        for new, old in pairs
    ):
        reads = " ".join(map(str, run.sources))
        switch = "" if finished else " To carry this run on with other data, add --switch-data."
        raise _different(out, f"it reads {reads}", switch)
    for new, old in pairs:
        if not finished and not _holds(new.path, old.version):
            raise DataError(
                f"The run in {out} reads version {old.version} of {shown(new.path)}, which is "
                "gone. Name a copy with --shards, or move to other data with --switch-data."
            )
        if not finished and _has_newer(new.path, old.version):
            log.info(
                f"{shown(new.path)} has been rebuilt. This run stays on version {old.version}; "
                "--switch-data would move it."
            )
    moved = {old.path: new.path for new, old in pairs}
    stages = tuple(
        Stage(s.first_step, tuple(replace(x, path=moved.get(x.path, x.path)) for x in s.sources))
        for s in run.stages
    )
    return replace(run, stages=stages)


def _has_newer(path: str, version: str) -> bool:
    try:
        return open_dataset(path).version != version
    except ShardmillError:
        return False


def _switched(run: Run, asked: Sequence[Source], step: int) -> Run:
    sources = tuple(map(_resolved, asked))
    if sources == run.sources:
        return run
    for source in sources:
        if source.open().tokenizer.identity != run.tokenizer.identity:
            raise UsageError(
                f"{source} has another tokenizer than this run ({run.tokenizer.name}), "
                "so the run cannot switch to it."
            )
    log.info(f"Switching to {' '.join(map(str, sources))} from step {step + 1}.")
    earlier = (stage for stage in run.stages if stage.first_step <= step)
    return replace(run, stages=(*earlier, Stage(step + 1, sources)))


def _different(out: Path, reason: str, or_else: str = "") -> UsageError:
    return UsageError(
        f"{out} holds a different run: {reason}. Choose another --out or delete this one; "
        f"--init-from starts a new run from an old one's weights.{or_else}"
    )

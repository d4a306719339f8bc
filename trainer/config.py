"""Every flag, declared once as a field. A TOML file is another way to spell the same flags."""

# ruff: noqa: RUF009 (`flag` returns a `dataclasses.field`)

import argparse
import difflib
import math
import os
import re
import tomllib
from collections.abc import Callable, Sequence
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any, NoReturn

from prep.core.errors import UsageError
from prep.dataset.shuffle import DEFAULT_WINDOW
from trainer.model.base import Shape
from trainer.timeline import STAGE_EXAMPLE, stage_flag, steps_before_decay, steps_or_share


@dataclass(frozen=True)
class Preset:
    shape: Shape
    batch_tokens: int  # Tokens in a step on GPUs. A CPU gets a smaller batch.
    seq_len: int | None = None  # Unset: the recipe's.


PRESETS = {
    "tiny": Preset(Shape(4, 128, heads=4, kv_heads=4, ffn=384, tied=True), 2**14),
    "small": Preset(Shape(6, 384, heads=6, kv_heads=6, ffn=1024, tied=True), 2**16),
    "124m": Preset(Shape(12, 768, heads=12, kv_heads=12, ffn=2048, tied=True), 2**18),
    "150m": Preset(Shape(12, 768, heads=12, kv_heads=12, ffn=1536, tied=False), 2**18, 2048),
    "350m": Preset(Shape(24, 1024, heads=16, kv_heads=8, ffn=3072, tied=True), 2**19),
    "1b": Preset(Shape(16, 2048, heads=32, kv_heads=8, ffn=8192, tied=True), 2**20),
}

DEFAULT_KEEP = 3
DEFAULT_DECAY = "20%"


def number(kind: type, is_valid: Callable[[float], bool], wanted: str) -> Callable[[str], Any]:
    """An argparse type for a finite number. Even a whole one may be written as `2e9`."""

    def parse(text: str) -> Any:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not (math.isfinite(value) and is_valid(value) and kind(value) == value):
            raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")
        return kind(value)

    return parse


COUNT = number(int, lambda n: n >= 1, "a whole number above 0")
WHOLE = number(int, lambda n: 0 <= n < 2**53, "a whole number, 0 or more")
POSITIVE = number(float, lambda x: x > 0, "a number above 0")
NON_NEGATIVE = number(float, lambda x: x >= 0, "a number, 0 or more")
FRACTION = number(float, lambda x: 0 <= x < 1, "at least 0 and below 1")


def local_name(text: str) -> str:
    """An argparse type that refuses a URL, which `Path` would take for a folder such as `s3:`."""
    if re.match(r"[\w+.:-]+://", text):
        advice = "Give a local path, and copy files to or from the URL yourself"
        if os.path.isdir(text):
            advice = f"For the local folder of that name, write {Path(text)}"
        raise argparse.ArgumentTypeError(f"{text} is a URL, and only disks are supported. {advice}")
    return os.path.expanduser(text)  # No shell expands the ~ in `--out=~/run` or in a TOML file.


def local_path(text: str) -> Path:
    return Path(local_name(text))


def flag(kind: Any, help: str, default: Any = MISSING, **more: Any) -> Any:
    """A field set by a flag. Without a default, `trainer.run.defaults` picks its value."""
    if kind is bool:
        more["action"] = argparse.BooleanOptionalAction
    elif isinstance(kind, tuple):
        more["choices"] = kind
    else:
        more = {"type": kind, "metavar": "N" if kind in (COUNT, WHOLE) else "F"} | more
    if default not in (MISSING, None, False):
        help += f" (default: {default})"
    return field(default=default, metadata={"help": help, **more})


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The flags that define a run. They are saved with it, and cannot change when it resumes."""

    FROZEN_FIELDS = """pack seq_len document_mask shuffle seed model layers width heads kv_heads ffn
        tied init_from steps tokens epochs global_batch optimizer lr min_lr schedule warmup betas
        eps weight_decay clip"""

    pack: str | None = flag(("concat", "best_fit", "document", "pairs"), "row layout", None)
    seq_len: int = flag(COUNT, "tokens in a row; by default the recipe's")
    document_mask: bool = flag(bool, "keep packed documents from attending to each other", False)
    shuffle: bool = flag(bool, "visit rows in a new order each epoch", True)
    shuffle_window: int | None = flag(
        WHOLE,
        f"shards to draw rows from at a time, or 0 for all; by default all, or {DEFAULT_WINDOW} "
        "from a URL",
        None,
        metavar="SHARDS",
    )
    seed: int = flag(WHOLE, "for the order of rows and the first weights", 0)
    stage: list[str] | None = flag(
        stage_flag,
        "other weights from a step or a share of the run on, as in 80%%:web=0.3,code=0.7",
        None,
        nargs="*",
        action="extend",
        metavar="FROM:NAME=WEIGHT,...",
    )

    model: str | None = flag(tuple(PRESETS), "a preset shape; by default one for the device", None)
    layers: int | None = flag(COUNT, "blocks", None)
    width: int | None = flag(COUNT, "size of the hidden state", None)
    heads: int | None = flag(COUNT, "attention heads", None)
    kv_heads: int | None = flag(COUNT, "key and value heads; fewer gives grouped queries", None)
    ffn: int | None = flag(COUNT, "feed-forward size", None)
    tied: bool | None = flag(bool, "share the input and output embeddings", None)
    init_from: str | None = flag(
        local_name, "start from a run, a checkpoint or a Hugging Face model", None, metavar="MODEL"
    )

    steps: int = flag(COUNT, "length of the run in steps")
    tokens: int | None = flag(COUNT, "length of the run in tokens, such as 2e9", None)
    epochs: float | None = flag(POSITIVE, "length of the run in passes over the data", None)
    global_batch: int = flag(COUNT, "rows in a step, over all ranks")

    optimizer: str = flag(("adamw", "muon"), "muon leaves embeddings and norms to AdamW", "adamw")
    lr: float = flag(POSITIVE, "peak learning rate")
    min_lr: float = flag(NON_NEGATIVE, "learning rate that the schedule ends at", 0.0)
    schedule: str = flag(("cosine", "linear", "constant", "wsd"), "what follows warm-up", "linear")
    decay: str | None = flag(
        steps_or_share,
        f"steps or share of the run in which wsd's rate falls; by default {DEFAULT_DECAY}%",
        None,
        metavar="N|N%",
    )
    warmup: int = flag(WHOLE, "steps of warm-up")
    betas: list[float] = flag(FRACTION, "AdamW's two decay rates", nargs=2)
    eps: float = flag(POSITIVE, "AdamW's epsilon", 1e-8)
    weight_decay: float = flag(NON_NEGATIVE, "for matrices only", 0.1)
    clip: float = flag(NON_NEGATIVE, "largest gradient norm; 0 turns clipping off", 1.0)

    @property
    def shape(self) -> Shape | None:
        """None for a Hugging Face model."""
        values = {key.name: getattr(self, key.name) for key in fields(Shape)}
        return None if self.layers is None else Shape(**values)

    @property
    def before_decay(self) -> int | None:
        """The last step before a `wsd` schedule decays. None for any other schedule."""
        return None if self.decay is None else steps_before_decay(self.decay, self.steps)


@dataclass(frozen=True, kw_only=True)
class Options:
    """The flags that may change each time a run resumes."""

    shards: list[str] | None = flag(
        os.path.expanduser,
        "datasets or mixes, as folders or URLs; by default those of the run in --out, else the "
        "newest under data/",
        None,
        nargs="*",
        metavar="DIR[@VERSION][=WEIGHT]",
    )
    out: Path | None = flag(
        local_path, "the run's folder; by default runs/DATASET", None, metavar="DIR"
    )
    cache_dir: Path | None = flag(
        local_path, "where to keep the shards of a URL; by default ~/.cache", None, metavar="DIR"
    )
    cache_gb: float | None = flag(
        POSITIVE,
        "the most to keep there; by default 100, or half of the free space",
        None,
        metavar="N",
    )
    switch_data: bool = flag(bool, "continue on the data that --shards names now", False)
    extend: bool = flag(bool, "make a wsd or constant run longer, to the length given", False)
    stop_at: int | None = flag(COUNT, "save a checkpoint after this step, and stop", None)
    checkpoint_every: int | None = flag(COUNT, "steps between checkpoints", None)
    keep: int | None = flag(COUNT, f"checkpoints to keep; {DEFAULT_KEEP} in a new run", None)
    eval_every: int | None = flag(COUNT, "steps between evaluations", None)
    eval_rows: int | None = flag(COUNT, "most rows that an evaluation reads from a dataset", None)
    push_to_hub: str | None = flag(str, "upload the finished model", None, metavar="OWNER/NAME")

    device: str | None = flag(("cpu", "cuda"), "by default cuda, if there is one", None)
    micro_batch: int | None = flag(COUNT, "most rows in one forward pass on one rank", None)
    precision: str | None = flag(("fp32", "bf16", "fp16"), "by default the device's best", None)
    compile: bool | None = flag(bool, "use torch.compile; by default on CUDA only", None)
    gradient_checkpointing: bool = flag(bool, "recompute activations to save memory", False)


LENGTH_FLAGS = ("steps", "tokens", "epochs")


class Parser(argparse.ArgumentParser):
    """Raises where argparse would exit, so that only one rank prints the error."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[0].upper()}{message[1:]}. See --help.")


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def make_parser() -> Parser:
    parser = Parser(
        prog="torchrun trainer/train.py",
        usage="%(prog)s --shards [DIR[@VERSION][=WEIGHT] ...] [flags]",
        description="Train a language model on shards. The same command resumes a stopped run.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("--config", type=local_path, metavar="FILE", help="flags in a TOML file")
    for kind, title in (
        (Options, "flags that may change when a run resumes"),
        (Settings, "flags that define a run"),
    ):
        group = parser.add_argument_group(title)
        for key in fields(kind):
            group.add_argument(flag_name(key.name), **key.metadata)
    return parser


def parse(argv: Sequence[str]) -> tuple[dict[str, Any], Options]:
    """The settings that were given, and the options. Flags win over the file."""
    given = _parse_flags(argv)
    if path := given.pop("config", None):
        from_file = _parse_file(path)
        if given.keys() & LENGTH_FLAGS:
            from_file = {key: value for key, value in from_file.items() if key not in LENGTH_FLAGS}
        given = from_file | given
    if len(given.keys() & LENGTH_FLAGS) > 1:
        raise UsageError("Give only one of --steps, --tokens and --epochs.")
    if given.get("stage") == []:  # A bare --stage asks for none.
        given["stage"] = None
    if given.get("shuffle_window") == 0:  # All the shards, as a run without a window has it.
        given["shuffle_window"] = None
    options = {key.name: given.pop(key.name) for key in fields(Options) if key.name in given}
    return given, Options(**options)


def _parse_flags(argv: Sequence[str]) -> dict[str, Any]:
    known, unknown = make_parser().parse_known_args(argv)
    if unknown:
        name = unknown[0].partition("=")[0]
        flags = [flag_name(key.name) for key in (*fields(Options), *fields(Settings))]
        near = difflib.get_close_matches(name, flags, n=1)
        advice = f"Did you mean {near[0]}?" if near else "See --help."
        raise UsageError(f"There is no flag {name}. {advice}")
    return vars(known)


def _parse_file(path: Path) -> dict[str, Any]:
    try:
        given: dict[str, Any] = {}
        for key, value in tomllib.loads(path.read_text("utf-8-sig")).items():
            values = value if isinstance(value, list) else [value]
            if key == "stage" and any(isinstance(each, dict) for each in values):
                raise UsageError(f'Write stages as the flag does: stage = ["{STAGE_EXAMPLE}"]')
            if isinstance(value, dict) or key == "config":
                raise UsageError(f"[{key}] cannot be nested here. Put every key at the top level.")
            if isinstance(value, bool):
                given |= _parse_flags([flag_name(key if value else f"no_{key}")])
            else:
                given |= _parse_flags([flag_name(key), *map(str, values)])
        return given
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, UsageError) as error:
        raise UsageError(f"{path}: {error}") from error

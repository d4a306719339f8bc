"""A recipe's name or file, a Hub id or plain paths, plus overrides -> one frozen `Recipe`."""

import dataclasses
import glob
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any, get_args

import msgspec

from prep.core.errors import UsageError
from prep.core.formats import has_corpus_suffix
from prep.core.printable import did_you_mean
from prep.dataset.packing.settings import PackSettings, inapplicable_keys
from prep.dataset.packing.whole_answers import refuse_concat
from prep.recipe.settings import (
    CHATML,
    CleanSettings,
    SelectSettings,
    ShardSettings,
    SourceSettings,
    TokenizerSettings,
    convert,
)
from prep.recipe.step_keys import split_step_key, step_names, with_setting

_PACKAGE = Path(__file__).parents[1]
_PIPELINES = _PACKAGE / "pipelines"  # Where a wheel has them; a checkout has them one level up.
if not _PIPELINES.is_dir():
    _PIPELINES = _PACKAGE.parent / "pipelines"

# tomllib's memory grows with the square of a dotted key's depth.
_DEEP_KEY = re.compile(r"""(?:\.[ \t]*[\w"'-]++[ \t]*){100}""")
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
# Cut from an input's name to name the default output. This is no list of the formats, and must not
# grow: a scheduled build would move to a new folder, and leave its readers with the old one.
_NOT_IN_OUT = re.compile(r"(?i)(\.(jsonl?|ndjson|parquet|arrow|[ct]sv|txt|raw|gz|zst|bz2|xz))+$")

# These name files, in any step.
_STEP_PATHS = ("function", "watch", "model", "against", "domains", "words")

_SCORE_PATH = re.compile(r"score\.[^.]*\.(function|watch|fasttext|transformer)")

_VARIABLES = "tokenizer.chat_template_kwargs"  # A table whose keys are the user's own.
_BY_COLUMN = ("score", "select.top")  # So are those of these two: they name columns.
_OF_A_SOURCE = ("clean", "score", "select")  # The tables that one source of a mix can set.
CHAT_FIELDS = frozenset(["source.messages_field", "source.prompt_field"])
WEIGHT = "sources.NAME.weight"
_KEY_OF_A_SOURCE = re.compile(r"sources\.([^.]*)\.(.+)", re.DOTALL)

_OF_FILES = frozenset(
    f"source.{key}"
    for key in """hub config revision copy builtin train val exclude format text_mode separator
    delimiter encoding quoting columns records""".split()  # noqa: SIM905
)

# Overriding one of a pair drops the recipe's value for the other.
_EXCLUSIVE = [
    ("source.val", "source.val_fraction"),
    ("source.text_mode", "source.separator"),
    ("source.text_field", "source.messages_field"),
    *product(
        ["source.text_field", "source.target_field", "source.messages_field"],
        ["source.prompt_field", "source.answer_field"],
    ),
    ("tokenizer.name", "tokenizer.train"),
]


@dataclass(frozen=True)
class Recipe:
    out: str
    source: SourceSettings = field(default_factory=SourceSettings)
    clean: CleanSettings = field(default_factory=CleanSettings)
    score: dict[str, dict[str, Any]] = field(default_factory=dict)  # `prep.score` checks these.
    select: SelectSettings = field(default_factory=SelectSettings)
    tokenizer: TokenizerSettings = field(default_factory=TokenizerSettings)
    pack: PackSettings = field(default_factory=PackSettings)
    shard: ShardSettings = field(default_factory=ShardSettings)
    # The rest are no keys.
    sizes_rows: bool = False  # It holds conversations, and gives no pack.seq_len.
    sets_eos: bool = False  # It gives tokenizer.eos, if only its default.
    # The files of a source's tokenizer, if a source is a built dataset and the recipe names none.
    carried_tokenizer: dict[str, bytes] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not (self.source.hub or self.source.train or self.source.builtin):
            raise UsageError("There is nothing to read. Set source.train to paths, or source.hub.")
        if self.pack.mode == "pairs" and not self.source.target_field:
            raise UsageError('pack.mode = "pairs" needs source.target_field.')
        if "://" in self.out and self.tokenizer.train and not self.tokenizer.train.save:
            raise UsageError("With a remote output, set tokenizer.train.save to a local file.")
        if self.clean.dedup_paragraphs and (self.source.holds_chats or self.source.target_field):
            raise UsageError(
                "clean.dedup_paragraphs cuts lines out of plain documents, so it cannot apply to "
                f"{'conversations' if self.source.holds_chats else 'pairs'}. Remove it, or in a "
                "mix set it to false for this source."
            )
        if self.source.holds_chats:
            refuse_concat(self.pack)
            if self.clean.template or "c4" in step_names(self.clean.steps):
                raise UsageError(
                    f"{'clean.template' if self.clean.template else 'Step c4 in clean.steps'} "
                    "rewrites one whole text, so it cannot apply to conversations. Remove it."
                )

    @property
    def top_folder(self) -> str:
        """The folder that the user asked for. Nothing in it is input."""
        return self.out

    @property
    def in_mix(self) -> bool:
        return self.top_folder != self.out

    @property
    def needs_text(self) -> bool:
        """Whether the exact cleaned text must be had from the shards."""
        return bool(self.shard.keep_text or self.clean.dedup_paragraphs or self.score)

    @property
    def counts_copies(self) -> bool:
        """Whether it has a use for the column `copies`, even if its source gives no columns."""
        return bool(self.needs_text or self.score or self.select)

    def with_source(self, settings: Mapping[str, Any]) -> "Recipe":
        return dataclasses.replace(self, source=dataclasses.replace(self.source, **settings))


@dataclass(frozen=True)
class NamedAfterInput(Recipe):
    """Has no recipe file, and builds into the folder that its input's name gives."""

    input: str = ""  # The path, URL or Hub id, as far as that name.
    out_is_given: bool = False


@dataclass(frozen=True)
class InMemory(Recipe):
    """Reads Python objects that were given to `prep.build`."""

    data: dict[str, Any] = field(default_factory=dict, repr=False)  # By split.


def recipe_for_data(data: Mapping[str, Any], overrides: Mapping[str, Any]) -> Recipe:
    _check_keys(overrides, "")
    if overrides.get("out") is None:
        raise UsageError("A build from data in memory needs `out`, the folder for the dataset.")
    for key, value in overrides.items():
        if value is not None and (key in _OF_FILES or key.startswith("sources.")):
            raise UsageError(
                f"{key} is set, but it applies to files, and the data is in memory. Remove it. "
                'Validation data is given as {"train": ..., "validation": ...}.'
            )
    values = resolve_keys("", None, {}, spelled_out(overrides))
    stand_ins = {"source.train": ("memory",), "source.format": "jsonl", "data": dict(data)}
    return make_recipe(InMemory, values | stand_ins, None)


def shipped_recipes() -> dict[str, Path]:
    files = sorted(_PIPELINES.rglob("*.toml"), key=lambda file: (len(file.parts), file))
    return {file.relative_to(_PIPELINES).with_suffix("").as_posix(): file for file in files}


def is_recipe(target: str) -> bool:
    return target.lower().endswith(".toml") or target in shipped_recipes()


def read_targets(
    targets: Sequence[str], overrides: Mapping[str, Any]
) -> tuple[str, str | None, dict[str, Any]]:
    """As `_starting_point`, once all the keys are known to exist."""
    name, file, values = _starting_point(targets)
    _check_keys(values, f"{file}: ")
    _check_keys(overrides, "")
    return name, file, values


def overridden(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    for pair in _EXCLUSIVE:
        for winner, loser in (pair, pair[::-1]):
            if any(_within(key, winner) and overrides[key] is not None for key in overrides):
                values = {key: value for key, value in values.items() if not _within(key, loser)}
    for table in filter(_is_table_by_column, overrides):  # It is replaced as a whole.
        values = {key: value for key, value in values.items() if not _within(key, table)}
    return {**values, **overrides}


def spelled_out(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """With a key for each setting of a score that is given as a table, as a file would have."""
    spelled: dict[str, Any] = {}
    for key, value in overrides.items():
        if isinstance(value, dict) and _is_table_by_column(split_key(key)[1]):
            spelled |= {key: None} | dict(_flatten(value, f"{key}."))
        else:
            spelled[key] = value
    return spelled


def _is_table_by_column(key: str) -> bool:
    return key in (*_BY_COLUMN, "select") or key.rpartition(".")[0] == "score"


def resolve_keys(
    name: str, file: str | None, values: dict[str, Any], overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """The keys that hold in the end, each of its own type, with paths absolute and `out` set."""
    folders = dict.fromkeys(values, os.path.dirname(file or "")) | dict.fromkeys(overrides, "")
    values = overridden(values, overrides)
    of_steps = {key: values.pop(key) for key in list(values) if split_step_key(key)}
    values = {key: value for key, value in values.items() if value is not None}
    values = {key: convert(key, value, _type_of(key)) for key, value in values.items()}
    if values.keys() & CHAT_FIELDS and "pack.mode" not in values:
        values["pack.mode"], folders["pack.mode"] = "best_fit", ""  # It keeps conversations whole.
    if "source.target_field" in values and "pack.mode" not in values:
        values["pack.mode"], folders["pack.mode"] = "pairs", ""  # The others learn the inputs too.
    if overrides.keys() & {"pack.mode", "pack.overflow"}:
        foreign = inapplicable_keys(values.get("pack.mode", "concat"), values.get("pack.overflow"))
        for key in {f"pack.{key}" for key in foreign} - overrides.keys():
            values.pop(key, None)
    if "source.copy" in values and "source.hub" not in values:
        values.pop("source.builtin", None)
        values["source.train"] = (values.pop("source.copy"),)
        folders["source.train"] = folders["source.copy"]
    on_hub = "source.hub" in values
    values = {key: _anchor(key, value, folders[key], on_hub) for key, value in values.items()}
    for key, value in of_steps.items():
        step, setting = split_step_key(key) or ("", "")
        (anchored,) = _anchor("clean.steps", [{setting: value}], folders[key], on_hub)
        steps = values.get("clean.steps", ())
        values["clean.steps"] = with_setting(steps, step, setting, anchored[setting])
    if "out" not in overrides:
        values["out"] = _default_out(name, values)
    return values


def single_recipe(
    name: str, file: str | None, target: str, values: dict[str, Any], out_is_given: bool
) -> Recipe:
    default = _default_out(name, {key: value for key, value in values.items() if key != "out"})
    if file or values["out"] != default:
        return make_recipe(Recipe, values, file)
    named = {"input": named_input(target), "out_is_given": out_is_given}
    return make_recipe(NamedAfterInput, values | named, file)


def make_recipe(kind: type[Recipe], values: Mapping[str, Any], file: str | None) -> Recipe:
    sizes_rows = bool(values.keys() & CHAT_FIELDS) and "pack.seq_len" not in values
    implied = {"sizes_rows": sizes_rows, "sets_eos": "tokenizer.eos" in values}
    try:
        return msgspec.convert(_nest(values) | implied, kind)
    except msgspec.ValidationError as error:
        raise UsageError(f"{file or 'The settings'}: {error}".replace("$.", "")) from None


def split_key(key: str) -> tuple[str | None, str]:
    """Which source of a mix a key is for, if just one, and the ordinary key that it stands for."""
    if not (match := _KEY_OF_A_SOURCE.fullmatch(key)):
        return None, key
    name, rest = match.groups()
    if rest == "weight":
        return name, WEIGHT
    return name, rest if rest.partition(".")[0] in _OF_A_SOURCE else f"source.{rest}"


def parse_setting(text: str) -> tuple[str, Any]:
    """`KEY=VALUE` from the command line. VALUE is TOML or bare text; an empty one unsets KEY."""
    key, found, raw = text.partition("=")
    if not found:
        raise UsageError(f"--set takes KEY=VALUE, such as pack.seq_len=2048, not {text!r}.")
    _check_keys({key: raw}, "")
    try:
        value = _parse_toml(f"value = {raw}")["value"]
        for reading in value, raw:
            with suppress(UsageError):
                return key, convert(key, reading, _type_of(split_key(key)[1]))
    except RecursionError:
        raise UsageError(f"--set {key} is nested too deeply. If it is text, quote it.") from None
    except ValueError:
        return key, raw or None
    return key, value  # It is refused with the rest of the recipe, where its source is known.


def _starting_point(targets: Sequence[str]) -> tuple[str, str | None, dict[str, Any]]:
    """The dataset's name, the recipe file if there is one, and the keys that it sets."""
    if not targets:
        raise UsageError("Name a recipe, a Hub dataset or some paths.")
    first = targets[0]
    if any(map(is_recipe, targets)):
        if len(targets) > 1:
            raise UsageError("Give a recipe or paths, not both. --source gives a recipe its input.")
        file = str(shipped_recipes().get(first, first))
        return Path(file).stem, file, _read_keys(file)
    if len(targets) == 1 and _is_hub_id(first):
        return first.split("/")[1], None, {"source.hub": first}
    if re.fullmatch(r"[\w-]+", first) and not os.path.exists(first):
        raise UsageError(
            f"There is no recipe, file or folder named {first}."
            f"{did_you_mean(first, shipped_recipes())} `prep recipes` lists the recipes."
        )
    name = _NOT_IN_OUT.sub("", named_input(first).rpartition("/")[2])
    folder, _, version = first.rpartition("@")
    if os.path.isdir(folder) and re.fullmatch(r"[0-9a-f]+", version) and not os.path.exists(first):
        name = f"{os.path.basename(os.path.abspath(folder))}-{version}"  # A dataset's version.
    return name or "corpus", None, {"source.train": list(targets)}


def named_input(target: str) -> str:
    """A target in full, up to the last part that is not a pattern, and with no credentials."""
    if _is_hub_id(target):
        return target
    path = target.partition("?")[0] if "://" in target else os.path.abspath(target)
    parts = [part.rpartition("@")[2] for part in path.rstrip("/").split("/")]
    while parts and glob.has_magic(parts[-1]) and not os.path.exists(target):
        parts.pop()
    return "/".join(parts)


def _is_hub_id(target: str) -> bool:
    # A missing `corpus/news` beside an existing `corpus` is a mistake, not a Hub dataset.
    local = os.path.exists(target.split("/")[0]) or has_corpus_suffix(target)
    return bool(_HUB_ID.fullmatch(target)) and not local


def _read_keys(file: str) -> dict[str, Any]:
    try:
        data = Path(file).read_bytes()
        text = data.decode(json.detect_encoding(data))
        if _DEEP_KEY.search(text):
            raise RecursionError
        return dict(_flatten(_parse_toml(text)))
    except RecursionError:
        raise UsageError(
            f"{file} is nested too deeply to be a recipe. See docs/recipes.md."
        ) from None
    except OSError as error:
        raise UsageError(f"Cannot read the recipe {file}: {error.strerror}.") from None
    except ValueError as error:
        raise UsageError(f"{file} is not valid TOML in UTF-8: {error}.") from None


def _parse_toml(text: str) -> dict[str, Any]:
    import tomllib  # Late, since a build from paths and flags has none to read.

    return tomllib.loads(text)


def _default_out(name: str, values: dict[str, Any]) -> str:
    out: str = values.get("out", os.path.abspath(f"data/{name}"))
    if "source.limit" in values:
        return f"{out}-first-{values['source.limit']}"
    return f"{out}-shards" if out in values.get("source.train", ()) else out


def _key_types(kind: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key in dataclasses.fields(kind):
        tables = list(filter(dataclasses.is_dataclass, (key.type, *get_args(key.type))))
        if tables:
            yield from _key_types(tables[0], f"{prefix}{key.name}.")
        else:
            yield prefix + key.name, key.type


_TYPES = dict(_key_types(Recipe)) | {WEIGHT: float}
del _TYPES["sizes_rows"], _TYPES["sets_eos"], _TYPES["carried_tokenizer"]


def _type_of(key: str) -> Any:
    """None if there is no such key."""
    if split_step_key(key):
        return Any  # The step checks its own settings.
    if key == "select":
        return dict[str, Any]
    if key.startswith("select.top."):
        return get_args(_TYPES["select.top"])[1]
    if key.startswith("score."):
        return Any if key.count(".") > 1 else dict[str, Any]
    return Any if key.startswith(f"{_VARIABLES}.") else _TYPES.get(key)


def _check_keys(values: Mapping[str, Any], where: str) -> None:
    for key in values:
        if _type_of(split_key(key)[1]):
            continue
        hint = did_you_mean(key, _TYPES) or " See docs/recipes.md."
        if split_key(key)[1].startswith("clean.steps."):
            hint = " Name a step and its setting, as in clean.steps.gopher_quality.min_words."
        elif key.startswith("sources"):
            own = [
                k.removeprefix("source.") for k in _TYPES if k.startswith(("source", *_OF_A_SOURCE))
            ]
            hint = did_you_mean(key.split(".", 2)[-1], [*own, "weight"]) + (
                " A [sources.NAME] table holds a weight, the keys of [source], and those of "
                "[clean], [score] and [select], as in clean.KEY. All sources share the rest."
            )
        raise UsageError(f"{where}unknown key {key}.{hint}")


def _anchor(key: str, value: Any, folder: str, on_hub: bool) -> Any:
    """Make the keys that hold local paths absolute."""

    def absolute(path: str) -> str:
        if "://" in path:
            return path
        return os.path.abspath(os.path.join(folder, os.path.expanduser(path)))

    def in_step(name: str, value: Any) -> Any:
        if name in _STEP_PATHS and isinstance(value, list | tuple):
            return [in_step(name, each) for each in value]
        is_path = name in _STEP_PATHS and isinstance(value, str | os.PathLike)
        return absolute(os.fspath(value)) if is_path else value

    if key == "clean.steps":
        return [
            step if isinstance(step, str) else {k: in_step(k, v) for k, v in step.items()}
            for step in value
        ]
    if key in ("source.train", "source.val") and not on_hub:
        return tuple(map(absolute, value))
    if match := _SCORE_PATH.fullmatch(key):
        if match[1] != "transformer":
            return in_step("model", value)
        name = os.fspath(value) if isinstance(value, os.PathLike) else value  # Or a Hub id.
        is_name = isinstance(name, str)
        local = is_name and (name.startswith((".", "/", "~")) or os.path.exists(absolute(name)))
        return absolute(name) if local else name
    if key == "tokenizer.name":
        pathlike = value.startswith((".", "/", "~")) or value.endswith((".json", ".model"))
        local = value != "bytes" and (pathlike or os.path.exists(absolute(value)))
        return absolute(value) if local else value
    if key == "tokenizer.chat_template":
        return value if isinstance(value, bool) or value == CHATML else absolute(value)
    paths = ("out", "source.copy", "clean.function", "clean.exclude", "tokenizer.train.save")
    return absolute(value) if key in paths else value


def _within(key: str, table: str) -> bool:
    return key == table or key.startswith(f"{table}.")


def _flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if prefix == "sources." and value == {}:  # Or an empty source would go unnoticed.
            yield f"{prefix}{key}.weight", None
        elif isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _nest(values: Mapping[str, Any]) -> dict[str, Any]:
    root: dict[str, Any] = {}
    for key, value in values.items():
        # A column's name may hold dots.
        *tables, leaf = key.split(".", 2 if key.startswith("select.top.") else -1)
        table = root
        for name in tables:
            table = table.setdefault(name, {})
        table[leaf] = value
    return root

"""A recipe with `[sources.NAME]` tables -> an ordinary recipe for each source, and its weight."""

import contextlib
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from prep.core.alerts import prefixed
from prep.core.errors import DataError, MissingExtra, ShardmillError, TryLater, UsageError
from prep.core.printable import did_you_mean
from prep.dataset.manifest import SOURCE_NAME
from prep.recipe.loading import (
    CHAT_FIELDS,
    WEIGHT,
    Recipe,
    make_recipe,
    overridden,
    read_targets,
    resolve_keys,
    single_recipe,
    spelled_out,
    split_key,
)
from prep.recipe.step_keys import split_step_key, step_names

_MOST_SOURCES = 1000  # Each is compared with all those before it.
# What the mix's own folder holds or may come to hold, beside its sources.
_RESERVED = ("cache", "exclusions", "hold", "lock", "pins", "shards", "tmp", "versions")
_NAME_THE_INPUT = ("hub", "config", "revision", "copy", "builtin", "train", "val")
# A takedown must reach every source, and only signatures of one kind can be compared.
_SHARED = ("clean.exclude", "clean.minhash")
# In a message: a key that one source can set, or a flag other than those for running.
_SETTING = re.compile(
    r"\b(source|clean|score|select)\.\w|--(?!allow-shrink|release|workers|executor)\w"
)

Keys = dict[str, Any]


@dataclass(frozen=True)
class MemberRecipe(Recipe):
    """Builds one source of a mix, into a subfolder of the mix."""

    @property
    def top_folder(self) -> str:
        return self.out.rpartition("/")[0]


@dataclass(frozen=True)
class MixRecipe:
    out: str
    sources: Mapping[str, Recipe]  # In the order written.
    weights: Mapping[str, float]

    @property
    def first(self) -> Recipe:
        """For the settings that all the sources share, such as the tokenizer."""
        return next(iter(self.sources.values()))


def load_any_recipe(targets: Sequence[str], overrides: Mapping[str, Any]) -> Recipe | MixRecipe:
    """`overrides` has dotted keys. Its paths start at the current folder; None unsets a key.

    An override comes before the file, and a source's own key before the shared one.
    """
    overrides = spelled_out(overrides)
    stem, file, values = read_targets(targets, overrides)
    (shared, own), (shared_flags, own_flags) = _by_source(values), _by_source(overrides)
    for name in own_flags.keys() - own.keys():
        raise UsageError(f"The recipe has no [sources.{name}].{did_you_mean(name, own)}")
    if not own:
        values = resolve_keys(stem, file, values, overrides)
        return single_recipe(stem, file, targets[0], values, "out" in overrides)

    _check_names(list(own), f"{file}: ")
    _check_shared(shared | shared_flags, next(iter(own)))
    for_steps = {key: shared_flags.pop(key) for key in list(shared_flags) if split_step_key(key)}
    keys, unused = {}, set(for_steps)
    for name in own:
        flags = own_flags.get(name, {})
        _check_own(own[name] | flags, name)
        written = overridden(shared, own[name])
        with naming_source(name):
            flags = overridden(shared_flags, flags)
            keys[name] = resolve_keys(stem, file, written, flags)
            if fitting := _for_listed_steps(for_steps, keys[name]):
                keys[name] = resolve_keys(stem, file, written, fitting | flags)
                unused -= fitting.keys()
    for key in unused:
        raise UsageError(f"{key} is set, but no source has that step in its clean.steps.")
    weights = {name: each.pop(WEIGHT, None) for name, each in keys.items()}
    _check_weights(weights)

    inputs = [path for each in keys.values() for path in each.get("source.train", ())]
    out = resolve_keys(stem, file, shared | {"source.train": inputs}, shared_flags)["out"]
    out = out.rstrip("/")
    near = [name for name, each in keys.items() if each.get("clean.dedup") == "near"]
    has_chats = any(each.keys() & CHAT_FIELDS for each in keys.values())
    all_pairs = all("source.target_field" in each for each in keys.values())
    sources = {}
    for name, each in keys.items():
        if near and name not in near:
            each = {key: value for key, value in each.items() if "clean.minhash." not in key}
        if has_chats and not each.get("tokenizer.chat_template"):
            each["tokenizer.chat_template"] = True  # All get its markers, to share one tokenizer.
        if each.get("pack.mode") == "pairs" and not all_pairs:
            each.setdefault("pack.causal", True)  # So that its rows have the form of the others'.
        if "tokenizer.train.vocab_size" in each and "://" not in out:
            each.setdefault("tokenizer.train.save", os.path.join(out, "tokenizer.model"))
        with naming_source(name):
            sources[name] = make_recipe(MemberRecipe, each | {"out": f"{out}/{name}"}, file)
    return MixRecipe(out, sources, weights)


@contextlib.contextmanager
def naming_source(name: str) -> Iterator[None]:
    """Have errors and warnings say which source they are about."""
    try:
        with prefixed(f"Source {name}: "):
            yield
    except MissingExtra:
        raise
    except ShardmillError as error:
        kinds = TryLater, UsageError, DataError, ShardmillError
        kind = next(kind for kind in kinds if isinstance(error, kind))
        # A flag would apply to every source.
        advice = f"\nA setting for this source alone goes under [sources.{name}]."
        raise kind(f"Source {name}: {error}{advice * bool(_SETTING.search(str(error)))}") from error


def _by_source(values: Mapping[str, Any]) -> tuple[Keys, dict[str, Keys]]:
    """The keys for all sources, and each source's own."""
    shared, own = Keys(), dict[str, Keys]()
    for written, value in values.items():
        name, key = split_key(written)
        (shared if name is None else own.setdefault(name, {}))[key] = value
    return shared, own


def _for_listed_steps(step_keys: Keys, source: Keys) -> Keys:
    """A flag for a step applies to every source that has that step."""
    prefixes = tuple(f"clean.steps.{name}." for name in step_names(source.get("clean.steps", ())))
    return {key: value for key, value in step_keys.items() if key.startswith(prefixes)}


def _check_names(names: list[str], where: str) -> None:
    if len(names) > _MOST_SOURCES:
        raise UsageError(
            f"{where}{len(names):,} sources are past the limit of {_MOST_SOURCES:,}. Give those "
            "that can share a weight to one source, whose train key takes a list."
        )
    folded = [name.lower() for name in names]  # As some file systems compare them.
    for name in names:
        if not SOURCE_NAME.fullmatch(name):
            problem = "Use up to 64 ASCII letters, digits, _ and -, starting with a letter or digit"
        elif name.lower() in _RESERVED:
            problem = "The mix has a use of its own for that name, so choose another"
        elif folded.count(name.lower()) > 1:
            problem = "Another source differs from it only in case, so rename one"
        else:
            continue
        raise UsageError(f"{where}a source's folder cannot be called {name!r}. {problem}.")


def _check_shared(keys: Keys, example: str) -> None:
    for key in _NAME_THE_INPUT:
        if keys.get(f"source.{key}") is not None:
            raise UsageError(
                f"source.{key} is set, but each source of a mix has its own input. Name the "
                f"source, as in sources.{example}.{key}, in the recipe or with --set."
            )


def _check_own(keys: Keys, name: str) -> None:
    for key in keys:
        if key.startswith(_SHARED):
            raise UsageError(
                f"sources.{name}.{key} is set, but all the sources of a mix share one. "
                f"Set {key} for the whole recipe."
            )


def _check_weights(weights: Mapping[str, Any]) -> None:
    for name, weight in weights.items():
        if weight is None or not 0 <= weight < math.inf:
            raise UsageError(
                f"sources.{name}.weight is {'not set' if weight is None else weight}. "
                "Give each source its share of the rows, as a number such as 0.7 or 3."
            )
    if not any(weights.values()):
        raise UsageError("Every source has a weight of 0. Give at least one a weight above 0.")

"""`prep.build`, and the choice between building a dataset and building a mix."""

import contextlib
import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

from prep.builder.pipeline import Options, build_dataset
from prep.builder.result import BuildResult
from prep.core.alerts import recording
from prep.core.errors import StartOver
from prep.recipe.loading import Recipe
from prep.recipe.mix import MixRecipe
from prep.tasks.executor import Executor, ExecutorKind

Location = str | os.PathLike[str]


def build(
    source: Location | Iterable[Any],
    out: Location | None = None,
    *,
    set: Mapping[str, Any] | None = None,
    workers: int | None = None,
    executor: ExecutorKind = "auto",
    address: str | None = None,
    dry_run: bool = False,
    keep: int | None = None,
    allow_shrink: bool = False,
    tokenizer: Location | object | None = None,
) -> BuildResult:
    """Build or update a dataset or a mix, as `prep build` does.

    `source` is a recipe's name or file, a Hub id, or paths. Or it is the data: a `datasets.Dataset`
    or `DatasetDict`, a DataFrame, an Arrow table, or an iterable of records or texts. `tokenizer`
    is a Hub id, a path or a loaded tokenizer. `set` overrides recipe keys, as in
    `{"pack.seq_len": 2048}`. Expected failures raise `ShardmillError`.
    """
    from prep.builder import arguments  # Late, so that the command does not wait for it.

    options = Options(executor, workers, address, dry_run, keep, allow_shrink)
    overrides = dict(set or {}) | ({} if out is None else {"out": out})
    with ExitStack() as saved:
        if tokenizer is not None:
            overrides["tokenizer.name"] = saved.enter_context(arguments.tokenizer_name(tokenizer))
        return run_build(arguments.recipe_for(source, overrides), options)


@recording()
def run_build(recipe: Recipe | MixRecipe, options: Options) -> BuildResult:
    while True:
        with contextlib.suppress(StartOver):  # All that is done and still valid is in the cache.
            return _attempt(recipe, options)


def _attempt(recipe: Recipe | MixRecipe, options: Options) -> BuildResult:
    if isinstance(recipe, MixRecipe):
        from prep.builder.mix import build_mix  # Late, so that one dataset does not wait for it.

        return build_mix(recipe, options)
    executor = Executor(options.executor, options.workers, options.address)
    return build_dataset(recipe, options, executor)

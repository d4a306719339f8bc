"""prep build, recipes and tokenizer train: the commands that take a recipe."""

import argparse
import contextlib
import dataclasses
import gc
import json
import logging
import sys
import time
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from prep.cli.arguments import Commands, add_source_flags, overrides, positive
from prep.cli.extras import install_and_restart
from prep.cli.output import after_publishing, say
from prep.core.alerts import prefixed
from prep.core.errors import MissingExtra, ShardmillError, TryLater, UsageError
from prep.core.printable import one_line

if TYPE_CHECKING:
    from prep.builder.result import BuildResult
    from prep.recipe.loading import Recipe
    from prep.recipe.mix import MixRecipe

log = logging.getLogger(__name__)


def add_parsers(commands: Commands) -> None:
    parser = commands.add_parser(
        "build",
        help="build or update a dataset",
        description="Build a dataset, or bring it up to date. Only what changed is tokenized.",
    )
    add = parser.add_argument
    add("targets", nargs="+", metavar="RECIPE|PATH", help="recipes, a Hub id, or paths and URLs")
    add("--out", metavar="DIR", help="a folder or s3://... (data/NAME)")

    add = add_source_flags(parser).add_argument
    add("--val", dest="source.val", metavar="PATH", action="append", help="validation input")
    add("--tokenizer", dest="tokenizer.name", metavar="T", help="a Hub id, a path, or bytes")
    add("--max-bad", dest="source.max_bad", metavar="N|P%", help="bad records to allow (0)")
    add("--limit", dest="source.limit", metavar="N", type=positive, help="only the first N")

    add = parser.add_argument_group("running").add_argument
    add("--workers", metavar="N", type=positive, help="tasks at once (the usable CPUs)")
    add("--executor", choices=("auto", "ray", "inline"), default="auto")
    add("--address", metavar="RAY", help="join this Ray cluster (RAY_ADDRESS)")
    add("--dry-run", action="store_true", help="say what would be built, and why")
    add("--keep", metavar="N", type=positive, help="then remove all but the newest N versions")
    add("--allow-shrink", action="store_true", help="publish even if most records are gone")

    add = parser.add_argument_group("output").add_argument
    add("--json", action="store_true", help="print one JSON object for each dataset")
    add("--quiet", action="store_true", help="print only warnings and errors")
    add("--metrics", metavar="FILE", type=Path, help="keep a Prometheus textfile up to date")
    parser.set_defaults(run=_build_all)

    parser = commands.add_parser("recipes", help="list the recipes that are known by name")
    parser.set_defaults(run=_recipes)

    parent = commands.add_parser("tokenizer", help="train a tokenizer")
    actions = parent.add_subparsers(metavar="ACTION", required=True)
    parser = actions.add_parser("train", help="train a SentencePiece model on a sample")
    add, key = parser.add_argument, "tokenizer.train."
    add("targets", nargs="+", metavar="SOURCE", help="a recipe, a Hub id, or paths and URLs")
    add("--vocab-size", dest=key + "vocab_size", metavar="N", type=positive, required=True)
    add("--out", metavar="FILE", type=Path, required=True, help="the .model file to write")
    add("--model", dest=key + "model", choices=("bpe", "unigram"), help="(bpe)")
    add("--sample-mb", dest=key + "sample_mb", metavar="MB", type=float, help="of text (100)")
    add("--seed", dest=key + "seed", metavar="N", type=int, help="chooses the sample (0)")
    add_source_flags(parser)
    parser.set_defaults(run=_train_tokenizer)


def _import_builder() -> None:
    """Imports make many objects and no garbage, so the collector is kept from searching them."""
    gc.disable()
    try:
        import_module("numpy")  # First, because it loads more slowly deep in a chain of imports.
        import_module("prep.builder.api")
    finally:
        gc.freeze()
        gc.unfreeze()  # They are now in the oldest generation, which is seldom searched.
        gc.enable()


def _build_all(args: argparse.Namespace) -> int:
    _import_builder()
    from prep.recipe.loading import is_recipe
    from prep.store import open_output
    from prep.versions.folder import is_dataset

    if args.metrics and args.metrics.is_dir():
        raise UsageError(f"--metrics takes a file, such as {args.metrics}/shardmill.prom.")
    if len(args.targets) == 1 or not all(map(is_recipe, args.targets)):
        _build(args, _load(args, args.targets, args.out))
        return 0
    if args.out and is_dataset(open_output(args.out)):
        raise UsageError(
            f"{args.out} is a dataset, but with several recipes --out is the folder above theirs. "
            "Choose another, or give each recipe its own `out`."
        )
    codes, outs = set(), set()
    for target in args.targets:
        try:
            recipe = _load(args, [target], args.out and f"{args.out}/{Path(target).stem}")
            if recipe.out in outs:
                raise UsageError(f"An earlier recipe also builds {recipe.out}. Give one an `out`.")
            outs.add(recipe.out)
            with prefixed(f"{one_line(target)}: "):
                _build(args, recipe)
        except ShardmillError as error:
            if isinstance(error, MissingExtra):
                install_and_restart(error.extra)
            log.error("%s: %s", one_line(target), error)
            codes.add(error.exit_code)
        except Exception:
            log.exception("%s: an unexpected failure", one_line(target))
            codes.add(1)
    # "Try later" is the verdict only if nothing worse happened.
    return min(codes, key=lambda code: (code == TryLater.exit_code, code), default=0)


def _load(args: argparse.Namespace, targets: list[str], out: str | None) -> "Recipe | MixRecipe":
    from prep.recipe.loading import is_recipe
    from prep.recipe.mix import load_any_recipe

    recipe = None
    try:
        recipe = load_any_recipe(targets, overrides(args) | ({"out": out} if out else {}))
    finally:
        if args.metrics and not args.dry_run and is_recipe(targets[0]):
            from prep.report.metrics import update_recipe_metric

            update_recipe_metric(args.metrics, targets[0], valid=recipe is not None)
    return recipe


def _build(args: argparse.Namespace, recipe: "Recipe | MixRecipe") -> None:
    from prep.builder.api import run_build
    from prep.builder.pipeline import Options
    from prep.cli.summary import print_summary

    options = Options(
        args.executor,
        args.workers,
        args.address,
        args.dry_run,
        args.keep,
        args.allow_shrink,
        not args.quiet,
    )
    started = time.monotonic()
    result: BuildResult | None = None
    try:
        with contextlib.redirect_stdout(sys.stderr):  # The user's function may print.
            result = run_build(recipe, options)
    finally:
        if args.metrics and not args.dry_run:
            from prep.report.metrics import update_metrics

            update_metrics(args.metrics, recipe.out, result is not None, time.monotonic() - started)
    with contextlib.nullcontext() if args.dry_run else after_publishing():
        if args.json:
            print(json.dumps(dataclasses.asdict(result)), flush=True)
        elif not args.quiet:
            print_summary(result, recipe)


def _recipes(args: argparse.Namespace) -> int:
    from prep.recipe.loading import shipped_recipes

    recipes = shipped_recipes()
    width = max(map(len, recipes))
    for name, file in recipes.items():
        print(f"{name:{width}}  {file.read_text().splitlines()[0].removeprefix('# ')}")
    return 0


def _train_tokenizer(args: argparse.Namespace) -> int:
    from prep.builder.tokenizer_training import train_on_mix, train_tokenizer
    from prep.recipe.mix import MixRecipe, load_any_recipe
    from prep.sources import list_sources

    if args.out.exists():
        raise UsageError(
            f"{args.out} exists, and datasets may depend on its ids. Remove it, or change --out."
        )
    recipe = load_any_recipe(args.targets, overrides(args))
    if isinstance(recipe, MixRecipe):
        train_on_mix(recipe, args.out)
    else:
        listing = list_sources(recipe.source, exclude=recipe.out)
        train_tokenizer(recipe.with_source(listing.card_settings), listing, args.out)
    say(f"Wrote {args.out}. Use it with: prep build ... --tokenizer {args.out}")
    return 0

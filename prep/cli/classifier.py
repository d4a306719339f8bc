"""prep classifier train."""

import argparse
import dataclasses
import json
import math
from pathlib import Path
from typing import TYPE_CHECKING

from prep.cli.arguments import Commands, add_source_flags, overrides
from prep.cli.output import say
from prep.core.errors import UsageError

if TYPE_CHECKING:
    from prep.classifier.examples import Examples


def add_parsers(commands: Commands) -> None:
    parent = commands.add_parser("classifier", help="train a quality classifier")
    parser = parent.add_subparsers(metavar="ACTION", required=True).add_parser(
        "train",
        help="train a fastText classifier with the labels good and bad",
        description="Train a fastText classifier with the labels good and bad: on examples of "
        "each, or to imitate a column of a scored dataset.",
    )
    add = parser.add_argument_group("from examples: a recipe, a Hub id, or paths").add_argument
    for flag in "--good", "--bad":
        add(flag, metavar="SOURCE", nargs="+", action="extend")
    add = parser.add_argument_group("from a scored dataset").add_argument
    add("dataset", nargs="?", metavar="DIR", help="a folder or a URL, with or without @VERSION")
    add("--column", metavar="NAME")
    add("--at", metavar="X", type=float, help="documents with this value or more are good")

    add = parser.add_argument
    add("--out", metavar="FILE", type=Path, required=True, help="the .bin file to write")
    add("--sample-mb", metavar="MB", type=float, default=100, help="the most text to use (100)")
    add("--json", action="store_true", help="print the held-out figures as JSON")
    add = add_source_flags(parser).add_argument
    add("--max-bad", dest="source.max_bad", metavar="N|P%", help="bad records to allow (0)")
    parser.set_defaults(run=_train)


def _train(args: argparse.Namespace) -> int:
    from prep import classifier

    _check(args)
    classifier.require_libraries()
    report = classifier.train(_examples(args), args.out)
    if args.json:
        print(json.dumps({"path": str(args.out), **dataclasses.asdict(report)}))
        return 0
    say(f"Trained on {report.good:,} good and {report.bad:,} bad documents.")
    say(
        f"On {report.held_out:,} that a first fit held out: precision {report.precision:.3f}, "
        f"recall {report.recall:.3f}, AUC {report.auc:.3f}"
    )
    entry = f'quality = {{ fasttext = {json.dumps(str(args.out))}, label = "good" }}'
    say(f"Wrote {args.out}. Use it under [score]: {entry}")
    return 0


def _check(args: argparse.Namespace) -> None:
    from prep.steps.fasttext_file import starts_like_a_model

    given = [each is not None for each in (args.good, args.bad, args.dataset, args.column, args.at)]
    if given not in ([True] * 2 + [False] * 3, [False] * 2 + [True] * 3):
        raise UsageError("Give either --good and --bad, or a dataset with --column and --at.")
    if args.dataset and overrides(args):
        raise UsageError("The settings for reading go with --good and --bad, not with a dataset.")
    if not 0 < args.sample_mb < math.inf:
        raise UsageError("--sample-mb must be a number above 0.")
    if args.out.exists() and not (args.out.is_file() and starts_like_a_model(args.out)):
        raise UsageError(f"{args.out} exists, and is not a fastText model. Choose another --out.")


def _examples(args: argparse.Namespace) -> "Examples":
    from prep.classifier import examples
    from prep.dataset import open_dataset
    from prep.recipe.mix import load_any_recipe

    if args.dataset is not None:
        dataset = open_dataset(args.dataset)
        return examples.from_column(dataset, args.column, args.at, args.sample_mb)
    good, bad = (load_any_recipe(targets, overrides(args)) for targets in (args.good, args.bad))
    return examples.from_sources(good, bad, args.sample_mb)

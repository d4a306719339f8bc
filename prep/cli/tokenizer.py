"""prep tokenizer train"""

import argparse
from pathlib import Path

from prep.cli.common import Commands, positive
from prep.cli.source_flags import add_source_flags, overrides
from prep.errors import UsageError


def add_parser(commands: Commands) -> None:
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
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from prep.builder.tokenizer_training import train_tokenizer
    from prep.recipe import load_recipe
    from prep.sources import list_sources

    if args.out.exists():
        raise UsageError(
            f"{args.out} exists, and datasets may depend on its ids. Remove it, or change --out."
        )
    recipe = load_recipe(args.targets, overrides(args))
    train_tokenizer(recipe, list_sources(recipe.source, exclude=recipe.out), args.out)
    print(f"Wrote {args.out}. Use it with: prep build ... --tokenizer {args.out}")
    return 0

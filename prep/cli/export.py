"""prep export"""

import argparse
import sys

from prep.cli.common import Commands, positive
from prep.cli.show import add_pack_flags, pack_keys
from prep.export import FORMATS, Job, export
from prep.printable import printable


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser("export", help="write a dataset in another trainer's format")
    parser.add_argument("dataset", metavar="DIR[@VERSION]")
    parser.add_argument("--format", required=True, choices=FORMATS)
    parser.add_argument(
        "--to", required=True, metavar="DIR", help="a new folder, or an earlier export to replace"
    )
    parser.add_argument("--shard-tokens", type=positive, metavar="N", help="the most in one file")
    parser.add_argument(
        "--shuffle", type=int, metavar="SEED", help="shuffle across the whole of each split"
    )
    add_pack_flags(parser, "for parquet")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from tqdm import tqdm

    from prep.dataset import open_dataset

    dataset = open_dataset(args.dataset)
    tokens = sum(dataset[name].tokens for name in dataset)
    hidden = not sys.stderr.isatty()
    with tqdm(total=tokens, unit=" tokens", unit_scale=True, leave=False, disable=hidden) as bar:
        job = Job(
            dataset, args.format, args.shard_tokens, args.shuffle, pack_keys(args), bar.update
        )
        sizes = export(job, args.to).values()
    files = f"{len(sizes):,} file{'s' * (len(sizes) != 1)}, {sum(sizes) / 1e6:,.1f} MB"
    print(f"Exported version {dataset.version} to {printable(args.to)}: {files}")
    return 0

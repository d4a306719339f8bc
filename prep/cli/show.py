"""prep show"""

import argparse
import json
from typing import Any, get_args

from prep.cli.common import Commands, positive
from prep.errors import UsageError
from prep.packing.settings import Mode
from prep.printable import printable


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser(
        "show", help="decode a document or a row, and say where it is from"
    )
    parser.add_argument("dataset", metavar="DIR[@VERSION]")
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("--doc", type=int, metavar="N", help="counted from 0; -1 is the last")
    which.add_argument("--row", type=int, metavar="N", help="likewise, before any shuffling")
    parser.add_argument("--split", default="train", metavar="S", help="train (default) or val")
    add_pack_flags(parser, "for --row")
    parser.add_argument("--json", action="store_true", help="print one object, with the ids")
    parser.set_defaults(run=run)


def add_pack_flags(parser: argparse.ArgumentParser, use: str) -> None:
    default = "by default the recipe's"
    parser.add_argument("--pack", choices=get_args(Mode), help=f"{use}: the layout; {default}")
    parser.add_argument(
        "--seq-len", type=positive, metavar="N", help=f"{use}: tokens in a row; {default}"
    )


def pack_keys(args: argparse.Namespace) -> dict[str, Any]:
    keys = {"mode": args.pack, "seq_len": args.seq_len}
    return {key: value for key, value in keys.items() if value is not None}


def run(args: argparse.Namespace) -> int:
    from prep.dataset import open_dataset
    from prep.report.passages import Passage, Row, read_document, read_row
    from prep.report.terminal import describe_passage, describe_row

    split = open_dataset(args.dataset)[args.split]
    shown: Passage | Row
    if args.row is not None:
        shown = read_row(split.rows(**pack_keys(args)), args.row)
        text = describe_row(shown, split.name)
    elif pack_keys(args):
        raise UsageError("--pack and --seq-len shape rows. Use them with --row, not --doc.")
    else:
        shown = read_document(split, args.doc)
        text = describe_passage(shown, split.name)
    about = {"version": split.dataset.version, "split": split.name}
    print(json.dumps(about | vars(shown), default=vars) if args.json else printable(text))
    return 0

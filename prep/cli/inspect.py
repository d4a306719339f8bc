"""prep inspect"""

import argparse
import json
from pathlib import Path

from prep.cli.common import Commands, positive
from prep.printable import printable


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser("inspect", help="count and describe what a dataset holds")
    parser.add_argument("dataset", metavar="DIR[@VERSION]")
    parser.add_argument(
        "--seq-len", type=positive, metavar="N", help="tokens in a row; by default the recipe's"
    )
    parser.add_argument(
        "--global-batch", type=positive, metavar="N", help="rows in a batch, to count batches"
    )
    parser.add_argument("--json", action="store_true", help="print one object, for scripts")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a page with charts")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from prep.dataset import open_dataset
    from prep.report.summary import summarize
    from prep.report.terminal import describe_summary

    dataset = open_dataset(args.dataset)
    summary = summarize(dataset, args.seq_len, args.global_batch)
    if args.html:
        from prep.report.page import write_page

        write_page(dataset, summary, args.html)
    print(json.dumps(summary.as_table()) if args.json else printable(describe_summary(summary)))
    return 0

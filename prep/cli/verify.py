"""prep verify"""

import argparse

from prep.cli.common import Commands
from prep.errors import DataError


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser("verify", help="check every checksum, index and id")
    parser.add_argument("dataset", metavar="DIR[@VERSION]")
    parser.add_argument("--quiet", action="store_true", help="print nothing on success")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from prep.maintenance.verify import verify

    verdict = verify(args.dataset)
    if verdict.faults:
        listed = "".join(f"\n  {name}: {fault}" for name, fault in verdict.faults.items())
        raise DataError(
            f"Version {verdict.version} of {args.dataset} is damaged:{listed}\n"
            "Run its build or its `prep sync` again, which writes these files anew."
        )
    if not args.quiet:
        print(f"Version {verdict.version} is whole: {verdict.files:,} files checked.")
    return 0

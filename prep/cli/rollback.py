"""prep rollback"""

import argparse
import shlex

from prep.cli.common import Commands


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser("rollback", help="go back to an earlier version, and hold it")
    parser.add_argument("dataset", metavar="DIR")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument(
        "version", metavar="VERSION", nargs="?", help="(the one before the current)"
    )
    choice.add_argument("--release", action="store_true", help="let builds publish again")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from prep.maintenance.rollback import release, roll_back
    from prep.storage import open_storage

    storage = open_storage(args.dataset)
    if args.release:
        release(storage)
        print(f"The next build of {args.dataset} will publish its result.")
    else:
        version = roll_back(storage, args.version)
        command = f"prep rollback {shlex.quote(args.dataset)} --release"
        print(f"{args.dataset} is at version {version}, and stays there until: {command}")
    return 0

"""prep sync"""

import argparse

from prep.cli.common import Commands


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser("sync", help="copy a version to or from an object store")
    parser.add_argument("origin", metavar="FROM[@VERSION]", help="a folder or s3://...")
    parser.add_argument("destination", metavar="TO", help="a folder or s3://...")
    parser.add_argument("--quiet", action="store_true", help="print nothing on success")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from prep.maintenance.sync import sync

    done = sync(args.origin, args.destination)
    if not args.quiet:
        state = "is held by a rollback, but keeps" if done.status == "held" else "is at"
        copied = f"{done.files:,} files ({done.copied_bytes / 1e6:,.1f} MB)"
        print(f"Copied {copied}. {args.destination} {state} version {done.version}.")
    return 0

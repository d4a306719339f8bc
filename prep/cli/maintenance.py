"""prep verify, versions, rollback, gc, restore and sync"""

import argparse
import dataclasses
import json
import shlex
from typing import TYPE_CHECKING

from prep.cli.arguments import Commands, positive
from prep.cli.output import after_publishing, say
from prep.core.errors import DataError, UsageError
from prep.core.printable import one_line

if TYPE_CHECKING:
    from prep.versions.gc import GcResult


def add_parsers(commands: Commands) -> None:
    parser = commands.add_parser("verify", help="check every checksum, index and id")
    parser.add_argument("dataset", metavar="DIR[@VERSION]")
    parser.add_argument("--quiet", action="store_true", help="print only warnings and errors")
    parser.set_defaults(run=_verify)

    parser = commands.add_parser("versions", help="list the kept versions, oldest first")
    parser.add_argument("dataset", metavar="DIR")
    parser.add_argument("--json", action="store_true")
    parser.set_defaults(run=_versions)

    parser = commands.add_parser("rollback", help="go back to an earlier version, and hold it")
    parser.add_argument("dataset", metavar="DIR")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument(
        "version", metavar="VERSION", nargs="?", help="(the one before the current)"
    )
    choice.add_argument("--release", action="store_true", help="let builds publish again")
    parser.set_defaults(run=_rollback)

    parser = commands.add_parser("gc", help="remove what no kept version needs")
    parser.add_argument("dataset", metavar="DIR")
    parser.add_argument("--keep", metavar="N", type=positive, help="newest versions")
    parser.add_argument(
        "--purge", action="store_true", help="also erase all from before the last takedown"
    )
    parser.add_argument("--quiet", action="store_true", help="print only warnings and errors")
    parser.set_defaults(run=_gc)

    parser = commands.add_parser("restore", help="lift the takedown of documents")
    parser.add_argument("dataset", metavar="DIR")
    parser.add_argument("hashes", metavar="HASH", nargs="+", help="as clean.exclude listed it")
    parser.set_defaults(run=_restore)

    parser = commands.add_parser("sync", help="copy a version to a disk or an object store")
    parser.add_argument("origin", metavar="FROM[@VERSION]", help="a folder or a URL")
    parser.add_argument("destination", metavar="TO", help="a folder or s3://...")
    parser.add_argument("--quiet", action="store_true", help="print only warnings and errors")
    parser.set_defaults(run=_sync)


def _verify(args: argparse.Namespace) -> int:
    from prep.store import Location
    from prep.versions.verify import verify

    verdict, shown = verify(args.dataset), one_line(Location.parse(args.dataset).address)
    if verdict.faults:
        listed = "".join(f"\n  {name}: {fault}" for name, fault in verdict.faults.items())
        raise DataError(
            f"Version {verdict.version} of {shown} is damaged:{listed}\n"
            "Run its build or its `prep sync` again, which writes these files anew."
        )
    if not args.quiet:
        print(f"Version {verdict.version} is whole: {verdict.files:,} files checked.")
    return 0


def _versions(args: argparse.Namespace) -> int:
    from prep.store import open_store, translate_os_errors
    from prep.versions.publishing import list_versions

    store = open_store(args.dataset)
    with translate_os_errors(store.url):
        versions = list_versions(store)
    if args.json:
        print(json.dumps([dataclasses.asdict(version) for version in versions]))
        return 0
    print(f"{'version':18}{'made':25}{'documents':>16}{'tokens':>20}")
    for each in versions:
        state = "  current" * each.current + ", held" * each.held
        counts = f"{each.documents:16,}{each.tokens:20,}" if each.tokens else f"{'damaged':>16}"
        print(f"{each.version:18}{each.made or '?':25}{counts}{state}")
    return 0


def _rollback(args: argparse.Namespace) -> int:
    from prep.store import open_output
    from prep.versions.publishing import release, roll_back

    store = open_output(args.dataset)
    if args.release:
        release(store)
        outcome = f"The next build of {args.dataset} will publish its result."
    else:
        version = roll_back(store, args.version)
        command = f"prep rollback {shlex.quote(args.dataset)} --release"
        outcome = f"{args.dataset} is at version {version}, and stays there until: {command}"
    with after_publishing():
        say(outcome)
    return 0


def _gc(args: argparse.Namespace) -> int:
    from prep.store import open_output
    from prep.versions.folder import write_lock
    from prep.versions.gc import collect

    if not (args.keep or args.purge):
        raise UsageError("Say what to remove, with --keep N, --purge or both.")
    store = open_output(args.dataset)
    with write_lock(store, existing=True):
        results = collect(store, args.keep, args.purge)
    lines = []
    for source, result in results.items():
        of = f" of {source or 'the mix'}" if len(results) > 1 else ""
        if not args.quiet:
            _print_gc(result, of, args.purge)
        for version, blockers in result.blockers.items():
            lines += [f"Version {version}{of} {result.findings[version]}.", *blockers]
    if lines:
        headline = "The purge is not complete. Clear what stands in its way, and run it again."
        raise DataError("\n".join([headline, *lines]))
    return 0


def _print_gc(done: "GcResult", of: str, each_version: bool) -> None:
    for version in done.removed if each_version else ():
        finding = done.findings.get(version)
        say(f"Removed version {version}{of}" + (f": it {finding}." if finding else "."))
    freed = f"{done.files:,} files ({done.freed_bytes / 1e6:,.1f} MB)"
    print(f"Removed {len(done.removed):,} versions{of} and {freed}. Kept:")
    for version, reason in done.kept.items():
        say(f"  {version}  {reason}")


def _restore(args: argparse.Namespace) -> int:
    from prep.store import open_output
    from prep.versions.publishing import restore

    restore(open_output(args.dataset), hashes := {each.lower() for each in args.hashes})
    with after_publishing():
        count = f"{len(hashes):,} hash{'es' * (len(hashes) > 1)}"
        say(f"Restored {count} in {args.dataset}, from its next build or sync on.")
    return 0


def _sync(args: argparse.Namespace) -> int:
    from prep.versions.sync import sync

    done = sync(args.origin, args.destination)
    if not args.quiet:
        state = "is held by a rollback, but keeps" if done.status == "held" else "is at"
        copied = f"{done.files:,} files ({done.copied_bytes / 1e6:,.1f} MB)"
        with after_publishing():
            say(f"Copied {copied}. {args.destination} {state} version {done.version}.")
    return 0

"""prep verify, versions, rollback, gc and sync"""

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
    from prep.versions.purge import PurgeResult


def add_parsers(commands: Commands) -> None:
    parser = commands.add_parser("verify", help="check every checksum, index and id")
    parser.add_argument("dataset", metavar="DIR[@VERSION]")
    parser.add_argument("--quiet", action="store_true", help="print nothing on success")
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
        "--purge", action="store_true", help="also erase whatever holds an excluded document"
    )
    parser.add_argument("--quiet", action="store_true", help="print nothing on success")
    parser.set_defaults(run=_gc)

    parser = commands.add_parser("sync", help="copy a version to or from an object store")
    parser.add_argument("origin", metavar="FROM[@VERSION]", help="a folder or s3://...")
    parser.add_argument("destination", metavar="TO", help="a folder or s3://...")
    parser.add_argument("--quiet", action="store_true", help="print nothing on success")
    parser.set_defaults(run=_sync)


def _verify(args: argparse.Namespace) -> int:
    from prep.versions.verify import verify

    verdict = verify(args.dataset)
    if verdict.faults:
        listed = "".join(f"\n  {name}: {fault}" for name, fault in verdict.faults.items())
        raise DataError(
            f"Version {verdict.version} of {one_line(args.dataset)} is damaged:{listed}\n"
            "Run its build or its `prep sync` again, which writes these files anew."
        )
    if not args.quiet:
        print(f"Version {verdict.version} is whole: {verdict.files:,} files checked.")
    return 0


def _versions(args: argparse.Namespace) -> int:
    from prep.store import open_store, translate_os_errors
    from prep.versions.rollback import list_versions

    with translate_os_errors(args.dataset):
        versions = list_versions(open_store(args.dataset))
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
    from prep.store import open_store
    from prep.versions.rollback import release, roll_back

    store = open_store(args.dataset)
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
    from prep.store import open_store
    from prep.versions.gc import collect
    from prep.versions.mix_folder import has_sources
    from prep.versions.mix_gc import collect_mix, purge_mix
    from prep.versions.publishing import write_lock
    from prep.versions.purge import PurgeResult, purge

    if not (args.keep or args.purge):
        raise UsageError("Say what to remove, with --keep N, --purge or both.")
    store, keep = open_store(args.dataset), args.keep
    with write_lock(store, existing=True):
        is_mix = has_sources(store)
        if args.purge:
            results = purge_mix(store, keep) if is_mix else {None: purge(store, keep)}
        else:
            collected = collect_mix(store, keep) if is_mix else {None: collect(store, keep)}
            results = {source: PurgeResult(each, {}, {}) for source, each in collected.items()}
    lines = []
    for source, result in results.items():
        of = f" of {source}" if source else " of the mix" * is_mix
        if not args.quiet:
            _print_gc(result, of, args.purge)
        for version, obstacles in result.obstacles.items():
            lines += [f"Version {version}{of} {result.findings[version]}.", *obstacles]
    if lines:
        headline = "The purge is not complete. Clear what stands in its way, and run it again."
        raise DataError("\n".join([headline, *lines]))
    return 0


def _print_gc(result: "PurgeResult", of: str, each_version: bool) -> None:
    done = result.collected
    for version in done.removed if each_version else ():
        finding = result.findings.get(version)
        say(f"Removed version {version}{of}" + (f": it {finding}." if finding else "."))
    freed = f"{done.files:,} files ({done.freed_bytes / 1e6:,.1f} MB)"
    print(f"Removed {len(done.removed):,} versions{of} and {freed}. Kept:")
    for version, reason in done.kept.items():
        say(f"  {version}  {reason}")


def _sync(args: argparse.Namespace) -> int:
    from prep.versions.sync import sync

    done = sync(args.origin, args.destination)
    if not args.quiet:
        state = "is held by a rollback, but keeps" if done.status == "held" else "is at"
        copied = f"{done.files:,} files ({done.copied_bytes / 1e6:,.1f} MB)"
        with after_publishing():
            say(f"Copied {copied}. {args.destination} {state} version {done.version}.")
    return 0

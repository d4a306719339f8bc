"""prep inspect, show, search, dropped and export: the commands that only read."""

import argparse
import json
import sys
from collections.abc import Iterable
from contextlib import closing
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from prep.cli.arguments import Commands, large_count, positive
from prep.cli.output import print_message, say
from prep.core.errors import UsageError
from prep.core.printable import one_line, printable
from prep.dataset import Dataset, Mix, Split, open_dataset
from prep.dataset.packing.settings import Mode
from prep.export import FORMATS, export
from prep.store import Location, is_url

if TYPE_CHECKING:
    from prep.report.dropped import Dropped

_SHOWN_CHARS = 400  # Of a dropped record.


def add_parsers(commands: Commands) -> None:
    parser = commands.add_parser("inspect", help="count and describe what a dataset holds")
    _add_dataset(parser)
    parser.add_argument(
        "--seq-len", type=positive, metavar="N", help="tokens in a row; by default the recipe's"
    )
    parser.add_argument(
        "--global-batch", type=positive, metavar="N", help="rows in a batch, to count batches"
    )
    parser.add_argument(
        "--tokens", type=large_count, metavar="N", help="of a run on a mix, such as 10e9"
    )
    parser.add_argument("--json", action="store_true", help="print one object, for scripts")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a page with charts")
    parser.set_defaults(run=_inspect)

    parser = commands.add_parser(
        "show", help="decode a document or a row, and say where it is from"
    )
    _add_dataset(parser)
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("--doc", type=int, metavar="N", help="counted from 0; -1 is the last")
    which.add_argument("--row", type=int, metavar="N", help="likewise, before any shuffling")
    parser.add_argument("--split", default="train", metavar="S", help="train (default) or val")
    _add_pack_flags(parser, "for --row")
    parser.add_argument("--json", action="store_true", help="print one object, with the ids")
    parser.set_defaults(run=_show)

    parser = commands.add_parser("search", help="find the documents that hold a string")
    _add_dataset(parser)
    parser.add_argument("text", metavar="TEXT", help="after --, if it starts with a dash")
    parser.add_argument("--limit", type=positive, metavar="N", help="stop after the first N")
    parser.add_argument("--json", action="store_true", help="one object a line")
    parser.set_defaults(run=_search)

    parser = commands.add_parser("dropped", help="list the records that were dropped, and why")
    _add_dataset(parser, cached=False)
    parser.add_argument("--reason", metavar="R", help="only this step, or this STEP.RULE")
    parser.add_argument("--limit", type=positive, metavar="N", help="only the first N")
    parser.add_argument("--json", action="store_true", help="one object a line, with all the text")
    parser.set_defaults(run=_dropped)

    parser = commands.add_parser("export", help="write a dataset as text, or for another trainer")
    _add_dataset(parser)
    parser.add_argument("--format", required=True, choices=FORMATS)
    parser.add_argument(
        "--to", required=True, metavar="DIR", help="a new folder, or an earlier export to replace"
    )
    parser.add_argument("--shard-tokens", type=positive, metavar="N", help="the most in one file")
    parser.add_argument(
        "--shuffle", type=int, metavar="SEED", help="shuffle across the whole of each split"
    )
    _add_pack_flags(parser, "for parquet")
    parser.set_defaults(run=_export)


def _add_dataset(parser: argparse.ArgumentParser, cached: bool = True) -> None:
    parser.add_argument("dataset", metavar="DIR[@VERSION]", help="a folder or a URL")
    parser.add_argument("--source", metavar="NAME", help="only this source of a mix")
    if cached:
        parser.add_argument("--cache-dir", metavar="DIR", help="for a URL: where to keep its files")
        parser.add_argument("--cache-gb", type=float, metavar="N", help="and the most to keep")


def _open(args: argparse.Namespace) -> Dataset | Mix:
    from prep.versions.version import check_source, open_version

    if args.source is not None and not is_url(args.dataset):
        # Alone, since opening the whole mix would fail if another source had lost a file.
        with open_version(args.dataset) as version:
            store, manifest = version.datasets(args.source)[args.source]
            return open_dataset(f"{store.url}@{manifest.version}")
    opened = open_dataset(args.dataset, cache_dir=args.cache_dir, cache_gb=args.cache_gb)
    sources = opened.sources if isinstance(opened, Mix) else {}
    check_source(args.source, sources, opened.path)
    return opened if args.source is None else sources[args.source]


def _each_source(opened: Dataset | Mix) -> list[tuple[str | None, Dataset]]:
    return list(opened.sources.items()) if isinstance(opened, Mix) else [(None, opened)]


def _json(source: str | None, facts: dict[str, Any]) -> str:
    return json.dumps(({"source": source} if source else {}) | facts, default=vars)


def _inspect(args: argparse.Namespace) -> int:
    from prep.core.tables import aligned
    from prep.report.summary import share_out, summarize, warn_of_repeats
    from prep.report.tables import describe_summary, shares_table

    opened = _open(args)
    mix = opened if isinstance(opened, Mix) else None
    if mix and args.html:
        raise UsageError(
            f"A page describes one source. Add --source, with one of: {', '.join(mix.sources)}."
        )
    if args.tokens and not mix:
        raise UsageError("--tokens shares a budget among all the sources of a mix. Leave it out.")
    datasets = [dataset for _, dataset in _each_source(opened)]
    summaries = [summarize(each, args.seq_len, args.global_batch) for each in datasets]
    if args.html:
        from prep.report.page import write_page

        write_page(datasets[0], summaries[0], args.html)
    table, parts, shares = asdict(summaries[0]), [*map(describe_summary, summaries)], {}
    if mix:
        by_name = dict(zip(mix.sources, summaries, strict=True))
        shares = share_out(by_name, mix.weights, args.tokens)
        sources = {n: asdict(shares[n]) | {"dataset": asdict(by_name[n])} for n in shares}
        table = {"name": mix.name, "version": mix.version, "sources": sources}
        parts.append(f"{one_line(mix.name)}, a mix, version {mix.version}")
        parts.append(aligned(shares_table(shares, args.tokens)))
    print(json.dumps(table) if args.json else printable("\n\n".join(parts)), flush=True)
    warn_of_repeats(shares)
    return 0


def _add_pack_flags(parser: argparse.ArgumentParser, use: str) -> None:
    default = "by default the recipe's"
    parser.add_argument("--pack", choices=get_args(Mode), help=f"{use}: the layout; {default}")
    parser.add_argument(
        "--seq-len", type=positive, metavar="N", help=f"{use}: tokens in a row; {default}"
    )


def _pack_keys(args: argparse.Namespace) -> dict[str, Any]:
    keys = {"mode": args.pack, "seq_len": args.seq_len}
    return {key: value for key, value in keys.items() if value is not None}


def _show(args: argparse.Namespace) -> int:
    if args.row is None and _pack_keys(args):
        raise UsageError("--pack and --seq-len shape rows. Use them with --row, not --doc.")
    splits = {source: dataset[args.split] for source, dataset in _each_source(_open(args))}
    errors = []
    for source, split in splits.items():
        try:
            _show_one(source, split, args)
        except UsageError as error:  # Such as a number past the end of a small source.
            errors.append(f"Source {source}: {error}" if source else str(error))
    if len(errors) == len(splits):
        raise UsageError("\n".join(errors))
    for message in errors:
        print_message(message)
    return 0


def _show_one(source: str | None, split: Split, args: argparse.Namespace) -> None:
    from prep.report.passages import (
        Passage,
        Row,
        describe_passage,
        describe_row,
        read_document,
        read_row,
    )

    shown: Passage | Row
    label = f"{source} {split.name}" if source else split.name
    if args.row is not None:
        shown = read_row(split.rows(**_pack_keys(args)), args.row)
        text = describe_row(shown, label)
    else:
        shown = read_document(split, args.doc)
        text = describe_passage(shown, label)
    about = {"version": split.dataset.version, "split": split.name}
    print(_json(source, about | vars(shown)) if args.json else printable(text))
    if isinstance(shown, Passage) and not args.json:
        sys.stdout.flush()
        print_message(f"--- hash {shown.hash}")


def _search(args: argparse.Namespace) -> int:
    from prep.report.search import Match, search_everything

    opened, found, unpublished = _open(args), 0, 0
    # A version that is named is searched alone.
    whole_folder = Location.parse(args.dataset).version is None
    with (
        _progress_bar(dataset for _, dataset in _each_source(opened)) as bar,
        closing(search_everything(opened, args.text, whole_folder, bar.update)) as matches,
    ):
        for source, match in islice(matches, args.limit):
            if sys.stdout.isatty():
                bar.clear()
            found, unpublished = found + 1, unpublished + (not isinstance(match, Match))
            where = "not published"
            if isinstance(match, Match):
                where = f"{match.split} document {match.document}"
            # A line as `clean.exclude` reads it.
            line = f"{match.hash}  # {where}{_of_source(source)}: {match.origin or 'in the cache'}"
            print(_json(source, vars(match)) if args.json else line)
    more = f", of which {unpublished:,} not published" * (unpublished > 0)
    stopped = " Stopped there, as --limit asks." * (found == args.limit)
    print_message(f"Found {found:,} document{'s' * (found != 1)}{more}.{stopped}")
    return 0


def _progress_bar(datasets: Iterable[Dataset]) -> Any:
    from tqdm import tqdm

    tokens = sum(dataset[name].tokens for dataset in datasets for name in dataset)
    hidden = not sys.stderr.isatty()
    return tqdm(total=tokens, unit=" tokens", unit_scale=True, leave=False, disable=hidden)


def _dropped(args: argparse.Namespace) -> int:
    from prep.report.dropped import list_dropped, open_drops

    with open_drops(args.dataset, args.source) as datasets:
        for source, dropped in list_dropped(datasets, args.reason, args.limit):
            if args.json:
                facts = {name: value for name, value in vars(dropped).items() if value is not None}
                print(_json(source, facts))
            else:
                print(printable(_describe_dropped(dropped, source)), end="\n\n")
    return 0


def _describe_dropped(dropped: "Dropped", source: str | None) -> str:
    title = f"--- {dropped.reason}{_of_source(source)}: {dropped.origin}"
    lines = [one_line(title), _start_of(dropped.text)]
    if kept := dropped.kept:
        where = f"{kept.source}@{kept.version}" if kept.source else None
        title = f"+++ kept in {where}"
        if reason := getattr(kept, "dropped_as", None):
            title = f"+++ a copy of {kept.origin}{_of_source(where)}, dropped as {reason}"
        elif kept.origin:
            title = f"+++ kept as {kept.split} document {kept.document}{_of_source(where)}"
            title += f": {kept.origin}"
        title += f" (similarity {dropped.similarity:.2f})" if dropped.similarity else ""
        lines += [one_line(title), _start_of(kept.text)]
    return "\n".join(filter(None, lines))


def _of_source(name: str | None) -> str:
    return f" in {name}" if name else ""


def _start_of(text: str | None) -> str | None:
    if text is None or len(text) <= _SHOWN_CHARS:
        return text
    return f"{text[:_SHOWN_CHARS]} [{len(text) - _SHOWN_CHARS:,} more characters]"


def _export(args: argparse.Namespace) -> int:
    opened = _open(args)
    with _progress_bar(dataset for _, dataset in _each_source(opened)) as bar:
        options = {"shard_tokens": args.shard_tokens, "shuffle": args.shuffle}
        options |= {"pack": _pack_keys(args), "progress": bar.update}
        written = export(opened, args.format, args.to, **options)
    sizes = written.values()
    files = f"{len(sizes):,} file{'s' * (len(sizes) != 1)}, {sum(sizes) / 1e6:,.1f} MB"
    say(f"Exported version {opened.version} to {args.to}: {files}")
    return 0

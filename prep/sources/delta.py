"""Delta Lake tables. Their folders keep deleted and uncommitted files, so the log decides."""

import io
import json
import logging
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from urllib.parse import unquote

from prep.core.errors import DataError
from prep.core.printable import some_of
from prep.sources.file import SourceFile

log = logging.getLogger(__name__)

LOG = "_delta_log"

_COMMIT = re.compile(r"(\d{20})\.json")
_CHECKPOINT = re.compile(r"(\d{20})\.checkpoint(?:\.\d{10}\.(\d{10}))?\.parquet")
_PARTITIONS = re.compile(r"(/[^/=]+=[^/]*)*$")
_RANDOM_PREFIX = re.compile(r"/[A-Za-z0-9]{2}$")  # Spark's folders, under column mapping.
_EXPORT = "Export the table as plain Parquet, and build from that."
_NEWEST_READER = 3
# These change nothing in how text is read, or are refused only where a table uses them.
_KNOWN_FEATURES = {
    *("columnMapping", "deletionVectors", "v2Checkpoint", "vacuumProtocolCheck", "timestampNtz"),
    *("typeWidening", "typeWidening-preview", "variantType", "variantType-preview"),
}

Read = Callable[[SourceFile], bytes]
Covered = Callable[[str], bool]


def covered(root: str, pattern: str, is_excluded: Callable[[str, str], bool]) -> Covered:
    """Whether an entry would give the file at a path, if it existed."""
    start = (root.partition("://")[2] or root).rstrip("/") + "/"

    def covers(path: str) -> bool:
        from fsspec.utils import glob_translate

        name = path.removeprefix(start)
        forms = (pattern, f"{pattern}/**") if pattern else ("**",)
        matches = any(re.match(glob_translate(form), name) for form in forms)
        return name != path and matches and not is_excluded(root, path)

    return covers


def is_log(path: str) -> bool:
    return f"/{LOG}/" in f"/{path}"


def log_folders(paths: Iterable[str]) -> set[str]:
    """Where the logs would be if these files were in tables."""
    folders = {posixpath.dirname(path) for path in paths if path.endswith(".parquet")}
    tables = {_PARTITIONS.sub("", folder) for folder in folders}
    tables |= {_RANDOM_PREFIX.sub("", table) for table in tables}
    return {f"{table}/{LOG}" for table in tables}


def current_files(
    files: list[SourceFile], logs: Iterable[SourceFile], read: Read, covers: Covered
) -> list[SourceFile]:
    """`files`, without the Parquet files that are not part of their table's newest version."""
    tables: dict[str, dict[str, SourceFile]] = defaultdict(dict)
    for file in logs:
        table, _, name = file.path.rpartition(f"/{LOG}/")
        tables[f"{table}/"][name] = file
    for table, entries in tables.items():
        inside = {f.path for f in files if f.path.startswith(table) and f.path.endswith(".parquet")}
        if not inside:
            continue
        shown = next(iter(entries.values())).shown.rpartition(LOG)[0].rstrip("/") or "."
        try:
            live = {table + path for path in _replay(entries, read)}
        except (ValueError, KeyError, TypeError, AttributeError, OSError) as error:
            raise DataError(f"Cannot read the Delta table {shown}: {error}. {_EXPORT}") from None
        if missing := sorted(filter(covers, live - {file.path for file in files})):
            raise DataError(
                f"The Delta table {shown} lacks files of its newest version: "
                f"{some_of([path.removeprefix(table) for path in missing])}. Copy it again, or to "
                "build without them, leave them out with source.exclude."
            )
        if stale := inside - live:
            count = f"{len(stale):,} of {len(inside):,}"
            log.info("%s is a Delta table: %s files are not in its newest version.", shown, count)
        files = [file for file in files if file.path not in stale]
    return files


def _replay(entries: dict[str, SourceFile], read: Read) -> set[str]:
    added: dict[str, dict[str, Any]] = {}
    newest: dict[str, dict[str, Any]] = {"protocol": {}, "metaData": {}}
    for actions in _commits(entries, read):
        newest |= {kind: one[kind] for one in actions for kind in newest if one.get(kind)}
        # One commit may remove a file and add it back, in either order.
        for action in actions:
            if action.get("remove"):
                added.pop(unquote(action["remove"]["path"]), None)
        added |= {unquote(one["add"]["path"]): one["add"] for one in actions if one.get("add")}
    if (version := newest["protocol"].get("minReaderVersion") or 1) > _NEWEST_READER:
        raise ValueError(f"it needs version {version} of the reader protocol")
    if unknown := {*(newest["protocol"].get("readerFeatures") or ())} - _KNOWN_FEATURES:
        raise ValueError(f"it needs the reader feature {some_of(sorted(unknown))}")
    configuration = dict(newest["metaData"].get("configuration") or ())
    if configuration.get("delta.columnMapping.mode", "none").lower() != "none":
        raise ValueError("it uses column mapping, so its files do not have its columns' names")
    if any(file.get("deletionVector") for file in added.values()):
        raise ValueError("it marks rows as deleted with deletion vectors")
    if any(re.match(r"(\w+:)?/", path) for path in added):
        raise ValueError("it has files outside its folder, as a shallow clone does")
    return set(added)


def _commits(entries: dict[str, SourceFile], read: Read) -> Iterator[list[dict[str, Any]]]:
    """The actions of the newest whole checkpoint, and then those of each later commit."""
    commits = {int(m[1]): entries[m[0]] for m in map(_COMMIT.fullmatch, entries) if m}
    checkpoints: dict[tuple[int, int], list[SourceFile]] = defaultdict(list)
    for match in filter(None, map(_CHECKPOINT.fullmatch, entries)):
        checkpoints[int(match[1]), int(match[2] or 1)].append(entries[match[0]])
    whole = [(at, parts) for (at, parts), found in checkpoints.items() if len(found) == parts]
    start, parts = max(whole, default=(-1, 0))
    for file in checkpoints[start, parts]:
        import pyarrow.parquet as pq

        columns = ["add", "sidecar", "protocol", "metaData"]
        actions = pq.ParquetFile(io.BytesIO(read(file))).read(columns).to_pylist()
        if any(action.get("sidecar") for action in actions):
            raise ValueError("its checkpoint uses sidecar files")
        yield actions
    for version in range(start + 1, max(commits, default=0) + 1):
        if version not in commits:
            raise ValueError(f"its log lacks version {version}")
        yield [json.loads(line) for line in read(commits[version]).splitlines() if line.strip()]

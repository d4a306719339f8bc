"""The files that a URL names: one file, or in a bucket or on the Hub, a folder or a pattern too.

This is slow to import, so a build from local files never does.
"""

import glob
import posixpath
import re
import secrets
from contextlib import suppress
from dataclasses import replace
from typing import BinaryIO
from urllib.parse import unquote

from fsspec.utils import glob_translate

from prep.core.errors import DataError, UsageError
from prep.core.printable import one_line
from prep.sources import delta, folders
from prep.sources.dataset_folders import without_datasets
from prep.sources.file import SourceFile
from prep.sources.folders import FileFilter
from prep.store import FileInfo, Location, open_remote
from prep.store.bucket import Bucket
from prep.store.hub import Hub
from prep.store.remote import Refused, RemoteStore
from prep.store.web import WebServer

# Starts the made-up signature of a file whose store gives none, so that it never looks known.
_UNSIGNED = "unvalidated:"


def find(url: str, chooser: FileFilter) -> tuple[str, list[SourceFile]]:
    """The entry's root, and its files, whose `path` is still the whole address."""
    store = open_remote(Location.of(url))
    if isinstance(store, Hub):
        return _on_hub(store, chooser)
    if isinstance(store, Bucket):
        return _in_bucket(store, chooser)
    assert isinstance(store, WebServer)
    if "*" in store.url:
        raise UsageError(f"{store.shown('')}: a web server cannot match patterns. List each file.")
    file = _on_web(store)
    return f"https://{posixpath.dirname(file.path)}", [file]


def find_model_file(url: str) -> SourceFile:
    """The file that hf://OWNER/NAME[@REVISION]/PATH names in a model's repository."""
    return _on_web(Hub(Location.of(url), model=True))


def open_file(file: SourceFile, end: int | None = None) -> BinaryIO:
    return _store_of(file).open_known("", _as_listed(file), file.size if end is None else end)


def is_unchanged(file: SourceFile) -> bool:
    return file.pinned or _store_of(file).is_unchanged("", _as_listed(file))


def hub_files(repository: Hub, listed: dict[str, FileInfo]) -> list[SourceFile]:
    """Files of a repository at one commit."""
    name, token = repository.parts.repository, repository.token
    return [
        _describe(repository.request_url(path), path, f"{name}/{path}", info, token, pinned=True)
        for path, info in listed.items()
    ]


def require_access(repository: Hub, path: str) -> None:
    """A gated dataset shows its listing and its card to anyone, so this tries a data file."""
    repository.stat(path)


def _on_web(server: WebServer) -> SourceFile:
    if (info := server.stat("")) is None:
        raise DataError(f"{server.shown('')}: the server answers HTTP 404. Check the address.")
    url = server.request_url("")
    path = unquote(Location.of(url).path).rstrip("/")
    return _describe(url, path, server.url, info, server.token)


def _on_hub(entry: Hub, chooser: FileFilter) -> tuple[str, list[SourceFile]]:
    _, name, _, pattern = entry.parts
    repository, root = entry.repository_at_commit(), _literal_folder(pattern)
    listed = repository.list(root)
    visible = [path for path in listed if not folders.is_hidden(path.removeprefix(root))]
    inside = [path for path in visible if not pattern or path.startswith(f"{pattern}/")]
    matcher = re.compile(glob_translate(pattern or "*"))
    found = [pattern] if pattern in listed else inside or list(filter(matcher.match, visible))
    if not found:
        raise UsageError(f"{entry.url} matches no file.")
    require_access(repository, found[0])

    def describe(paths: list[str]) -> list[SourceFile]:
        files = hub_files(repository, {path: listed[path] for path in paths})
        return [replace(file, path=f"{name}/{file.path}") for file in files]

    files = describe(found)
    root = pattern if inside else root
    top, wanted = f"hf://{name}/{root}".rstrip("/"), pattern.removeprefix(root).lstrip("/")
    if pattern in listed:
        return top, files
    return top, _chosen(top, wanted, files, describe(list(filter(delta.is_log, listed))), chooser)


def _chosen(
    root: str, pattern: str, files: list[SourceFile], logs: list[SourceFile], chooser: FileFilter
) -> list[SourceFile]:
    """Of the files that a pattern matches under a folder, or with no pattern, of all of them."""
    scheme, _, folder = root.partition("://")
    start = "hf://datasets/" if scheme == "hf" else f"{scheme}://"
    files = without_datasets(folder, files, lambda path: open_remote(Location(start + path)))
    covered = delta.covered(root, pattern, chooser.is_excluded_under)
    files = delta.current_files(files, logs, _read, covered)
    cards = folders.cards_among(root, files)
    texts = {folder: _read(card).decode(errors="replace") for folder, card in cards.items()}
    files = chooser.named_by_cards(files, texts)
    return chooser.choose(root, files) if not pattern or pattern.endswith("*") else files


def _in_bucket(entry: Bucket, chooser: FileFilter) -> tuple[str, list[SourceFile]]:
    scheme = entry.location.scheme
    host, _, pattern = entry.location.path.rstrip("/").partition("/")
    bucket = entry.moved_to(Location(f"{scheme}://{host}"))

    def describe(listed: dict[str, FileInfo]) -> list[SourceFile]:
        return [
            _describe(f"{bucket.url}/{name}", f"{host}/{name}", f"{bucket.url}/{name}", info)
            for name, info in sorted(listed.items())
        ]

    # A literal name comes first, since it may hold brackets.
    if pattern and (info := bucket.stat(pattern)):
        return posixpath.dirname(f"{bucket.url}/{pattern}"), describe({pattern: info})
    root, listed = pattern, bucket.list(pattern)
    if not (is_folder := bool(listed)):
        if not glob.has_magic(pattern):
            raise UsageError(f"{entry.url} does not exist.")
        root, listed = _literal_folder(pattern), bucket.glob(pattern)
    visible = {n: info for n, info in listed.items() if not folders.is_hidden(n.removeprefix(root))}
    if not visible:
        raise UsageError(f"{entry.url} matches no file.")

    logs = {name: info for name, info in listed.items() if delta.is_log(name)}
    for folder in delta.log_folders(f"/{name}" for name in visible):
        # A folder's listing has any log inside it, but a pattern's or a partition's does not.
        if not (is_folder and folder.startswith(f"/{root}")):
            with suppress(Refused):
                logs |= bucket.list(folder.lstrip("/"))
    top, wanted = f"{bucket.url}/{root}".rstrip("/"), pattern.removeprefix(root).lstrip("/")
    return top, _chosen(top, wanted, describe(visible), describe(logs), chooser)


def _literal_folder(pattern: str) -> str:
    return posixpath.dirname(re.split(r"[*?\[]", pattern)[0])


def _describe(
    url: str, path: str, shown: str, info: FileInfo, token: str | None = None, pinned: bool = False
) -> SourceFile:
    return SourceFile(
        url=url,
        path=path,
        shown=one_line(shown),
        size=info.size,
        signature=info.signature or _UNSIGNED + secrets.token_hex(16),
        remote=True,
        settled=True,
        seekable=info.seekable,
        pinned=pinned,
        token=token,
    )


def _as_listed(file: SourceFile) -> FileInfo:
    # The Hub's signatures come from its listing, and a download does not repeat them.
    comparable = not (file.pinned or file.signature.startswith(_UNSIGNED))
    return FileInfo(file.size, file.signature if comparable else None, seekable=file.seekable)


def _store_of(file: SourceFile) -> RemoteStore:
    location = Location.of(file.url)
    return WebServer(location, file.token) if file.token else open_remote(location)


def _read(file: SourceFile) -> bytes:
    with open_file(file) as stream:
        return stream.read()

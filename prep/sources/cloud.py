"""Object stores, and whatever else fsspec has a driver for."""

import glob
import posixpath
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import fsspec

from prep.core.errors import DataError, MissingExtra, UsageError, is_temporary
from prep.core.printable import one_line
from prep.sources import delta, folders
from prep.sources.file import SourceFile
from prep.sources.folders import FileFilter
from prep.sources.retry import FEW_ATTEMPTS, Transient, retried
from prep.sources.stream import CHUNK_BYTES, Chunks

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_CONTENT_KEYS = ("ETag", "md5Hash", "etag")
_TIME_KEYS = ("LastModified", "last_modified", "mtime", "created")
_REQUEST_BYTES = 8 * CHUNK_BYTES


def find(url: str, chooser: FileFilter) -> tuple[str, list[SourceFile]]:
    scheme, _, rest = url.partition("://")
    if "@" in rest.partition("/")[0] or re.match(r"[^/]*:.*@", rest):
        raise UsageError(f"A {scheme}:// URL cannot hold credentials. Set them in the environment.")
    store, path = open_driver(url)

    def look() -> tuple[str, dict[str, Any], bool]:
        """The root, the entries found, and whether they are all that a folder holds."""
        with translate_errors(url):
            store.invalidate_cache()
            if store.exists(path):  # Checked first, since a literal name may hold brackets.
                info = store.info(path)
                if info["type"] == "file":
                    return posixpath.dirname(path), {path: info}, False
                return path, store.find(path, detail=True), True
            if not glob.has_magic(path):
                store.info(path)  # Raises the reason: not found, or access denied.
            root = posixpath.dirname(re.split(r"[*?\[]", path)[0])
            found = store.glob(path, detail=True)
            for folder in [name for name, info in found.items() if info["type"] == "directory"]:
                found |= {} if path.endswith("**") else store.find(folder, detail=True)
            return root, found, path.endswith("*")

    root, found, is_folder = retried(look, url, FEW_ATTEMPTS)
    files = [
        _describe(scheme, name, info)
        for name, info in sorted(found.items())
        if info["type"] == "file"
        and not name.endswith("/")
        and (name == path or not folders.is_hidden(name.removeprefix(root)))
    ]
    if not files:
        raise UsageError(f"{url} matches no file.")

    def find_logs() -> dict[str, Any]:
        logs = {name: info for name, info in found.items() if f"/{delta.LOG}/" in name}
        for folder in delta.log_folders(name for name in found if name not in logs):
            # A folder's listing has any log inside it, but a pattern's or a partition's does not.
            if not (root == path and folder.startswith(root)):
                with translate_errors(url), suppress(FileNotFoundError, PermissionError):
                    logs |= store.find(folder, detail=True)
        return logs

    if path not in found or found[path]["type"] != "file":
        logs = retried(find_logs, url).items()
        entries = (_describe(scheme, name, info) for name, info in logs if info["type"] == "file")
        files = delta.current_files(files, entries, _read)
    root = f"{scheme}://{root.lstrip('/')}"
    return root, chooser.choose(root, files) if is_folder else files


def _read(file: SourceFile) -> bytes:
    return retried(lambda: b"".join(fetch(file, 0, file.size)), file.shown)


def fetch(file: SourceFile, start: int, end: int) -> Chunks:
    store, path = open_driver(file.url)
    for offset in range(start, end, _REQUEST_BYTES):
        stop = min(end, offset + _REQUEST_BYTES)
        with translate_errors(file.shown):
            data = store.cat_file(path, start=offset, end=stop)
        if len(data) != stop - offset:
            raise Transient("the store sent less than was asked for")
        for place in range(0, len(data), 2 * CHUNK_BYTES):
            yield data[place : place + 2 * CHUNK_BYTES]


def is_unchanged(file: SourceFile) -> bool:
    store, path = open_driver(file.url)

    def look() -> bool:
        with translate_errors(file.shown):
            store.invalidate_cache()
            try:
                info = store.info(path)
            except FileNotFoundError:
                return False
        return bool(info["size"] == file.size and _signature(path, info) in (None, file.signature))

    return retried(look, file.shown)


def open_driver(url: str, **options: Any) -> tuple[Any, str]:
    scheme = url.partition("://")[0]
    try:
        store, path = fsspec.core.url_to_fs(url, **options)
    except ImportError as error:
        if scheme in _EXTRAS:
            raise MissingExtra(f"{scheme}://", _EXTRAS[scheme]) from None
        raise UsageError(f"The driver for {scheme}:// is not installed. {error}") from None
    except ValueError:
        raise UsageError(f"Cannot read {scheme}:// URLs. Try https, s3, gs or hf.") from None
    return store, path


@contextmanager
def translate_errors(shown: str) -> Iterator[None]:
    """Drivers raise their own kinds of error, whose text may quote a signed request."""
    try:
        yield
    except FileNotFoundError:
        raise UsageError(f"{shown} does not exist.") from None
    except Exception as error:
        status = http_status(error)
        name = f"HTTP {status}" if status else type(error).__name__
        denied = isinstance(error, PermissionError) or status in (401, 403)
        if denied or "Credential" in name or name == "RefreshError":  # The last is Google's.
            raise DataError(
                f"{shown}: access is denied ({name}). Check the credentials in the environment; "
                "for a public S3 bucket, set FSSPEC_S3_ANON=true."
            ) from None
        if status and not is_temporary(status):
            raise DataError(
                f"{shown}: the store refuses the request ({name}). Check the URL, the endpoint "
                "and the credentials."
            ) from None
        raise Transient(name) from None


def http_status(error: Exception) -> int | None:
    if isinstance(answer := getattr(error.__cause__, "response", None), dict):  # s3fs
        return int(answer["ResponseMetadata"]["HTTPStatusCode"])
    # gcsfs gives these as built-in errors, and the rest with a `code`.
    for start, status in ("Forbidden", 403), ("Bad Request", 400), ("Bucket is requester", 400):
        if str(error).startswith(start):
            return status
    code = str(getattr(error, "code", ""))
    return int(code) if re.fullmatch(r"[45]\d\d", code) else None


def _describe(scheme: str, name: str, info: dict[str, Any]) -> SourceFile:
    path = name.lstrip("/")
    return SourceFile(
        url=f"{scheme}://{path}",
        path=path,
        shown=one_line(f"{scheme}://{path}"),
        size=info["size"],
        signature=_signature(name, info) or secrets.token_hex(16),
        remote=True,
        settled=True,
    )


def _signature(name: str, info: dict[str, Any]) -> str | None:
    for key in (*_CONTENT_KEYS, *_TIME_KEYS):
        if info.get(key):
            return f"{name if key in _TIME_KEYS else ''}:{info[key]}:{info['size']}"
    return None

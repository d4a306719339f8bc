"""Files in a dataset repository on the Hugging Face Hub.

`HfApi` is not used: it does not retry most calls, and follows paging links away from a mirror.
"""

import os
import posixpath
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar
from urllib.parse import quote, unquote, urlsplit

from fsspec.utils import glob_translate

from prep.core.errors import DataError, TryLater, UsageError
from prep.core.printable import one_line
from prep.sources import delta, folders, web
from prep.sources.file import SourceFile
from prep.sources.folders import FileFilter
from prep.sources.retry import retried, retried_briefly

T = TypeVar("T")

_NO_TOKEN = "HF_HUB_DISABLE_IMPLICIT_TOKEN"
_URL = re.compile(
    r"hf://datasets/(?P<name>[^/@]+/[^/@]+)"
    r"(@(?P<revision>refs/(convert|pr)/[^/]+|[^/]+))?(/(?P<path>.*))?"
)


@dataclass(frozen=True)
class Entry:
    path: str
    size: int
    content_id: str


@dataclass(frozen=True)
class Repository:
    """A dataset at one commit."""

    name: str
    commit: str
    endpoint: str = field(repr=False)
    token: str | None = field(repr=False)

    def entries(self, folder: str = "") -> list[Entry]:
        """Every file under a folder."""
        url = f"{self.endpoint}/api/datasets/{self.name}/tree/{self.commit}"
        url += f"/{quote(folder, safe='')}" if folder else ""
        entries: list[Entry] = []
        query = "recursive=true&expand=false"
        while query:
            try:
                page, following = _get_json(f"{url}?{query}", self.name, self.token)
            except web.Refused as refusal:
                if refusal.status == 404 and not entries:
                    return []
                raise translate_error(refusal, self.name, self.commit) from None
            entries += [
                Entry(item["path"], item["size"], (item.get("lfs") or item)["oid"])
                for item in page
                if item["type"] == "file"
            ]
            # Only the cursor is taken: behind a mirror the link names another host.
            query = urlsplit(following).query
        return entries

    def text(self, path: str) -> str | None:
        data = self._download(path, {})
        return None if data is None else data.decode(errors="replace")

    def require_access(self, path: str) -> None:
        """A gated dataset shows its listing and its card to anyone, so this tries a data file."""
        self._download(path, {"Range": "bytes=0-0"})

    def _download(self, path: str, headers: dict[str, str]) -> bytes | None:
        def request() -> bytes:
            with web.get(self._url(path), self.name, self.token, headers) as response:
                return b"" if "Range" in headers else response.content

        try:
            return _request(request, self.name, self.token)
        except web.Refused as refusal:
            if refusal.status == 404:
                return None
            raise translate_error(refusal, self.name, self.commit) from None

    def file(self, entry: Entry) -> SourceFile:
        return SourceFile(
            url=self._url(entry.path),
            path=entry.path,
            shown=one_line(f"{self.name}/{entry.path}"),
            size=entry.size,
            signature=f"hub:{entry.content_id}:{entry.size}",
            remote=True,
            settled=True,
            pinned=True,
            token=self.token,
        )

    def _url(self, path: str) -> str:
        return f"{self.endpoint}/datasets/{self.name}/resolve/{self.commit}/{quote(path)}"


def split_url(url: str) -> tuple[str, str, str]:
    """The repository, the revision and the path that an hf:// URL names."""
    parts = _URL.fullmatch(url)
    if not parts:
        raise UsageError("Write a Hub URL as hf://datasets/OWNER/NAME[@REVISION]/PATH.")
    return parts["name"], unquote(parts["revision"] or "main"), (parts["path"] or "").strip("/")


def find(url: str, chooser: FileFilter) -> tuple[str, list[SourceFile]]:
    """The files that an hf:// URL names: one file, a folder or a pattern."""
    name, revision, pattern = split_url(url)
    repository = open_repository(name, revision)
    root = posixpath.dirname(re.split(r"[*?\[]", pattern)[0])
    listed = repository.entries(root)
    visible = [one for one in listed if not folders.is_hidden(one.path.removeprefix(root))]
    inside = [one for one in visible if not pattern or one.path.startswith(pattern + "/")]
    matcher = re.compile(glob_translate(pattern or "*"))
    found = [one for one in listed if one.path == pattern] or inside
    found = found or [one for one in visible if matcher.match(one.path)]
    if not found:
        raise UsageError(f"{url} matches no file.")
    repository.require_access(found[0].path)

    def describe(entry: Entry) -> SourceFile:
        return replace(repository.file(entry), path=f"{name}/{entry.path}")

    files = list(map(describe, found))
    if found[0].path != pattern:
        logs = (describe(one) for one in listed if f"/{delta.LOG}/" in f"/{one.path}")
        files = delta.current_files(files, logs, _read)
    root = f"hf://{name}/{pattern if inside else root}".rstrip("/")
    return root, chooser.choose(root, files) if inside or pattern.endswith("*") else files


def _read(file: SourceFile) -> bytes:
    return retried(lambda: b"".join(web.fetch(file, 0, file.size)), file.shown)


def find_model_file(url: str) -> SourceFile:
    """The file that hf://OWNER/NAME[@REVISION]/PATH names in a model's repository."""
    parts = _URL.fullmatch(url.replace("hf://", "hf://datasets/", 1))
    if not (parts and parts["path"]):
        raise UsageError("Write a model on the Hub as hf://OWNER/NAME[@REVISION]/FILE.")
    endpoint, token = endpoint_and_token(url)
    revision = quote(unquote(parts["revision"] or "main"), safe="")
    address = f"{endpoint}/{parts['name']}/resolve/{revision}/{quote(parts['path'])}"
    try:
        return replace(retried_briefly(lambda: web.stat(address, token), url), shown=url)
    except web.Refused as refusal:
        if refusal.code == "BadToken":
            raise translate_error(refusal, url, revision) from None
        raise UsageError(
            f"The Hub does not offer {url} (HTTP {refusal.status}). Check the spelling; for a "
            "private or gated model, set HF_TOKEN."
        ) from None


def endpoint_and_token(name: str) -> tuple[str, str | None]:
    from huggingface_hub import get_token

    if _is_set("HF_HUB_OFFLINE"):
        raise TryLater(f"Cannot reach {name}: HF_HUB_OFFLINE is set.")
    endpoint = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
    return endpoint, None if _is_set(_NO_TOKEN) else get_token()


def open_repository(name: str, revision: str | None) -> Repository:
    endpoint, token = endpoint_and_token(name)
    revision = revision or "main"
    url = f"{endpoint}/api/datasets/{quote(name)}/revision/{quote(revision, safe='')}"
    shown = f"{name} at {web.redacted(endpoint)}"
    try:
        info, _ = _get_json(f"{url}?expand=sha", shown, token)
    except web.Refused as refusal:
        if refusal.code or refusal.status == 401:
            raise translate_error(refusal, name, revision) from None
        # Without an error code the answer is not the Hub's, but a proxy's or a mirror's.
        raise TryLater(f"Cannot reach {shown}: HTTP {refusal.status}.") from None
    if not (isinstance(info, dict) and info.get("sha")):
        raise TryLater(f"Cannot reach {shown}: the answer is not the Hub's.")
    return Repository(name, info["sha"], endpoint, token)


def _get_json(url: str, shown: str, token: str | None) -> tuple[Any, str]:
    """The answer, and the URL of its next page."""

    def ask() -> tuple[Any, str]:
        with web.get(url, shown, token) as response:
            return response.json(), response.links.get("next", {}).get("url", "")

    return _request(ask, shown, token)


def _request(action: Callable[[], T], shown: str, token: str | None) -> T:
    try:
        return retried_briefly(action, shown)
    except TryLater as error:
        if web.RATE_LIMITED in str(error) and not token:
            raise TryLater(f"{error} The limit is higher with a token: {_log_in()}.") from None
        raise


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").upper() in ("1", "ON", "YES", "TRUE")


def _log_in() -> str:
    return f"unset {_NO_TOKEN}, and " * _is_set(_NO_TOKEN) + "set HF_TOKEN or run `hf auth login`"


def translate_error(refusal: web.Refused, name: str, revision: str) -> Exception:
    log_in = _log_in()
    if refusal.code == "BadToken":
        return UsageError(
            f"The Hub refuses your token for {name}: it is revoked, expired or mistyped. "
            f"Make a new one, then {log_in}."
        )
    if refusal.code == "RevisionNotFound":
        return UsageError(f'{name} has no revision "{revision}". Check source.revision.')
    if refusal.code == "GatedRepo":
        return DataError(f"{name} is gated. Accept its terms on its Hub page, then {log_in}.")
    if refusal.code == "RepoNotFound" or refusal.status == 401:
        return UsageError(
            f"The Hub shows no dataset {name}. Check the id; if it is private, {log_in}. "
            "SOURCE= (--source) reads a local copy, and `make demo` needs no dataset."
        )
    return DataError(str(refusal))

"""The Hugging Face Hub: a web server that can also list a repository, and pin a branch's commit.

    hf://datasets/OWNER/NAME[@REVISION][/PATH]     in a dataset's repository
    hf://OWNER/NAME[@REVISION]/FILE                in a model's

`HfApi` is not used: it does not retry most calls, and follows paging links away from a mirror.
"""

import os
import re
from typing import Any, NamedTuple, Self
from urllib.parse import quote, unquote, urlsplit

import requests

from prep.core.errors import DataError, TryLater, UsageError, is_bad_hub_token
from prep.store.base import FileInfo
from prep.store.location import Location
from prep.store.remote import Refused, Transient, retried_briefly
from prep.store.web import WebServer, seconds_to_wait

_NO_TOKEN = "HF_HUB_DISABLE_IMPLICIT_TOKEN"
_PATH = re.compile(
    r"(?P<datasets>datasets/)?(?P<repository>[^/@]+(/[^/@]+)?)"
    r"(@(?P<revision>refs/(convert|pr)/[^/]+|[^/]+))?(/(?P<path>.*))?"
)


class HubPath(NamedTuple):
    is_dataset: bool
    repository: str
    revision: str
    path: str  # Inside the repository.


class Hub(WebServer):
    can_list = True

    def __init__(self, location: Location, model: bool = False) -> None:
        super().__init__(location)
        found = _PATH.fullmatch(location.path)
        if model and not (found and found["path"]):
            raise UsageError("Write a model on the Hub as hf://OWNER/NAME[@REVISION]/FILE.")
        if not (model or (found and found["datasets"])):
            raise UsageError("Write a Hub URL as hf://datasets/OWNER/NAME[@REVISION]/PATH.")

    @classmethod
    def of_dataset(cls, repository: str, revision: str | None) -> Self:
        if not re.fullmatch(r"[^/@]+(/[^/@]+)?", repository):
            raise NoSuchDataset(f"{repository} is not the id of a Hub dataset. Write OWNER/NAME.")
        return cls(Location(f"hf://datasets/{repository}@{quote(revision or 'main', safe='')}"))

    @property
    def parts(self) -> HubPath:
        found = _PATH.fullmatch(self.location.path)
        assert found
        revision, path = unquote(found["revision"] or "main"), (found["path"] or "").strip("/")
        return HubPath(bool(found["datasets"]), found["repository"], revision, path)

    @property
    def token(self) -> str | None:
        from huggingface_hub import get_token

        return None if _is_set(_NO_TOKEN) else get_token()

    def request_url(self, name: str) -> str:
        is_dataset, repository, revision, _ = self.parts
        root = f"{self._endpoint()}/{'datasets/' * is_dataset}{repository}"
        return f"{root}/resolve/{quote(revision, safe='')}/{quote(self._inside(name))}"

    def repository_at_commit(self) -> Self:
        """The whole repository, at the commit that the revision names now."""
        _, repository, revision, _ = self.parts
        shown = f"{repository} at {Location.of(self._endpoint())}"
        try:
            info, _ = self._api(f"revision/{quote(revision, safe='')}?expand=sha", shown)
        except (Refused, FileNotFoundError):
            info = None  # Without the Hub's error code, it is a proxy's or a mirror's refusal.
        if not (isinstance(info, dict) and info.get("sha")):
            raise TryLater(f"Cannot reach {shown}: the answer is not the Hub's.")
        return self.of_dataset(repository, info["sha"])

    def list(self, folder: str = "") -> dict[str, FileInfo]:
        _, repository, revision, root = self.parts
        tree = f"tree/{quote(revision, safe='')}/{quote(self._inside(folder), safe='')}".rstrip("/")
        files: dict[str, FileInfo] = {}
        query = "recursive=true&expand=false"
        while query:
            try:
                page, following = self._api(f"{tree}?{query}", repository)
            except FileNotFoundError:
                if files:
                    raise TryLater(f"{repository} changed while it was being listed.") from None
                break
            for item in page:
                if item["type"] == "file":
                    signature = f"hub:{(item.get('lfs') or item)['oid']}:{item['size']}"
                    name = item["path"].removeprefix(f"{root}/" if root else "")
                    files[name] = FileInfo(item["size"], signature)
            # Only the cursor is taken: behind a mirror the link names another host.
            query = urlsplit(following).query
        return files

    def _inside(self, name: str) -> str:
        return f"{self.parts.path}/{name}".strip("/")

    def _endpoint(self) -> str:
        if _is_set("HF_HUB_OFFLINE"):
            raise TryLater(f"Cannot reach {self.parts.repository}: HF_HUB_OFFLINE is set.")
        return (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")

    def _api(self, request: str, shown: str) -> tuple[Any, str]:
        """An answer about the repository, and the URL of its next page."""
        url = f"{self._endpoint()}/api/datasets/{quote(self.parts.repository)}/{request}"

        def ask() -> tuple[Any, str]:
            with self._get(url, "", {}) as response:
                return response.json(), response.links.get("next", {}).get("url", "")

        return retried_briefly(ask, shown)

    def _failure(self, response: requests.Response, name: str) -> Exception:
        is_dataset, repository, revision, _ = self.parts
        status, code = response.status_code, response.headers.get("X-Error-Code")
        log_in = f"unset {_NO_TOKEN}, and " * _is_set(_NO_TOKEN)
        log_in += "set HF_TOKEN or run `hf auth login`"
        failure = super()._failure(response, name)
        if status == 429 and not self.token:
            reason = f"{failure}. The limit is higher with a token: {log_in}"
            return Transient(reason, seconds_to_wait(response))
        if isinstance(failure, Transient):
            return failure
        if is_bad_hub_token(response):
            return UsageError(
                f"The Hub refuses your token for {repository}: it is revoked, expired or mistyped. "
                f"Make a new one, then {log_in}."
            )
        if not is_dataset:
            return UsageError(
                f"The Hub does not offer {self.shown(name)} (HTTP {status}). Check the spelling; "
                f"for a private or gated model, {log_in}."
            )
        if code == "RevisionNotFound":
            return UsageError(
                f'{repository} has no revision "{revision}". Check source.revision, or what '
                "follows the @ in the URL."
            )
        if code == "GatedRepo":
            return DataError(
                f"{repository} is gated. Accept its terms on its Hub page, then {log_in}."
            )
        if code == "RepoNotFound" or status == 401:
            return NoSuchDataset(
                f"The Hub shows no dataset {repository}. Check the id; if it is private, {log_in}."
            )
        return failure


class NoSuchDataset(UsageError):
    """The Hub has no such repository, or hides it from this user."""


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").upper() in ("1", "ON", "YES", "TRUE")

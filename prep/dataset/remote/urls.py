"""A dataset's URL, taken apart so that its credentials are never shown or saved."""

import os
import re
from dataclasses import dataclass, field, replace

from prep.core.errors import UsageError

_WEB = ("http", "https")
_SCHEMES = ("s3", "gs", "hf", *_WEB)


def is_url(location: str | os.PathLike[str]) -> bool:
    return re.match(r"[A-Za-z][\w+.-]*://", os.fspath(location)) is not None


@dataclass(frozen=True)
class Url:
    address: str  # Safe to show.
    version: str | None = None
    login: str = field(default="", repr=False)  # `USER:PASSWORD@`
    query: str = field(default="", repr=False)  # With its `?`. It may hold a signature.

    @classmethod
    def parse(cls, text: str) -> "Url":
        """`SCHEME://[LOGIN@]HOST/FOLDER[@VERSION][?QUERY]`. Errors quote only the scheme."""
        scheme, _, rest = text.partition("://")
        scheme = scheme.lower()
        if scheme not in _SCHEMES:
            raise UsageError(
                f"Cannot read a dataset at {scheme}://. Name a folder, or a URL that starts with "
                "s3://, gs://, https:// or hf://."
            )
        login = query = ""
        if scheme in _WEB:
            rest, mark, query = rest.partition("?")
            query = mark + query
            if found := re.match(r"[^/]*@", rest):
                login, rest = found[0], rest[found.end() :]
        elif "?" in rest:
            raise UsageError(f"A {scheme}:// URL has no query. Set credentials in the environment.")
        # A commit on the Hub follows `@` too, but has 40 digits.
        pinned = re.search(r"@([0-9a-f]{1,16})/*$", rest)
        folder, version = (rest[: pinned.start()], pinned[1]) if pinned else (rest, None)
        host = folder.partition("/")[0]
        slash_in_password = ":" in host and "@" in folder
        if slash_in_password or not re.fullmatch(r"([\w.-]+|\[[\w:]+\])(:\d+)?", host):
            raise UsageError(
                f"The {scheme}:// URL is malformed. "
                + (
                    "Percent-encode any password in it."
                    if scheme in _WEB
                    else "It cannot hold credentials: set those in the environment."
                )
            )
        return cls(f"{scheme}://{folder.rstrip('/')}", version, login, query)

    @property
    def scheme(self) -> str:
        return self.address.partition("://")[0]

    @property
    def name(self) -> str:
        """The name of its folder. On the Hub, without the revision."""
        name = self.address.rpartition("/")[2]
        return name.partition("@")[0] if self.scheme == "hf" else name

    def inside(self, folder: str, version: str) -> "Url":
        return replace(self, address=f"{self.address}/{folder}", version=version)

    def with_credentials(self, name: str) -> str:
        """The URL to ask for a file of the dataset."""
        return f"{self.address.replace('://', f'://{self.login}', 1)}/{name}{self.query}"

    def __str__(self) -> str:
        return self.address

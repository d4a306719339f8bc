"""Where something lies: a path or a URL, taken apart once.

This is the only code that separates a URL from its credentials, or a dataset from its `@VERSION`.
`address` is all that may be shown or saved, so the errors here quote only the scheme.
"""

import os
import posixpath
import re
from dataclasses import dataclass, field, replace

from prep.core.errors import UsageError

WEB_SCHEMES = ("http", "https")
# Sources may use any of fsspec's drivers. A dataset needs one that reads ranges of many files.
_BUCKET_SCHEMES = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "oss", "oci", "hdfs")
_HOST = re.compile(r"([\w.-]+|\[[\w:.]+\])(:\d+)?")


def is_url(location: str | os.PathLike[str]) -> bool:
    return re.match(r"[A-Za-z][\w+.-]*://", os.fspath(location)) is not None


@dataclass(frozen=True)
class Location:
    address: str  # A path as it was typed, or a URL without its credentials.
    version: str | None = None  # A dataset's version, or its first digits.
    login: str = field(default="", repr=False)  # `USER:PASSWORD@`
    query: str = field(default="", repr=False)  # With its `?`. It may hold a signature.

    @classmethod
    def of(cls, text: str) -> "Location":
        """Any file, folder or pattern."""
        text = text.removeprefix("file://")
        if not is_url(text):
            return cls(text)
        scheme, _, rest = text.partition("://")
        if scheme.lower() not in WEB_SCHEMES:
            if re.match(r"[^/]*(:.*)?@", rest):
                raise _malformed(scheme)
            return cls(text)
        rest, mark, query = rest.partition("#")[0].partition("?")
        login = found[0] if (found := re.match(r"[^/]*@", rest)) else ""
        rest = rest.removeprefix(login)
        if not _HOST.fullmatch(rest.partition("/")[0]):
            raise _malformed(scheme)
        return cls(f"{scheme}://{rest}", None, login, mark + query)

    @classmethod
    def parse(cls, text: str | os.PathLike[str], versioned: bool = True) -> "Location":
        """A dataset: `FOLDER[@VERSION]`, or `SCHEME://[LOGIN@]HOST/FOLDER[@VERSION][?QUERY]`.

        Without `versioned`, an `@` is part of the folder's name.
        """
        text = os.fspath(text).removeprefix("file://")
        if not is_url(text):
            found = re.fullmatch(r"(.+)@([0-9a-f]+)", text) if versioned else None
            return cls(found[1], found[2]) if found and not os.path.isdir(text) else cls(text)

        scheme, _, rest = text.partition("://")
        scheme = scheme.lower()
        if scheme not in (*_BUCKET_SCHEMES, *WEB_SCHEMES, "hf"):
            raise UsageError(
                f"Cannot read a dataset at {scheme}://. Name a folder, or a URL that starts with "
                "s3://, gs://, https:// or hf://."
            )
        if scheme not in WEB_SCHEMES and "?" in rest:
            raise UsageError(f"A {scheme}:// URL has no query. Set credentials in the environment.")
        # A commit on the Hub follows `@` too, but has 40 digits.
        found = re.fullmatch(r"([^?]*)@([0-9a-f]{1,16})/*(\?.*)?", rest) if versioned else None
        location = cls.of(f"{scheme}://{found[1] + (found[3] or '') if found else rest}")
        folder = location.path
        host = folder.partition("/")[0]
        slash_in_password = ":" in host and "@" in folder
        if slash_in_password or not _HOST.fullmatch(host):
            raise _malformed(scheme)
        version = found[2] if found else None
        return replace(location, address=location.address.rstrip("/"), version=version)

    @property
    def scheme(self) -> str:
        """In lower case, and empty for a path."""
        return self.address.partition("://")[0].lower() if is_url(self.address) else ""

    @property
    def path(self) -> str:
        """The address without its scheme."""
        return self.address.partition("://")[2] if self.scheme else self.address

    @property
    def name(self) -> str:
        """The name of its folder: on a disk, through any link; on the Hub, without the revision."""
        if not self.scheme:
            return os.path.basename(os.path.realpath(self.address))
        name = posixpath.basename(self.address)
        return name.partition("@")[0] if self.scheme == "hf" else name

    def at(self, version: str | None) -> "Location":
        return replace(self, version=version)

    def inside(self, name: str, version: str | None = None) -> "Location":
        return replace(self, address=f"{self.address}/{name}", version=version)

    def beside(self, name: str) -> "Location":
        return replace(self, address=f"{posixpath.dirname(self.address)}/{name}", version=None)

    def with_credentials(self, name: str = "") -> str:
        """The URL to request for a file inside it, or for itself. Never show this."""
        url = self.address.replace("://", f"://{self.login}", 1)
        return f"{url}/{name}{self.query}" if name else f"{url}{self.query}"

    def __str__(self) -> str:
        return self.address


def _malformed(scheme: str) -> UsageError:
    advice = "It cannot hold credentials: set those in the environment."
    if scheme.lower() in WEB_SCHEMES:
        advice = "Percent-encode any password in it."
    return UsageError(f"The {scheme}:// URL is malformed. {advice}")

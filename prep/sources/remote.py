"""Hands a URL to the module for its scheme."""

import posixpath
from typing import BinaryIO, cast

from prep.settings import SourceSettings
from prep.sources import cloud, hub, web
from prep.sources.file import SourceFile
from prep.sources.stream import RemoteStream


def find(url: str, settings: SourceSettings) -> tuple[str, list[SourceFile]]:
    """The URL of the entry's root, and its files, whose `path` is their URL without the scheme."""
    if url.startswith("hf://"):
        return hub.find(url, settings)
    if _is_web(url):
        file = web.describe(url)
        return f"https://{posixpath.dirname(file.path)}", [file]
    return cloud.find(url, settings)


def open_file(file: SourceFile, end: int) -> BinaryIO:
    return cast(BinaryIO, RemoteStream(file, web.fetch if _is_web(file.url) else cloud.fetch, end))


def is_unchanged(file: SourceFile) -> bool:
    return web.is_unchanged(file) if _is_web(file.url) else cloud.is_unchanged(file)


def _is_web(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))

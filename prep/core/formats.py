"""The input formats, and what a file's name suggests. Its content has the last word.

A new format is a module in `prep.readers`, and a line in `FORMATS`.
"""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Format:
    module: str  # In `prep.readers`.
    position: str  # What an origin's number counts: "line", "row", "item" or "record".
    suffixes: tuple[str, ...] = ()  # Text has two kinds, which are listed below.
    magic: tuple[bytes, ...] = ()  # How the files of a binary format start.
    compressed: bool = False  # Whether the format has compression of its own.
    # Raise this when files that were surveyed as this format should be looked at again. Only
    # those whose survey then comes out differently are built again.
    revision: int = 0


FORMATS = {
    "jsonl": Format("jsonl", "line", ("jsonl", "ndjson", "jsonlines")),
    "json": Format("json_items", "item", ("json",)),
    "parquet": Format("parquet", "row", ("parquet", "pq"), (b"PAR1\x15",), compressed=True),
    "arrow": Format("arrow", "row", ("arrow", "feather"), (b"ARROW1\0\0", b"\xff\xff\xff\xff")),
    "csv": Format("delimited", "line", ("csv", "tsv"), revision=1),
    "warc": Format("warc", "record", ("warc", "wet"), revision=1),
    "text": Format("text", "line", revision=3),
    "tar": Format("archive", "member", ("tar", "tbz", "tbz2", "tgz", "txz", "tzst")),
    "zip": Format("archive", "member", ("zip", "wacz"), compressed=True),
    "stored": Format("stored", "row"),  # A shard of a built dataset.
}
ARCHIVE_FORMATS = ("tar", "zip")
# What source.format can name. In an archive, it is the format of the members.
RECORD_FORMATS = tuple(name for name in FORMATS if name not in (*ARCHIVE_FORMATS, "stored"))
BY_SUFFIX = {suffix: name for name in RECORD_FORMATS for suffix in FORMATS[name].suffixes}


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


ARCHIVE_SUFFIXES = frozenset(each for name in ARCHIVE_FORMATS for each in FORMATS[name].suffixes)
LINE_SUFFIXES = _words("txt text raw tokens")  # Text that may have a document on each line.
CODE_SUFFIXES = _words(
    """bash c cc cfg cjs clj cpp cs css cu dart el erl ex go h hpp hs ini java jl js jsx kt lean
    lisp lua m mjs ml php pl proto py pyi r rb rs scala scss sh sql swift toml ts tsx vue yaml yml
    zig"""
)
# Text that is one document.
DOCUMENT_SUFFIXES = CODE_SUFFIXES | _words("adoc htm html markdown md mdx org rst tex xml")
NOT_TEXT_SUFFIXES = _words(
    """a avi bin bmp ckpt class crc db dll doc docx dylib eot exe flac gif h5 ico idx jar jpeg
    jpg mkv model mov mp3 mp4 npy npz o ods odt ogg otf pdf pickle pkl png pptx pt pth pyc
    safetensors so sqlite svg tif tiff ttf wasm wav webp whl woff woff2 xls xlsx"""
)
_COMPRESSED_SUFFIXES = _words("gz gzip zst zstd bz2 xz lz4 br deflate zz snappy sz lzo")


def suffix_of(path: str) -> str:
    """The suffix under any that names a compression, in lower case and without its dot."""
    parts = path.rpartition("/")[2].lower().split(".")[1:]
    if parts and parts[-1] in _COMPRESSED_SUFFIXES:
        parts.pop()
    return parts[-1] if parts else ""


def is_crawl_index(path: str) -> bool:
    """Whether it is named like a list of a crawl's files or pages."""
    lists = r"(warc|wet|wat|robotstxt|non200responses|segment|cc-index(-table)?)\.paths"
    return bool(re.search(rf"(\b{lists}|\.cdxj?|\bcdx-\d+)(\.gz|\.zst)?$", path.lower()))


def has_compressed_suffix(path: str) -> bool:
    return path.rpartition(".")[2].lower() in _COMPRESSED_SUFFIXES


def has_corpus_suffix(path: str) -> bool:
    """Whether it is named like a file of many documents."""
    suffixes = {*BY_SUFFIX, *LINE_SUFFIXES, *ARCHIVE_SUFFIXES}
    return suffix_of(path) in suffixes or has_compressed_suffix(path)

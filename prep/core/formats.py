"""The input formats. A new one is a module in `prep.readers`, and a line in this table."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Format:
    module: str  # In `prep.readers`.
    position: str  # What an origin's number counts: "line", "row", "item" or "record".
    suffixes: tuple[str, ...] = ()  # These mark a file of records in a folder.
    magic: tuple[bytes, ...] = ()  # How the files of a binary format start.
    compressed: bool = False  # Whether the format has compression of its own.
    quick: bool = False  # Whether a library reads it, at hundreds of MB a second.
    # Raise this when files that were surveyed as this format should be looked at again. Only
    # those whose survey then comes out differently are built again.
    revision: int = 0


FORMATS = {
    "jsonl": Format("jsonl", "line", ("jsonl", "ndjson", "jsonlines"), quick=True),
    "json": Format("json_items", "item", ("json",)),
    "parquet": Format(
        "parquet", "row", ("parquet", "pq"), (b"PAR1\x15",), compressed=True, quick=True
    ),
    "arrow": Format(
        "arrow", "row", ("arrow", "feather"), (b"ARROW1\0\0", b"\xff\xff\xff\xff"), quick=True
    ),
    "csv": Format("delimited", "line", ("csv", "tsv"), revision=1),
    "warc": Format("warc", "record", ("warc", "wet")),
    "text": Format("text", "line", revision=1),
    "tar": Format("archive", "member"),
    "zip": Format("archive", "member", compressed=True),
}
ARCHIVE_FORMATS = ("tar", "zip")
# What source.format can name. In an archive, it is the format of the members.
RECORD_FORMATS = tuple(name for name in FORMATS if name not in ARCHIVE_FORMATS)
BY_SUFFIX = {suffix: name for name, format in FORMATS.items() for suffix in format.suffixes}

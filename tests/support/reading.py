"""Write source files in every form, and read them back as the builder does."""

import bz2
import csv
import gzip
import io
import json
import lzma
import sys
import zlib
from dataclasses import dataclass, field
from itertools import pairwise

import msgspec
import pyarrow as pa

import prep
from prep import readers, sources
from prep.core.documents import WHOLE_RECORD
from prep.recipe.settings import SourceSettings

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

COMPRESS = {"gz": gzip.compress, "zst": zstd.compress, "bz2": bz2.compress, "xz": lzma.compress}
RARER_COMPRESS = {
    "lz4": lambda data: pa.compress(data, "lz4", asbytes=True),
    "br": lambda data: pa.compress(data, "brotli", asbytes=True),
    "zz": zlib.compress,
    "deflate": lambda data: zlib.compress(data, wbits=-15),
}


@dataclass
class Reading:
    texts: list = field(default_factory=list)
    targets: list = field(default_factory=list)
    lines: list = field(default_factory=list)  # From 1 at the start of the file.
    fields: list = field(default_factory=list)
    bad: dict = field(default_factory=dict)  # Line -> reason.
    nulls: int = 0
    dropped: dict = field(default_factory=dict)  # Line -> any other reason.
    repaired: int = 0
    pieces: int = field(default=0, compare=False)
    notices: tuple = ()


def listed(*entries, exclude="/nowhere", **settings):
    settings = SourceSettings(train=tuple(map(str, entries)), **settings)
    return sources.list_sources(settings, str(exclude)).splits["train"]


def read_all(path, unit_bytes=10**9, whole_records=False, **settings):
    """Read one file range by range, checking what `read` promises on the way."""
    (file,) = listed(path)
    survey = readers.survey(file, SourceSettings(**settings), unit_bytes)
    survey = msgspec.json.decode(msgspec.json.encode(survey), type=readers.Survey)
    assert (survey.borders[0], survey.borders[-1]) == (0, file.size)
    result, before = Reading(pieces=len(survey.borders) - 1, notices=survey.notices), 0
    for start, end in pairwise(survey.borders):
        assert start < end or file.size == 0
        assert readers.lines_before(file, survey.options, start) == before
        with readers.open_range(file, survey.options, start, end) as reader:
            for batch in readers.read(reader, [WHOLE_RECORD] * whole_records):
                result.texts += [text.decode() for text in batch.texts]
                if len(batch.segments) > len(batch):
                    result.targets += [text.decode() for text in list(batch.segments)[1::2]]
                result.lines += (batch.origins["line"] + before + 1).tolist()
                result.fields += list(batch.fields.get(WHOLE_RECORD, ()))
                result.bad |= {b.line + before + 1: b.reason for b in readers.bad_records(batch)}
                result.nulls += sum(len(d.origins) for d in batch.drops if d.reason == "empty")
                for drops in (d for d in batch.drops if d.reason not in ("bad", "empty")):
                    lines = (drops.origins["line"] + before + 1).tolist()
                    result.dropped |= dict.fromkeys(lines, drops.reason)
                result.repaired += batch.repaired
        before += reader.lines_read
    return result


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def jsonl(texts):
    return "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts).encode()


def as_csv(rows, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows(rows)
    return out.getvalue().encode()


def built_texts(folder, split="train"):
    """The documents of a dataset built with `--tokenizer bytes`."""
    dataset = prep.open_dataset(folder)
    assert all(ids[-1] == dataset.tokenizer.eos_id for ids in dataset[split])
    return [bytes(ids[:-1].tolist()).decode() for ids in dataset[split]]

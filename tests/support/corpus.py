"""Small corpora, built with the `bytes` tokenizer so that the right ids are plain to see."""

import json
import random
import struct

import numpy as np

from tests.support.commands import build

EOS = 256
SMALL_UNITS = ("--tokenizer", "bytes", "--set", "shard.source_mb=0.004")
_WORDS = ["kettle", "dawn", "boat", "Zoë", "雨", "red", "counted", "the", "sang", "at", "3", "\n"]


def sentences(count, seed=0):
    """Distinct texts of about 60 bytes."""
    draw = random.Random(seed)
    return [f"{seed}.{n} " + " ".join(draw.choices(_WORDS, k=10)) for n in range(count)]


def jsonl(records):
    tables = ({"text": record} if isinstance(record, str) else record for record in records)
    return "".join(json.dumps(table, ensure_ascii=False) + "\n" for table in tables).encode()


def write_jsonl(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(jsonl(records))
    return path


def build_small(source, out, *args, **options):
    """Build in units of 4 kB, which is about 55 of `sentences`."""
    return build(source, "--out", out, *SMALL_UNITS, *args, **options)


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_bytes())


def texts_of(folder, split="train"):
    """Decode a split from its files alone, as docs/format.md describes them."""
    texts = []
    for shard in manifest_of(folder)["splits"][split]["shards"]:
        index = (folder / shard["idx"]).read_bytes()
        (count,) = struct.unpack_from("<Q", index, 18)
        ids = np.memmap(folder / shard["bin"], dtype="<u2", mode="r")
        for document in np.split(ids, np.frombuffer(index, "<i4", count, 34).cumsum()[:-1]):
            assert document[-1] == EOS
            texts.append(bytes(document[:-1].tolist()).decode())
    return texts


def published(folder):
    """The bytes of the manifest and of every file that it names."""
    manifest = manifest_of(folder)
    names = ["manifest.json", f"versions/{manifest['version']}.json", manifest["origins"]]
    names += [f"{manifest['tokenizer']['path']}/{name}" for name in manifest["tokenizer"]["files"]]
    for split in manifest["splits"].values():
        kinds = ("bin", "idx", "docs", "plan", "mask")
        names += [shard[kind] for shard in split["shards"] for kind in kinds if shard.get(kind)]
        names += [file for shard in split["shards"] for file in shard.get("columns", {}).values()]
    return {name: (folder / name).read_bytes() for name in names}


def shrink_chunks(monkeypatch, entries):
    """Have deduplication take as many partitions and passes as it would for a large corpus."""
    from prep.select import shuffle

    monkeypatch.setattr(shuffle, "CHUNK_ENTRIES", entries)
    monkeypatch.setattr(shuffle, "_FAN_OUT", 3)


def files_holding(folder, text):
    """Those with `text` in them, as UTF-8 or as the ids of the `bytes` tokenizer."""
    forms = [text.encode(), np.array([*text.encode()], "<u2").tobytes()]
    files = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return [path for path in files if any(form in path.read_bytes() for form in forms)]

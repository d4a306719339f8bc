"""Text: each document's exact cleaned text and its columns, as Parquet."""

import json
import logging
from collections.abc import Iterable
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from prep.core.columns import Numbers, Strings
from prep.core.documents import Documents
from prep.core.errors import UsageError
from prep.core.printable import one_line
from prep.core.ragged import Texts
from prep.dataset import Split
from prep.dataset.columns import HOW_TO_COUNT_COPIES, column_types, lacks_copies
from prep.dataset.files import check_files
from prep.dataset.manifest import Manifest
from prep.dataset.mapping import forget_maps
from prep.dataset.packing.layout import Array
from prep.export.job import Job, Run, by_shard, numbered_runs
from prep.export.parquet import DEFAULT_TOKENS, file_name

log = logging.getLogger(__name__)


def text_columns(manifest: Manifest) -> list[str]:
    """The columns that hold the document itself."""
    return ["messages", "tools"] if manifest.masked else ["text", *["target"] * manifest.pairs]


def check(job: Job) -> None:
    manifest = job.dataset.manifest
    if lacks_copies(manifest.records, columns := column_types(manifest.shards())):
        log.info(HOW_TO_COUNT_COPIES)
    for name in columns:
        if name.lower() in text_columns(manifest):
            raise UsageError(
                f'{job.dataset.path} has a column "{name}", and the export needs that name for its '
                f'text. Rename it in the recipe; in source.keep_fields, as "source_{name}={name}".'
            )


def write(job: Job, split: Split, folder: Path) -> None:
    for shard in () if split.dataset.cached else split.shards:  # A download is checked anyway.
        check_files(split.dataset.store, shard, [shard.docs, *(shard.columns or {}).values()])
    runs, paths = numbered_runs(job, split, job.shard_tokens or DEFAULT_TOKENS), []
    for number, group in groupby(runs, key=itemgetter(0)):
        paths.append(folder / f"{number}.part")  # Its name will say how many there are.
        _write_file(paths[-1], (_table(split, run) for _, run in group))
        forget_maps()  # Or all the shards would stay in memory.
    for number, path in enumerate(paths):
        path.rename(folder / file_name(split.name, number, len(paths)))


def _write_file(path: Path, row_groups: Iterable[Any]) -> None:
    import pyarrow.parquet as pq

    tables = iter(row_groups)
    table = next(tables)
    long = {"text", "target", "messages", "tools", "id", "origin"}
    short = [name for name in table.column_names if name not in long]
    options = {"compression": "zstd", "use_dictionary": short, "write_statistics": short}
    # Without Arrow's own schema, readers see plain strings in place of large ones.
    with (
        open(path, "wb") as file,
        pq.ParquetWriter(file, table.schema, store_schema=False, **options) as writer,
    ):
        while table is not None:
            writer.write_table(table)
            table = next(tables, None)


def _table(split: Split, run: Run) -> Any:
    import pyarrow as pa

    groups = by_shard(run.shards)
    parts = [_shard_table(split, int(run.shards[each[0]]), run.rows[each]) for each in groups]
    table, order = pa.concat_tables(parts), np.concatenate(groups)
    is_in_order = (np.diff(order) > 0).all()
    return table if is_in_order else table.take(Numbers(np.argsort(order)).to_arrow())


def _shard_table(split: Split, shard: int, rows: Array) -> Any:
    import pyarrow as pa

    documents, manifest = split.shard_text(shard, rows), split.dataset.manifest
    texts = _messages(documents) if split.masked else _sides(documents)
    digits = np.frombuffer(split.shard_docs(shard)["hash"][rows].tobytes().hex().encode(), np.uint8)
    columns = dict(zip(text_columns(manifest), texts, strict=True))
    columns["id"] = Strings(Texts.from_lengths(digits, np.full(len(rows), 32))).to_arrow()
    columns["origin"] = _origins(split, shard, documents.origins)
    for name in column_types(manifest.shards()):
        columns[name] = split.shard_column(shard, name).take(rows).to_arrow()
    return pa.table(columns)


def _sides(documents: Documents) -> list[Any]:
    each = documents.sequences_each
    sides = np.arange(len(documents.segments)) % each
    return [Strings(documents.segments.select(sides == n)).to_arrow() for n in range(each)]


def _messages(documents: Documents) -> list[Any]:
    """As JSON, since no one type of struct holds every key that a message may have."""
    import pyarrow as pa

    def as_json(value: object) -> str | None:
        return json.dumps(value, ensure_ascii=False) if value else None

    both = zip(*map(json.loads, documents.segments), strict=True)
    return [pa.array(map(as_json, values), pa.string()).cast(pa.json_()) for values in both]


def _origins(split: Split, shard: int, origins: Array) -> Any:
    """As `str(split.origin(n))` spells them."""
    import pyarrow as pa
    import pyarrow.compute as pc

    used, which = np.unique(origins["file"], return_inverse=True)
    paths, firsts, kinds = zip(*map(split.shard_origins(shard).__getitem__, used), strict=True)
    places = Strings.of([f"{one_line(p)}, {kind}" for p, kind in zip(paths, kinds, strict=True)])
    numbers = Numbers(np.array(firsts)[which] + origins["line"]).to_arrow().cast(pa.large_string())
    space = Strings.of([" "]).to_arrow()[0]
    return pc.binary_join_element_wise(
        places.to_arrow().take(Numbers(which).to_arrow()), numbers, space
    )

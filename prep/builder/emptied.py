"""A build that leaves nothing to train on is not published, but says where everything went."""

import shlex

from prep.core.errors import DataError
from prep.core.printable import one_line
from prep.dataset.manifest import Manifest, RecordCounts
from prep.dataset.versions import read_optional
from prep.select.drop_log import DropLog
from prep.store import Store

_MANIFEST = "drops/unpublished.json"


def check_documents(manifest: Manifest, drops: DropLog, store: Store) -> None:
    """Raise if there are none to train on, and keep what `prep dropped` needs to show why."""
    records = manifest.records
    if manifest.splits["train"].documents or records.read == records.kept:
        store.delete([_MANIFEST])
    else:
        drops.save(store, manifest.version)
        store.put(_MANIFEST, manifest.to_bytes())
    if manifest.splits["train"].documents:
        return
    if any(reason.startswith("select.") for reason in records.dropped):
        problem = "[select] leaves no documents to train on. Loosen it."
    elif records.kept:
        problem = (
            f"There are no documents to train on: all {records.kept:,} that are kept went to "
            "validation. Use --val-fraction 0, or check that --val differs from the training input."
        )
    else:
        fields = "the messages' roles" if manifest.format == 2 else "--text-field"
        problem = (
            f"The source gave no documents, from {records.read:,} records. "
            f"Check the paths, {fields} and [clean]."
        )
    if manifest.skipped_files:
        problem += f" {len(manifest.skipped_files):,} files were skipped as damaged."
    if records.read > records.kept:
        command = f"prep dropped {one_line(shlex.quote(store.url))} --limit 20"
        problem += f"\n{_funnel(records)}\nSee what went with: {command}"
    raise DataError(problem)


def load_emptied(store: Store) -> Manifest | None:
    """What the last build would have published, until gc removes its record of drops."""
    if data := read_optional(store, _MANIFEST):
        manifest = Manifest.parse(data, store.shown(_MANIFEST))
        return manifest if DropLog.load(store, manifest.version).units else None
    return None


def _funnel(records: RecordCounts) -> str:
    from prep.core.tables import Table, aligned, count, funnel_table

    if records.funnel:
        table = funnel_table(records.funnel)
    else:
        dropped = [[f"  {reason}", count(-n)] for reason, n in records.dropped.items() if n]
        rows = [["read", count(records.read)], *dropped, ["kept", count(records.kept)]]
        table = Table(["Left after", "documents"], rows)
    return "\n".join(f"  {line}" for line in aligned(table).splitlines())

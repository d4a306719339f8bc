"""A textfile for Prometheus' node exporter. Any number of datasets can share one."""

import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from prep.core.errors import ShardmillError
from prep.core.files import lock_file, write_atomically
from prep.core.printable import one_line
from prep.store import Store, open_output
from prep.versions.folder import is_held
from prep.versions.publishing import reporting_failure
from prep.versions.version import Version

_HELP = {
    "shardmill_recipe_valid": "1 if the recipe loaded the last time, else 0.",
    "shardmill_last_run_success": "1 if the last build succeeded, else 0.",
    "shardmill_last_run_timestamp_seconds": "When the last build ended.",
    "shardmill_last_run_duration_seconds": "How long the last build took.",
    "shardmill_last_success_timestamp_seconds": "When the last successful build ended.",
    "shardmill_held": "1 while a rollback keeps builds from publishing, else 0.",
    "shardmill_tokens": "Tokens in all splits of the current version.",
    "shardmill_documents": "Documents in all splits of the current version.",
    "shardmill_rejects": "Bad records that were dropped from the current version.",
    "shardmill_skipped_files": "Damaged files that the current version leaves out.",
}
# A label can hold only these three escapes. Any other makes the exporter refuse the whole file.
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})
_SAMPLE = re.compile(r'(?m)^(\w(?:[^\\\n]|\\[\\"n])*) (\S+)$')


def update_metrics(path: Path, dataset: str, succeeded: bool, seconds: float) -> None:
    values = {
        "last_run_success": int(succeeded),
        "last_run_timestamp_seconds": int(time.time()),
        "last_run_duration_seconds": round(seconds, 2),
    }
    if succeeded:
        values["last_success_timestamp_seconds"] = int(time.time())
    with suppress(OSError, ShardmillError):  # The earlier figures then stay.
        values |= _current_version(open_output(dataset))
    _update(path, f"dataset={_quoted(dataset)}", values)


def update_recipe_metric(path: Path, recipe: str, valid: bool) -> None:
    """A recipe that does not load names no dataset, so it has a gauge of its own."""
    _update(path, f"recipe={_quoted(recipe)}", {"recipe_valid": int(valid)})


def _current_version(store: Store) -> dict[str, int]:
    """What readers get, which during a rollback is not what the build made."""
    manifests = [manifest for _, manifest in Version.load(store).datasets().values()]
    return {
        "held": int(is_held(store)),
        "tokens": sum(shard.tokens for manifest in manifests for shard in manifest.shards()),
        "documents": sum(manifest.records.kept for manifest in manifests),
        "rejects": sum(manifest.records.dropped.get("bad", 0) for manifest in manifests),
        "skipped_files": sum(len(manifest.skipped_files) for manifest in manifests),
    }


def _quoted(text: str) -> str:
    return f'"{os.fsencode(text).decode(errors="backslashreplace").translate(_ESCAPES)}"'


def _update(path: Path, label: str, values: Mapping[str, float]) -> None:
    with reporting_failure(f"write the metrics to {one_line(str(path))}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        with lock_file(path.with_name(f".{path.name}.lock"), wait=True):
            text = path.read_bytes().decode(errors="replace") if path.exists() else ""
            samples = dict(_SAMPLE.findall(text)) | {
                f"shardmill_{name}{{{label}}}": str(value) for name, value in values.items()
            }
            write_atomically(path, _render(samples).encode())


def _render(samples: dict[str, str]) -> str:
    lines, described = [], set()
    for series, value in sorted(samples.items()):
        name = series.partition("{")[0]
        if name in _HELP and name not in described:
            lines += [f"# HELP {name} {_HELP[name]}", f"# TYPE {name} gauge"]
            described.add(name)
        lines.append(f"{series} {value}")
    return "\n".join(lines) + "\n"

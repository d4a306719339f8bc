"""What a build reports. `prep build --json` prints these fields."""

from dataclasses import dataclass, field
from typing import Any, Literal

Status = Literal["built", "unchanged", "held", "dry_run"]


@dataclass(frozen=True, kw_only=True)
class BuildResult:
    status: Status
    path: str
    version: str | None = None
    executor: str = "inline"
    units: dict[str, int]  # "built" and "reused"
    records: dict[str, Any] = field(default_factory=dict)  # As in the manifest.
    splits: dict[str, dict[str, int]] = field(default_factory=dict)
    skipped_files: tuple[str, ...] = ()
    packing: dict[str, Any] = field(default_factory=dict)  # The training split's rows.
    source_bytes: int = 0  # In the units that were built.
    seconds: float = 0
    pending: list[dict[str, Any]] = field(default_factory=list)  # A dry run's units, and why.

"""Finds out whether a unit that an earlier release built is what this one would build.

Nothing that such a unit stored tells whether part of a conversation was lost. So it is built once
more, into a folder that is thrown away. Files are named for their content, so if the names are the
same, the unit was right and stays as it is.
"""

import tempfile
from collections.abc import Generator
from dataclasses import replace

from prep.builder.unit_task import Failed, UnitContext, build_unit
from prep.builder.units import Unit
from prep.core.errors import DataError
from prep.store import open_output
from prep.tasks.cache import Job
from prep.tasks.executor import LastWrites, Progress
from prep.tasks.results import TaskResult
from prep.versions.exclusions import REASON


def is_still_right(context: UnitContext, job: Job[Unit]) -> Generator[Progress, None, bool]:
    """A task. The job has its cached result."""
    with tempfile.TemporaryDirectory() as scratch:
        outcome = yield from build_unit(replace(context, store=open_output(scratch)), job)
        if isinstance(outcome, Failed):
            return False  # The real attempt reports it.
        built = outcome.finish() if isinstance(outcome, LastWrites) else outcome
        if built.product.dropped.get(REASON, 0) < job.result().dropped.get(REASON, 0):
            raise DataError(
                f"A conversation that was taken down from {job.input} is now read more fully, so "
                "its hash no longer matches. Delete it from the source, and build again: "
                f"`prep dropped --reason {REASON}` lists the places."
            )
        return _summary(built.product) == _summary(job.result())


def _summary(result: TaskResult) -> object:
    shards = {name: [(s.bin, s.docs, s.mask) for s in each] for name, each in result.shards.items()}
    return shards, result.dropped, result.funnel, result.repaired

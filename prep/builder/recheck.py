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
from prep.store import open_output
from prep.tasks.cache import Job
from prep.tasks.executor import LastWrites, Progress
from prep.tasks.results import TaskResult


def is_still_right(context: UnitContext, job: Job[Unit]) -> Generator[Progress, None, bool]:
    """A task. The job has its cached result."""
    with tempfile.TemporaryDirectory() as scratch:
        outcome = yield from build_unit(replace(context, store=open_output(scratch)), job)
        if isinstance(outcome, Failed):
            return False  # The real attempt reports it.
        built = outcome.finish() if isinstance(outcome, LastWrites) else outcome
        return _summary(built.product) == _summary(job.result())


def _summary(result: TaskResult) -> object:
    shards = {name: [(s.bin, s.docs, s.mask) for s in each] for name, each in result.shards.items()}
    return shards, result.dropped, result.funnel, result.repaired

"""Checks on archives. Their members are known only once they are read, and results are cached."""

from collections.abc import Sequence

from prep.builder.units import Unit
from prep.core.errors import DataError, UsageError
from prep.core.formats import ARCHIVE_FORMATS
from prep.core.printable import some_of
from prep.readers import open_range
from prep.sources.split_names import is_all_held_out
from prep.tasks.cache import Job
from prep.tasks.results import TaskResult


def has_misread_members(unit: Unit, result: TaskResult) -> bool:
    """Whether an earlier release chose or cut an archive's members in another way."""
    for number, each in enumerate(() if result.members_checked else unit.ranges):
        if each.options.format in ARCHIVE_FORMATS:
            from prep.readers.archive import was_read_rightly  # Late, as every format is.

            names = [name for name, _ in result.members.get(number, ())]
            try:
                with open_range(each.file, each.options, each.start, each.end) as reader:
                    if not was_read_rightly(reader, names, limited=unit.limit is not None):
                        return True
            except (DataError, FileNotFoundError):
                return True  # The unit's task will report it.
    return False


def refuse_held_out_archives(jobs: Sequence[Job[Unit]]) -> None:
    """An archive of nothing but test data is trained on only if there is nothing else."""
    training = [job for job in jobs if job.input.val_fraction < 1]
    held_out = {
        job.input.ranges[number].file: [name for name, _ in members]
        for job in training
        for number, members in job.result().members.items()
        if is_all_held_out([name for name, _ in members])
    }
    if held_out and any(r.file not in held_out for job in training for r in job.input.ranges):
        archive, names = next(iter(held_out.items()))
        raise UsageError(
            f"All of {archive.shown} is named as held-out data ({some_of(names)}). Leave it out "
            "with source.exclude, or give it to --val. To train on it, unpack it and name them."
        )

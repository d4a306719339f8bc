"""Bad records: each unit lists its own, and the build holds them against --max-bad."""

import json
import logging
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction

from prep.builder.assembly import files_by_unit
from prep.builder.units import Unit, UnitFile
from prep.core.conversations import UNPRINTABLE
from prep.core.errors import DataError
from prep.dataset.files import Kind
from prep.readers import NOT_UTF8, BadRecord
from prep.recipe.settings import SourceSettings
from prep.store import Store
from prep.tasks.cache import Job

log = logging.getLogger(__name__)

REJECTS = "rejects.jsonl"
MOST_LISTED = 10_000  # For each unit. The rest are only counted.
_EXAMPLES = 5
_MISREAD = (
    "So many bad records suggest that the input is not being read as it was written. "
    "Check --text-field, --records, --format and any clean.where, or mend the input."
)
_TEMPLATE = (
    "Take that part out of the conversations, or choose another template: "
    "--set tokenizer.chat_template=chatml prints every part."
)
_ENCODING = (
    "If a file is not in UTF-8, convert it. If none is, name their encoding, as in "
    "--encoding cp1252: that applies to every file without a byte order mark."
)


def save_rejects(rejects: list[BadRecord], store: Store) -> str | None:
    lines = "".join(json.dumps([bad.file, bad.line, bad.reason]) + "\n" for bad in rejects)
    return Kind.REJECTS.put(store, lines.encode()) if lines else None


def give_up_after(source: SourceSettings) -> float:
    """How many bad records end a unit early.

    Up to MOST_LISTED it is finished, so that a larger budget can reuse it. A share depends on the
    records still to come, and a file that is full of bad ones may yet turn out to be damaged.
    """
    if source.skip_damaged or str(source.max_bad).endswith("%"):
        return math.inf
    return max(int(source.max_bad), MOST_LISTED)


def gave_up(
    unit: Unit, files: list[UnitFile], rejects: list[BadRecord], bad: int, read: int
) -> DataError:
    examples = []
    for reject in rejects[:_EXAMPLES]:
        file = files[reject.file]
        # The true number would take reading all that lies before the range.
        start = unit.ranges[file.range].start
        after = f" after byte {start:,}" if start else ""
        examples.append(f"{file.shown}, {file.position} {reject.line + 1}{after}: {reject.reason}")
    misencoded = any(_is_misencoded(files[reject.file], reject.reason) for reject in rejects)
    unprintable = any(reject.reason.startswith(UNPRINTABLE) for reject in rejects)
    return DataError(
        f"{bad:,} of the first {read:,} records of {unit} are bad, so the build stopped:"
        + "".join(f"\n  {example}" for example in examples)
        + f"\n{_ENCODING if misencoded else _TEMPLATE if unprintable else _MISREAD}"
        + ("\nTo read on and count them all, give --max-bad a share, such as 1%." * (bad < read))
    )


def check_bad_records(units: Sequence[Job[Unit]], max_bad: int | str, store: Store) -> None:
    """List the bad records, and raise if they are over the budget."""
    bad = sum(job.result().dropped.get("bad", 0) for job in units)
    if not bad:
        store.delete([REJECTS])
        return
    examples: list[str] = []
    misencoded = unprintable = False
    with store.writing(REJECTS) as out:
        for file, number, reason in _rejects(units, store):
            entry = {"file": file.shown, file.position: number, "reason": reason}
            out.write(json.dumps(entry).encode() + b"\n")
            unprintable |= reason.startswith(UNPRINTABLE)
            misencoded |= _is_misencoded(file, reason)
            if len(examples) < _EXAMPLES:
                examples.append(f"\n  {file.shown}, {file.position} {number}: {reason}")
    read = sum(job.result().read for job in units)
    budget = str(max_bad)
    allowed = Fraction(budget[:-1]) / 100 * read if budget.endswith("%") else int(budget)
    found = f"{bad:,} of {read:,} records {'is' if bad == 1 else 'are'} bad"
    listed = "".join(examples) + f"\nThey are listed in {store.url}/{REJECTS}."
    listed += f"\n{_ENCODING}" * misencoded + f"\n{_TEMPLATE}" * unprintable
    if bad <= allowed and bad < read:
        log.warning("%s, within --max-bad %s.%s", found, budget, listed)
        return
    # Dropping most of a corpus is no cure, and people follow advice.
    if bad > read / 2:
        advice = "" if misencoded or unprintable else f"\n{_MISREAD}"
    else:
        advice = (
            f"\nMend the input, or drop what is bad with --max-bad {bad} (it is now {budget}). "
            "That rerun tokenizes nothing again."
        )
    raise DataError(f"{found}, so nothing was published:{listed}{advice}")


def _is_misencoded(file: UnitFile, reason: str) -> bool:
    """Formats that count rows or records say what their encoding is."""
    return reason.startswith(NOT_UTF8) and file.position in ("line", "item")


def _rejects(units: Sequence[Job[Unit]], store: Store) -> Iterator[tuple[UnitFile, int, str]]:
    for job, files in zip(units, files_by_unit(units), strict=True):
        if name := job.result().rejects:
            with store.open(name) as entries:
                for number, line, reason in map(json.loads, entries):
                    file, first_line = files[number]
                    yield file, first_line + line, reason

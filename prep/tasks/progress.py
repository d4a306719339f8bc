"""Shows how far a set of tasks has come: a bar on a terminal, and elsewhere a line now and then."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from prep.tasks.executor import OnProgress, Progress

_LINE_SECONDS = 10


@contextmanager
def showing_progress(
    title: str, sizes: Sequence[int], describe: Callable[[Progress, float], str], shown: bool
) -> Iterator[OnProgress]:
    """`describe` gets the sum of the tasks' progress, and the seconds so far."""
    if not shown:
        yield lambda *_: None
        return
    from tqdm import tqdm

    terminal, reached = sys.stderr.isatty(), dict[int, Progress]()
    started = said = time.monotonic()
    total_bytes, done, count = sum(sizes), 0, 0
    layout = "{percentage:3.0f}% {bar} {desc}"

    def advance(position: int, progress: Progress) -> None:
        nonlocal done, count, said
        last, reached[position] = reached.get(position, Progress(0, 0)), progress
        done += progress.source_bytes - last.source_bytes
        count, now = count + progress.count - last.count, time.monotonic()
        seconds = max(now - started, 1e-3)
        left = tqdm.format_interval(seconds * max(total_bytes - done, 0) / done) if done else "?"
        status = f"{describe(Progress(done, count), seconds)}, {left} left"
        bar.set_description_str(status, refresh=False)
        bar.update(done - bar.n)
        if not terminal and now - said >= _LINE_SECONDS:
            print(status, file=sys.stderr, flush=True)
            said = now

    if not terminal:
        print(title, file=sys.stderr, flush=True)
    with tqdm(total=total_bytes, bar_format=layout, leave=False, disable=not terminal) as bar:
        yield advance

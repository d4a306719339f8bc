"""A build's progress: a bar on a terminal, and a plain line now and then elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from prep.tasks.executor.inline import Progress

_LINE_SECONDS = 10


@contextmanager
def show_progress(total_bytes: int, shown: bool) -> Iterator[Callable[[object, Progress], None]]:
    """Yields a function to call with a job and how far it has come."""
    if not shown:
        yield lambda *_: None
        return
    from tqdm import tqdm

    terminal, reached = sys.stderr.isatty(), dict[int, Progress]()
    started = said = time.monotonic()
    done = tokens = 0
    layout = "{percentage:3.0f}% {bar} {desc}"

    def advance(job: object, progress: Progress) -> None:
        nonlocal done, tokens, said
        last, reached[id(job)] = reached.get(id(job), Progress(0, 0)), progress
        done += progress.source_bytes - last.source_bytes
        tokens, now = tokens + progress.tokens - last.tokens, time.monotonic()
        seconds = max(now - started, 1e-3)
        left = tqdm.format_interval(seconds * max(total_bytes - done, 0) / done) if done else "?"
        status = (
            f"{done / 1e6:,.0f} of {total_bytes / 1e6:,.0f} MB, {done / 1e6 / seconds:,.1f} MB/s, "
            f"{tokens / 1e6 / seconds:,.1f}M tokens/s, {left} left"
        )
        bar.set_description_str(status, refresh=False)
        bar.update(done - bar.n)
        if not terminal and now - said >= _LINE_SECONDS:
            print(status, file=sys.stderr, flush=True)
            said = now

    if not terminal:
        print(f"Tokenizing {tqdm.format_sizeof(total_bytes, 'B')}", file=sys.stderr, flush=True)
    with tqdm(total=total_bytes, bar_format=layout, leave=False, disable=not terminal) as bar:
        yield advance

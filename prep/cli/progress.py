"""A build's progress: a bar on a terminal, and a plain line now and then elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_LINE_SECONDS = 10


@contextmanager
def show_progress(total_bytes: int) -> Iterator[Callable[[int, int], None]]:
    from tqdm import tqdm

    terminal = sys.stderr.isatty()
    started = said = time.monotonic()
    done = tokens = 0
    layout = "{percentage:3.0f}% {bar} {desc}"

    def advance(more_bytes: int, more_tokens: int) -> None:
        nonlocal done, tokens, said
        done, tokens, now = done + more_bytes, tokens + more_tokens, time.monotonic()
        seconds = max(now - started, 1e-3)
        left = tqdm.format_interval(seconds * max(total_bytes - done, 0) / done) if done else "?"
        status = (
            f"{done / 1e6:,.0f} of {total_bytes / 1e6:,.0f} MB, {done / 1e6 / seconds:,.1f} MB/s, "
            f"{tokens / 1e6 / seconds:,.1f}M tokens/s, {left} left"
        )
        bar.set_description_str(status, refresh=False)
        bar.update(more_bytes)
        if not terminal and now - said >= _LINE_SECONDS:
            print(status, file=sys.stderr, flush=True)
            said = now

    if not terminal:
        print(f"Tokenizing {tqdm.format_sizeof(total_bytes, 'B')}", file=sys.stderr, flush=True)
    with tqdm(total=total_bytes, bar_format=layout, leave=False, disable=not terminal) as bar:
        yield advance

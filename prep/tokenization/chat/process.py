"""Runs chat templates in a process of their own, with limits on its time and memory.

A template is a program that comes with a downloaded tokenizer. jinja2's sandbox keeps it from
files, but one expression can still take hours or all the memory, and only the operating system
can stop that. Each process that builds keeps one such child, which ends when its input does.
"""

import atexit
import gc
import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

from prep.core.errors import ShardmillError, UsageError

# Real templates need a thousandth of this time. It is CPU time, which other work does not use up.
_SECONDS = 3
_SECONDS_PER_MB = 5
_SECONDS_PER_PAIR = 2e-5  # Of messages: some templates look through all of them for each one.
_BYTES = 512 << 20
_BYTES_PER_BYTE = 60  # Of the conversations that it is given.
_OUT_OF_MEMORY = 3  # The child's exit code.

Result = TypeVar("Result")
_lock = threading.Lock()


def run_limited(template: str, function: Callable[..., Result], *arguments: Any) -> Result:
    """`function(*arguments)`, in the child. Raises UsageError, naming a template that runs away."""
    request = pickle.dumps((function, arguments))
    with _lock:
        if _child(os.getpid()).poll() is not None:
            _end_child()
        child = _child(os.getpid())
        assert child.stdin and child.stdout
        try:
            child.stdin.write(len(request).to_bytes(8) + request)
            child.stdin.flush()
            result: Result | ShardmillError = pickle.load(child.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            code = child.wait()
            raise _ended(template, code) from None
        except BaseException:  # Its answer would be taken for that to the next request.
            _end_child()
            raise
    if isinstance(result, ShardmillError):
        raise result
    return result


def restart_clock(size: int = 0, messages: int = 0) -> None:
    """In the child: allow time for a conversation of this many characters and messages."""
    seconds = _SECONDS + _SECONDS_PER_MB * size / 1e6 + _SECONDS_PER_PAIR * messages**2
    signal.setitimer(signal.ITIMER_PROF, seconds)  # Its signal ends the process.


def _ended(template: str, code: int) -> ShardmillError:
    problems = {-signal.SIGPROF: "takes too much time", _OUT_OF_MEMORY: "takes too much memory"}
    if code not in problems:
        return ShardmillError(
            f"The process that ran the chat template {template} ended with code {code}."
        )
    return UsageError(
        f"The chat template {template} cannot be used: it {problems[code]}, far past the limit "
        'that real ones keep to. Set tokenizer.chat_template to a corrected copy, or to "chatml".'
    )


@cache  # By the parent's id, since a fork must not share its pipes.
def _child(parent: int) -> "subprocess.Popen[bytes]":
    settings = {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
    child = subprocess.Popen(
        [sys.executable, "-P", "-c", f"from {__name__} import _serve; _serve()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | settings,
        process_group=0,  # Ctrl-C is for the parent.
    )
    atexit.register(_end, child, parent)
    return child


def _end_child() -> None:
    _end(_child(os.getpid()), os.getpid())
    _child.cache_clear()


def _end(child: "subprocess.Popen[bytes]", parent: int) -> None:
    if os.getpid() == parent:
        with suppress(BrokenPipeError), child:
            child.kill()


def _serve() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # The parent may be killed.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    gc.disable()  # A batch makes many objects and few cycles, so once for each is enough.
    gc.freeze()
    requests, answers = sys.stdin.buffer, sys.stdout.buffer
    _, hard = resource.getrlimit(resource.RLIMIT_AS)
    while size := int.from_bytes(requests.read(8)):
        with suppress(ValueError):  # A lower limit is in force, or the system has none.
            resource.setrlimit(resource.RLIMIT_AS, (_BYTES + _BYTES_PER_BYTE * size, hard))
        if len(request := requests.read(size)) < size:
            return
        signal.setitimer(signal.ITIMER_PROF, 0)
        function, arguments = pickle.loads(request)
        try:
            restart_clock()
            result = function(*arguments)
            restart_clock(size)
            answers.write(pickle.dumps(result))
        except ShardmillError as error:
            answers.write(pickle.dumps(error))
        except MemoryError:
            os._exit(_OUT_OF_MEMORY)
        answers.flush()
        gc.collect()

"""Ways to stop a real build at a known point, and a real disk that can fill up."""

import contextlib
import subprocess
import time

import psutil
import pytest

from tests.support.commands import PREP

_TRAP = """
import os, pathlib, time

def wait(text, record):
    folder = pathlib.Path(__file__).parent
    if text == "TRAP" and (folder / "armed").exists():
        (folder / f"caught-{os.getpid()}").touch()
        while (folder / "armed").exists():
            time.sleep(0.02)
    return text
"""


class Trap:
    """While armed, holds any task that meets the text "TRAP"."""

    def __init__(self, folder):
        folder.mkdir()
        (folder / "trap.py").write_text(_TRAP)
        self.folder = folder
        self.args = ("--set", f"clean.function={folder}/trap.py:wait")

    @contextlib.contextmanager
    def holding(self, *args, **options):
        """Start `prep build`, and yield it and the process that is held."""
        (self.folder / "armed").touch()
        command = [*PREP, "build", *map(str, args), *self.args]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, **pipes, **options) as driver:
            try:
                wait_for(lambda: self._caught() or driver.poll() is not None)
                assert self._caught(), driver.communicate()[1]
                mark = self._caught()[0]
                mark.unlink()
                yield driver, psutil.Process(int(mark.name.removeprefix("caught-")))
            finally:
                self.release()
                driver.kill()

    def release(self):
        (self.folder / "armed").unlink(missing_ok=True)

    def _caught(self):
        return list(self.folder.glob("caught-*"))


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)


def alive(processes):
    living = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                living.append(process)
    return living


def unshared(kind, setup, *arguments):
    """The start of a command that runs in a namespace of its own, after a line of shell."""
    script = f'{setup} && shift {len(arguments)} && exec "$@"'
    prefix = ["unshare", "--map-root-user", f"--{kind}", "sh", "-c", script, "sh"]
    prefix += map(str, arguments)
    try:
        subprocess.run([*prefix, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"needs a {kind} namespace (unshare), which this machine does not allow")
    return prefix


def without_network():
    return unshared("net", "ip link set lo up")


def with_private_disk(folder):
    folder.mkdir(exist_ok=True)
    return unshared("mount", 'mount -t tmpfs tmpfs "$1"', folder)


@contextlib.contextmanager
def small_disk(folder):
    """Yields a real file system's path, and a function that remounts it with other options."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*with_private_disk(folder), "sh"], **pipes) as shell:

        def remount(options):
            print(
                f"mount -t tmpfs -o remount,{options} tmpfs '{folder}'; echo $?", file=shell.stdin
            )
            shell.stdin.flush()
            assert shell.stdout.readline() == "0\n"

        remount("rw")
        yield type(folder)(f"/proc/{shell.pid}/root{folder}"), remount

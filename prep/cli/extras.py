"""Under `make shards`, an extra that turns out to be needed is installed, once."""

import os
import sys

_ALLOWED = "SHARDMILL_MAKE_EXTRAS"  # The Makefile lists here the extras that it can install.
_OWN_PYTHON = "SHARDMILL_PYTHON_FOR_"  # Set for an extra that has an environment of its own.


def install_and_restart(extra: str) -> None:
    """Returns only if the extra could not be installed."""
    import subprocess  # Late, because every command loads this module.

    allowed = os.environ.get(_ALLOWED, "").split()
    if extra in allowed and subprocess.call(["make", "--silent", f"extra-{extra}"]) == 0:
        allowed.remove(extra)
        sys.stdout.flush()
        python = os.environ.get(_OWN_PYTHON + extra, sys.executable)
        os.execve(python, [python, *sys.orig_argv[1:]], os.environ | {_ALLOWED: " ".join(allowed)})

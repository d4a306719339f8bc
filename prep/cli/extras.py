"""Under `make shards`, an extra that turns out to be needed is installed, once."""

import os
import sys

_ALLOWED = "SHARDMILL_MAKE_EXTRAS"  # The Makefile lists here the extras that it can install.


def install_and_restart(extra: str) -> None:
    """Returns only if the extra could not be installed."""
    import subprocess  # Late, because every command loads this module.

    allowed = os.environ.get(_ALLOWED, "").split()
    if extra in allowed and subprocess.call(["make", "--silent", f"extra-{extra}"]) == 0:
        allowed.remove(extra)
        sys.stdout.flush()
        os.execve(sys.executable, sys.orig_argv, os.environ | {_ALLOWED: " ".join(allowed)})

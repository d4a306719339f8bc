"""The compiled halves of the text filters. They measure; the steps hold the thresholds.

Importing a module of this package imports numba, so a step does that only once it has text to
judge. Each kernel is compiled when it is first called, whatever else its module holds.
Kernels check no bounds and allocate nothing: the Python function that calls one sizes its buffers.
"""

import hashlib
import os
from functools import cache
from importlib.metadata import version
from pathlib import Path

from prep.core.user_cache import writable_folder


@cache
def cache_folder() -> Path | None:
    """Where this very code's machine code is kept, or None if nothing can be written.

    numba notices an edit to a kernel's own file, but not one to a function that it calls.
    """
    digest = hashlib.sha256(f"{version('numba')} {os.environ.get('NUMBA_BOUNDSCHECK')}".encode())
    for path in sorted(Path(__file__).parent.glob("*.*")):
        digest.update(path.read_bytes())
    name, root = digest.hexdigest()[:16], os.environ.get("NUMBA_CACHE_DIR")
    chosen = Path(root, f"shardmill-{name}").absolute() if root else None
    return writable_folder(f"kernels/{name}", chosen)

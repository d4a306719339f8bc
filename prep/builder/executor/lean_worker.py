"""The script that each worker of a private Ray runs: Ray's own, with a shorter start."""

import gc
import runpy
import sys

if __name__ == "__main__":
    if not sys.flags.safe_path:
        del sys.path[0]  # Or the modules beside this one would hide others of the same name.
    gc.disable()  # Imports make many objects and no garbage.
    from ray.util import serialization_addons

    gc.freeze()
    gc.enable()
    serialization_addons.apply = lambda _: None
    runpy.run_module("ray._private.workers.default_worker", run_name="__main__")

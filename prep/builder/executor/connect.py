"""Reaching Ray: the caller's own connection, a cluster, or a private instance."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING
from unittest import mock

from prep import interrupts
from prep.sources import SourceFile
from prep.storage import Storage

if TYPE_CHECKING:
    from prep.builder.executor.on_ray import RayRunner

# Ray reads these as it is imported, which is why the imports below come late.
_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled:",
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # It would report SIGTERM as a crash.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}


@contextmanager
def connect(
    address: str | None, cpus: int, most: int | None, storage: Storage, inputs: Sequence[SourceFile]
) -> Iterator["RayRunner"]:
    """`cpus` sizes a private Ray; `most` caps the tasks on any other."""
    with ExitStack() as stack:
        check_signals = stack.enter_context(interrupts.deferred())
        connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
        if not connected:
            stack.enter_context(mock.patch.dict(os.environ, _QUIET))
            from prep.builder.executor.private_ray import private_ray

            if address is None:
                stack.enter_context(private_ray(cpus))
            else:
                from prep.builder.executor.cluster import joined

                stack.enter_context(joined(address))
        if connected or address:
            from prep.builder.executor.cluster import check_nodes

            check_nodes(storage, inputs, check_signals)
        from prep.builder.executor.on_ray import RayRunner

        yield stack.enter_context(RayRunner(most, check_signals))

"""Joining a Ray cluster, and making sure that its nodes can do the work."""

import socket
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import ray
from ray import exceptions
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from prep.builder.executor import node_check
from prep.builder.executor.private_ray import init
from prep.errors import ShardmillError, TryLater, UsageError
from prep.sources import SourceFile
from prep.storage import Storage


@contextmanager
def joined(address: str) -> Iterator[None]:
    if "://" in address:
        raise UsageError(
            f"Cannot join {address}: give the head's HOST:PORT, or `auto` on one of the nodes. "
            "From outside the cluster, use `ray job submit -- prep build ...`."
        )
    try:
        host, _, port = address.rpartition(":")
        if port.isdecimal():  # Ray itself would keep trying for minutes.
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        init(address=address)
    except exceptions.AuthenticationError as error:
        raise UsageError(f"The Ray cluster at {address} did not let us in: {error}") from error
    except OSError as error:
        raise TryLater(f"Cannot reach a Ray cluster at {address}: {error}") from error
    try:
        yield
    finally:
        ray.shutdown()


def check_nodes(
    storage: Storage, inputs: Sequence[SourceFile], check_signals: Callable[[], None]
) -> None:
    """Fail before any work if a node has other code, or cannot see the input or the output."""

    # Defined here so that it travels by value: the node may have no shardmill to look it up in.
    def ask(question: bytes, installation: dict[str, str]) -> str | None:
        try:
            from prep.builder.executor import node_check
        except ImportError as error:
            return f"cannot import shardmill ({error}). Install it on every node."
        return node_check.differences(installation) or node_check.blind_spots(question)

    proof = f"tmp/{uuid.uuid4().hex}.part"
    storage.put(proof, b"")
    try:
        arguments = node_check.question(storage.url, proof, inputs), node_check.installation()
        remote = ray.remote(num_cpus=0)(ask)
        asked = {
            remote.options(
                scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            ).remote(*arguments): f"{node['NodeManagerHostname']} ({node['NodeID'][:8]})"
            for node in ray.nodes()  # type: ignore[no-untyped-call]
            if node["Alive"] and node["Resources"].get("CPU")
        }
        while asked:
            check_signals()
            for answer in ray.wait(list(asked), timeout=0.25)[0]:
                node = asked.pop(answer)
                try:
                    problem = ray.get(answer)
                except (exceptions.NodeDiedError, exceptions.TaskUnschedulableError):
                    continue  # It has left, and will get no work.
                except exceptions.RayError as error:
                    problem = f"cannot run shardmill: {str(error).splitlines()[-1]}"
                if problem:
                    raise ShardmillError(f"The Ray node {node} {problem}")
    finally:
        storage.delete([proof])

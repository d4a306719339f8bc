"""The questions that each node of a cluster answers before it gets work."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import msgspec

import prep
from prep.errors import ShardmillError
from prep.runlog import library_versions
from prep.sources import SourceFile, open_file
from prep.storage import open_storage

_SAMPLE = 8


def installation() -> dict[str, str]:
    """The versions that decide a shard's bytes."""
    code = hashlib.sha256()
    for file in sorted(Path(prep.__file__).parent.rglob("*.py")):
        code.update(file.read_bytes())
    versions = library_versions()
    return versions | {"shardmill": f"{versions['shardmill']} (code {code.hexdigest()[:8]})"}


def differences(drivers: dict[str, str]) -> str | None:
    for name, version in installation().items():
        if version != drivers.get(name):
            return (
                f"runs {name} {version}, and this machine {drivers.get(name)}. "
                "Install the same version on every node."
            )
    return None


def question(output: str, proof: str, inputs: Sequence[SourceFile]) -> bytes:
    return msgspec.json.encode([output, proof, inputs[:: len(inputs) // _SAMPLE + 1]])


def blind_spots(asked: bytes) -> str | None:
    output, proof, inputs = msgspec.json.decode(asked, type=tuple[str, str, list[SourceFile]])
    try:
        storage = open_storage(output)
        if storage.read(proof) is None:
            return f"cannot see the output {output}. Use a shared disk, or --out s3://..."
        storage.put(proof, b"")
    except (OSError, ShardmillError) as error:
        return f"cannot write to the output {output}: {error}"
    for file in inputs:
        try:
            with open_file(file) as stream:
                stream.read(1)
        except (OSError, ShardmillError):
            return (
                f"cannot see the input {file.shown}. "
                "Mount it at the same path on every node, or read it from a URL."
            )
    return None

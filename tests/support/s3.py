"""A real S3-compatible server on loopback.

`python -m tests.support.s3 FOLDER COMMAND...` runs a command with one, as a namespace needs.
"""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.faults import wait_for

SECRET = "a-secret-for-tests"


@contextlib.contextmanager
def s3_server(folder):
    """Yields the environment that reaches it, and a client. It has one bucket, "bucket".

    The key "reader" has the same secret, and may only read objects: not list or write them.
    """
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS on the PATH: micromamba install -c conda-forge seaweedfs")
    import botocore.config
    import botocore.session
    from botocore.exceptions import BotoCoreError, ClientError

    identities = [
        {"name": name, "credentials": [{"accessKey": name, "secretKey": SECRET}], "actions": may}
        for name, may in {"tests": ["Admin", "Read", "Write", "List"], "reader": ["Read"]}.items()
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    names = [
        f"{part}.port{kind}"
        for part in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    ]
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    command = ["weed", "server", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={folder}", "-s3"]
    command += ["-s3.ip.bind=127.0.0.1", f"-s3.config={folder}/s3.json", "-s3.port.iceberg=0"]
    command += ["-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=512"]
    command += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock", "-volume.max=32"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    config = botocore.config.Config(retries={"total_max_attempts": 1})
    client = botocore.session.get_session().create_client(
        "s3", "us-east-1", endpoint_url=endpoint, config=config,
        aws_access_key_id="tests", aws_secret_access_key=SECRET,
    )  # fmt: skip

    def ready():
        assert server.poll() is None, (folder / "log").read_text()
        with contextlib.suppress(BotoCoreError, ClientError):
            client.create_bucket(Bucket="bucket")
        with contextlib.suppress(BotoCoreError, ClientError):
            return client.put_object(Bucket="bucket", Key="ready", Body=b"yes")

    with (
        open(folder / "log", "w") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server,
    ):
        try:
            wait_for(ready)
            env = {"AWS_ENDPOINT_URL": endpoint, "AWS_DEFAULT_REGION": "us-east-1"}
            yield env | {"AWS_ACCESS_KEY_ID": "tests", "AWS_SECRET_ACCESS_KEY": SECRET}, client
        finally:
            server.kill()


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


if __name__ == "__main__":
    with s3_server(Path(sys.argv[1])) as (env, _):
        sys.exit(subprocess.call(sys.argv[2:], env=os.environ | env))

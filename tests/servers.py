"""Real PostgreSQL, PgBouncer and S3 servers, each started on loopback when a test asks."""

import json
import os
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from harness.postgres import LOOPBACK, PASSWORD, USER, free_ports, program, running_postgres

KEYS = {"AWS_ACCESS_KEY_ID": "testkey", "AWS_SECRET_ACCESS_KEY": "testsecret"}
START_SECONDS = 120


@pytest.fixture(scope="session")
def postgres():
    """The URL of an empty database."""
    if not program("initdb"):
        pytest.skip("PostgreSQL is not installed; .ci/run installs it")
    with running_postgres() as url:
        yield url


@pytest.fixture
def pooled(postgres):
    """The same database through PgBouncer, whose clients take turns at one server session."""
    if not program("pgbouncer"):
        pytest.skip("PgBouncer is not installed; .ci/run installs it")
    (port,), behind = free_ports(1), urlsplit(postgres).port
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).chmod(0o755)
        (folder / "users").write_text(f'"{USER}" "{PASSWORD}"')
        (folder / "pool.ini").write_text(
            f"[databases]\n* = host={LOOPBACK} port={behind}\n[pgbouncer]\n"
            f"listen_addr = {LOOPBACK}\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = plain\nauth_file = users\npool_mode = transaction\ndefault_pool_size = 1\n"
        )
        command, user = [program("pgbouncer"), "pool.ini"], "nobody" if os.geteuid() == 0 else None
        with (folder / "log").open("w") as log:
            server = subprocess.Popen(command, cwd=folder, user=user, stdout=log, stderr=log)
        try:
            _wait_for(server, port, folder / "log")
            yield postgres.replace(f":{behind}/", f":{port}/")
        finally:
            server.kill()
            server.wait()


def s3_environment(endpoint):
    """With these alone, no client looks for another server or for other credentials."""
    return KEYS | {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": LOOPBACK,
        "no_proxy": LOOPBACK,
    }


@contextmanager
def pointed_at(endpoint):
    import boto3

    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in s3_environment(endpoint).items():
            patch.setenv(name, value)
        yield boto3.Session().client("s3", endpoint_url=endpoint)


@pytest.fixture(scope="session")
def s3_endpoint(tmp_path_factory):
    if not program("weed"):
        pytest.skip("SeaweedFS is not installed; .ci/run installs it")
    folder = tmp_path_factory.mktemp("s3")
    key, secret = KEYS.values()
    user = {"name": USER, "credentials": [{"accessKey": key, "secretKey": secret}]}
    (folder / "users.json").write_text(json.dumps({"identities": [user | {"actions": ["Admin"]}]}))
    parts = [
        f"{part}.port{how}" for part in ("s3", "master", "volume", "filer") for how in ("", ".grpc")
    ]
    ports = free_ports(len(parts))
    command = [program("weed"), "server", "-dir=.", f"-ip={LOOPBACK}", f"-ip.bind={LOOPBACK}"]
    command += ["-s3", "-s3.config=users.json", "-s3.port.iceberg=0", "-master.telemetry=false"]
    command += ["-master.peers=none", "-master.volumeSizeLimitMB=16", "-volume.minFreeSpace=0"]
    command += ["-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock"]
    command += [f"-{part}={port}" for part, port in zip(parts, ports, strict=True)]
    with (folder / "log").open("w") as log, pointed_at(f"http://{LOOPBACK}:{ports[0]}") as client:
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        try:
            _wait_for(server, ports[0], folder / "log")
            client.create_bucket(Bucket="logs")
        except BaseException:
            server.kill()
            raise
    yield client.meta.endpoint_url
    server.kill()
    server.wait()


def _wait_for(server, port, log):
    deadline = time.monotonic() + START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection((LOOPBACK, port)):
            return
        time.sleep(0.2)
    pytest.fail(f"{server.args[0]} did not start:\n{log.read_text()[-2000:]}")


@pytest.fixture
def s3(s3_endpoint):
    """A client of the server, which has the bucket "logs". nextbest is pointed at it too."""
    with pointed_at(s3_endpoint) as client:
        yield client

"""A real PostgreSQL on loopback, and what it takes to find and start such a program."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

LOOPBACK, USER, PASSWORD = "127.0.0.1", "tester", "opensesame"
# Debian keeps PostgreSQL off the path, and .ci/run puts SeaweedFS in .tools.
PLACES = [
    *Path("/usr/lib/postgresql").glob("*/bin"),
    Path("/usr/sbin"),
    Path(__file__).parents[1] / ".tools/seaweedfs/bin",
]


def program(name):
    return shutil.which(name, path=os.pathsep.join([os.environ["PATH"], *map(str, PLACES)]))


def free_ports(count):
    with ExitStack() as held:
        listeners = [held.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in listeners]


@contextmanager
def running_postgres():
    """Gives its URL. PostgreSQL refuses to run as root."""
    (port,), user = free_ports(1), "nobody" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "password").write_text(PASSWORD)
        if user:
            shutil.chown(folder, user)

        def run(name, *arguments):
            command = [program(name), "-D", "data", *arguments]
            subprocess.run(command, cwd=folder, user=user, check=True, stdout=subprocess.DEVNULL)

        run("initdb", "-U", USER, "--pwfile=password", "-A", "scram-sha-256", "-N", "-E", "UTF8")
        run("pg_ctl", "-o", f"-F -h {LOOPBACK} -p {port} -k {folder}", "-l", "log", "start")
        try:
            yield f"postgresql://{USER}:{PASSWORD}@{LOOPBACK}:{port}/postgres"
        finally:
            run("pg_ctl", "-m", "immediate", "stop")


def execute(url, *statements):
    from adbc_driver_postgresql import dbapi

    with dbapi.connect(url, autocommit=True) as link, link.cursor() as cursor:
        for statement in statements:
            cursor.execute(statement)

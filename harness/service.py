"""The real service in a process of its own, on loopback, for tests and benchmarks."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from http.client import HTTPConnection
from itertools import chain, islice, takewhile
from typing import NamedTuple

HOST = "127.0.0.1"


class Answer(NamedTuple):
    status: int
    body: object


class Client:
    """One connection that is kept open."""

    def __init__(self, port):
        self.connection = HTTPConnection(HOST, port, timeout=60)
        self.used = time.monotonic()

    def send(self, path, body=None, **headers):
        """A GET without a body. A body that is not bytes is sent as JSON."""
        content = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        if time.monotonic() - self.used > 30:  # the service closes idle connections
            self.connection.close()
        self.used = time.monotonic()
        self.connection.request("GET" if body is None else "POST", path, content, headers)
        response = self.connection.getresponse()
        text = response.read().decode()
        is_json = response.getheader("content-type") == "application/json"
        return Answer(response.status, json.loads(text) if is_json else text)

    def ok(self, path, body=None):
        answer = self.send(path, body)
        assert answer.status == 200, answer
        return answer.body

    def decide(self, features=None, **more):
        return self.ok("/decide", {"features": features or {}, **more})

    def reward(self, decision, reward, **more):
        return self.ok("/reward", {"id": decision["id"], "reward": reward, **more})


class Server(Client):
    """Starts on a free port, and is stopped at the end of a `with` block."""

    def __init__(self, *arguments, program=("-m", "nextbest", "serve"), token=""):
        self.output = tempfile.TemporaryFile("a+")  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, *program, *map(str, arguments), "--port", "0"],
            stderr=self.output,
            env=os.environ | {"NEXTBEST_TOKEN": token},
        )
        try:
            self.port = int(self.wait_for(rf"http://{HOST}:(\d+)")[1])
        except BaseException:
            self.process.kill()
            raise
        self.url = f"http://{HOST}:{self.port}"
        super().__init__(self.port)

    @property
    def said(self):
        return os.pread(self.output.fileno(), 1 << 20, 0).decode()

    def wait_for(self, pattern):
        """Until the service has printed this."""

        def printed():
            assert self.process.poll() is None, self.said
            return re.search(pattern, self.said)

        return until(printed)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.connection.close()
        self.process.terminate()
        self.process.wait()
        with self.output:
            assert "Traceback" not in self.said, self.said


class Crowd(ExitStack):
    """Many callers at once, in one thread. Each is a generator that yields a path and a body, and
    is sent the answer."""

    def __init__(self, port, size):
        super().__init__()
        sockets = (self.enter_context(socket.create_connection((HOST, port))) for _ in range(size))
        self.lines = [self.enter_context(each.makefile("rwb")) for each in sockets]

    def run(self, callers):
        new, answered = ((caller, None) for caller in callers), []
        while going := list(islice(chain(answered, new), len(self.lines))):
            asking = []
            for (caller, answer), line in zip(going, self.lines, strict=False):
                with suppress(StopIteration):
                    path, body = caller.send(answer)
                    line.write(raw_request(json.dumps(body), path))
                    line.flush()
                    asking.append((caller, line))
            answered = [(caller, _answer(line)) for caller, line in asking]


def _answer(line):
    head = b"".join(takewhile(bytes.strip, line))
    size = int(re.search(rb"content-length: (\d+)", head)[1])
    return Answer(int(head.split()[1]), json.loads(line.read(size)))


def raw_request(body, path="/decide"):
    """Where a client library would be slower than the service."""
    head = f"POST {path} HTTP/1.1\r\nHost: {HOST}\r\nContent-Length: {len(body)}\r\n\r\n"
    return (head + body).encode()


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found


def lending_requests(rows):
    """Bodies for /decide, from rows of the lending log."""
    from nextbest.worlds.lending import COLUMNS

    roles = {name for role, name in COLUMNS.items() if role != "lists"}
    return [
        {
            "features": {name: cell for name, cell in row.items() if name not in roles}
            | {"refused": [name for name in row["refused"].split("|") if name]},
            "available": row["open_funders"].split("|"),
            "episode": row["applicant"],
        }
        for row in rows.iter_rows(named=True)
    ]


def lending_run(folder, **sampler):
    """Save a briefly trained network for the lending world, and give requests for it."""
    import nextbest
    from nextbest.worlds import lending

    rows = lending.simulate(1000)
    log = nextbest.read_log(rows, **lending.COLUMNS)
    learner = {"name": "dqn", "updates": 200}
    nextbest.train(log, folder, learner=learner, sampler=sampler or None, holdout=0)
    return lending_requests(rows)

"""Is a hard cap ever passed, with 32 connections, one or two workers, and kills?

python -m benchmarks.caps
"""

import json
import sqlite3
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple

from benchmarks.service import Client, Server, until

CONNECTIONS = 32


class Served(NamedTuple):
    acknowledged: int
    journalled: int
    decisions: int


def capped_under_load(run, features, action, cap, kills):
    """The policy must take the action half of the time or more. Kills come as the cap fills."""
    answers = []

    def keep_asking(port):
        client = Client(port)
        with suppress(OSError, HTTPException), closing(client.connection):
            while len(answers) < 3 * cap:
                if (answer := client.send("/decide", {"features": features})).status == 200:
                    answers.append(answer.body["action"])

    for life in range(kills + 1):
        # Two workers race for the last of the cap. A single one is itself killed as it writes.
        flags = "--cap", f"{action}={cap}/520w", "--workers", 2 - (kills - life) % 2
        with Server(run, *flags) as server, ThreadPoolExecutor(CONNECTIONS) as pool:
            asking = [pool.submit(keep_asking, server.port) for _ in range(CONNECTIONS)]
            if life < kills:
                until(lambda life=life: len(answers) > cap * (life + 1) // (kills + 2))
                server.process.kill()
            for each in asking:
                each.result()
    with closing(sqlite3.connect(Path(run) / "journal.sqlite")) as sql:
        query = "SELECT sum(action = ?), count(*) FROM decisions"
        return Served(answers.count(action), *sql.execute(query, (json.dumps(action),)).fetchone())


if __name__ == "__main__":
    from nextbest.runs.first import parse_actions, random_policy

    with tempfile.TemporaryDirectory() as folder:
        random_policy(parse_actions("call,none", None)).save(folder)
        print(capped_under_load(folder, {}, "call", cap=5000, kills=10))

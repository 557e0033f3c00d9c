"""Rename, move and delete a journal under load, with kills between, and count what is lost.

python -m benchmarks.moved_journal [--rounds 12]
"""

import argparse
import http.client
import random
import sqlite3
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

from benchmarks.service import Client, Server, until
from nextbest.runs.first import parse_actions, random_policy

CLIENTS = 4


def ask(port, acknowledged):
    client = Client(port)
    with suppress(OSError, http.client.HTTPException):
        while True:
            with suppress(AssertionError):  # a refusal acknowledges nothing
                acknowledged.append(client.decide()["id"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=12)
    rounds, draw, acknowledged = parser.parse_args().rounds, random.Random(0), []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        random_policy(parse_actions("a,b", None)).save(live := folder / "live")
        journal = live / "journal.sqlite"
        for number in range(rounds):
            with ThreadPoolExecutor(CLIENTS) as pool, Server(live) as server:
                enough = len(acknowledged) + 100
                asking = [pool.submit(ask, server.port, acknowledged) for _ in range(CLIENTS)]
                until(lambda enough=enough: len(acknowledged) > enough)
                if number % 3 == 2:
                    journal.unlink()
                else:
                    journal.rename((live, folder)[number % 3] / f"{number}.sqlite")
                time.sleep(draw.choice([0, 0.01, 0.1, 1]))
                server.process.kill()
            for each in asking:
                each.result()
        with Server(live):  # it gives the last journal the commits that the kill left behind
            pass
        stored = []
        for path in folder.rglob("[!.]*.sqlite"):
            with closing(sqlite3.connect(path)) as database:
                stored += [name for (name,) in database.execute("SELECT id FROM decisions")]
    lost, twice = len(set(acknowledged) - set(stored)), len(stored) - len(set(stored))
    print(f"{rounds} kills, {len(acknowledged):,} acknowledged, {lost} lost, {twice} stored twice")


if __name__ == "__main__":
    main()

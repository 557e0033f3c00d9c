"""Whether experiments, the monitor and the journal keep their word.

python -m benchmarks.running arms|monitor|kills|large [--size N]
"""

import argparse
import json
import math
import os
import random
import signal
import sqlite3
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPException
from itertools import count
from pathlib import Path

import numpy as np
import polars as pl
import psutil

import nextbest
from benchmarks import shop
from benchmarks.common import measure, print_table
from benchmarks.service import Client, Server, until
from nextbest.monitoring.arms import difference, moments_of

CONNECTIONS = 8
REWARDS = {
    "normal": lambda random, size: random.normal(size=size),
    "a click in 100": lambda random, size: 1.0 * (random.random(size) < 0.01),
    "a heavy-tailed sale in 20": lambda random, size: (
        (random.random(size) < 0.05) * random.lognormal(3, 1.2, size)
    ),
}


def arms(_, experiments=400):
    """Equal arms, looked at after every 200 episodes, 50 times."""

    def is_false(draw, share, random):
        rows = {"reward": draw(random, 10_000), "held": random.random(10_000) < share}
        rows = pl.DataFrame(rows | {"share": share, "look": np.arange(10_000) // 200})
        cells = moments_of(rows)
        return any(difference(cells.filter(pl.col("look") <= look)).sign for look in range(50))

    random = np.random.default_rng(1)
    for name, draw in REWARDS.items():
        for share in (0.1, 0.5):
            wins = np.mean([is_false(draw, share, random) for _ in range(experiments)])
            yield f"{name}, --share {share}", f"a false lead in {wins:.1%} of {experiments}"


def live_shop(home, seed=0):
    log = shop.simulate(3000, seed)
    nextbest.train(log, home / "run", learner="trees", seed=seed, **shop.COLUMNS)
    nextbest.promote(home / "run", home / "live", force=True)
    return home / "live"


def monitor(home, policies=10):
    """Each policy serves ten quiet weeks of 1,000 decisions, and then one week of each fault."""
    skewed = math.sqrt(math.expm1(0.6**2)) * math.exp(3 + 0.6**2 / 2)  # the deviation of "spend"
    faults = {
        "age": lambda rows: rows.with_columns(pl.col("age") + 5),
        "spend": lambda rows: rows.with_columns(pl.col("spend") + skewed / 2),
        "city": lambda rows: rows.rename({"city": "town"}),
    }
    quiet, named = [], []
    for seed in range(100, 100 + policies):
        served = shop.Shop(live_shop(home / str(seed), seed), seed=seed)
        for _ in range(10):
            served.week(1000)
            quiet.append(bool(nextbest.monitor(served.live).alerts))
        for column, fault in faults.items():
            served.week(500, change=fault)
            named.append(column in [each.column for each in nextbest.monitor(served.live).alerts])
    yield "nothing changed", f"an alert in {sum(quiet)} of {len(quiet)} weeks"
    yield "shifted or renamed", f"named within 500 decisions in {sum(named)} of {len(named)}"


def kill_with_workers(live, other, kills, seconds=0.3):
    """Clients retry whatever got no answer. Gives the decisions, and those that are wrongly stored.

    In turn, one worker is killed, or the whole service. `other` is promoted and rolled back.
    """
    answers, names, moments = {}, count(), random.Random(0)
    undone = [[] for _ in range(CONNECTIONS)]

    def send(port, queue, more=True):
        client = Client(port)
        with suppress(OSError, HTTPException):
            while queue or more:
                if not queue:
                    name = {"id": str(next(names))}
                    queue += [
                        ("/decide", name | {"features": {"age": 30}}),
                        ("/reward", name | {"reward": 1}),
                        ("/reward", name | {"reward": 10, "mode": "replace", "event": "fix"}),
                        ("/reward", name | {"reward": 100, "mode": "add", "event": "fee"}),
                    ]
                status, answer = client.send(*queue[0])
                assert status in (200, 503), answer
                if status == 200 and queue.pop(0)[0] == "/decide":
                    answers[answer["id"]] = json.dumps(answer["action"]), answer["policy"]

    for kill in range(0, kills, 2):
        with Server(live, "--explore", 0.5, "--workers", 2) as server:
            family = psutil.Process(server.process.pid)
            with ThreadPoolExecutor(CONNECTIONS) as pool:
                loads = [pool.submit(send, server.port, queue) for queue in undone]
                try:
                    until(lambda goal=len(answers) + 30: len(answers) > goal)  # noqa: B008
                    if kill % 4:
                        nextbest.rollback(live)
                    else:
                        nextbest.promote(other, live, force=True)
                    time.sleep(moments.uniform(0, seconds))
                    os.kill(workers_of(family)[0].pid, signal.SIGKILL)
                    time.sleep(moments.uniform(0, seconds))
                finally:
                    for process in (*workers_of(family), family):
                        with suppress(psutil.NoSuchProcess):
                            process.kill()
        for load in loads:
            load.result()
    with Server(live) as server:
        for queue in undone:
            send(server.port, queue, more=False)
    with closing(sqlite3.connect(live / "journal.sqlite")) as journal:
        assert journal.execute("PRAGMA integrity_check").fetchone() == ("ok",)
        query = "SELECT id, action, policy, reward FROM decisions LEFT JOIN rewards USING (number)"
        rows = journal.execute(query).fetchall()
    expected = {(name, *answer, 110) for name, answer in answers.items()}
    return len(answers), len(expected.symmetric_difference(rows)) + len(rows) - len(set(rows))


def workers_of(service):
    found = []
    for child in service.children():
        with suppress(psutil.NoSuchProcess):
            found += [child] * ("--multiprocessing-fork" in child.cmdline())
    return found


def kills(home, number=50):
    live = live_shop(home)
    nextbest.train(shop.simulate(300, 1), home / "other", learner="trees", **shop.COLUMNS)
    decisions, wrong = kill_with_workers(live, home / "other", number)
    yield f"{number} kills", f"{wrong} of {decisions:,} decisions lost, doubled or wrongly rewarded"


def large(home, decisions=10_000_000):
    """A journal in which every decision has a reward and an arm, and two make an episode."""
    live = live_shop(home)
    yield "an empty journal", serving(live)
    (live / "journal.sqlite").unlink()
    shop.Shop(live, control="caller").week(seen := 10_000, control="none")
    copies = {
        "decisions": "number + ?1, id, time, policy, 'e' || ((number + ?1) / 2), action, "
        "probability, available, features, candidates",
        "rewards": "number + ?1, time, reward, number % 2, clicked",
        "arms": "number + ?1, arm, control, share, other",
    }
    with closing(sqlite3.connect(live / "journal.sqlite")) as journal:
        journal.execute("PRAGMA synchronous = OFF")
        for start in range(seen, decisions, seen):
            with journal:
                for table, cells in copies.items():
                    copied = f"SELECT {cells} FROM {table} WHERE number <= {seen}"
                    journal.execute(f"INSERT INTO {table} {copied}", (start,))
    yield f"{decisions:,} decisions", serving(live)
    before = sum(os.times()[2:4])
    found = measure("-m", "nextbest", "monitor", live, "--json")
    spent = sum(os.times()[2:4]) - before
    yield "monitor", f"{found.seconds:.0f} s ({spent:.0f} of CPU), {found.megabytes:.0f} MB"


def serving(live, requests=3000):
    started = time.perf_counter()
    with Server(live, "--explore", 0.2) as server:
        server.decide({"age": 30})
        seconds, service = time.perf_counter() - started, psutil.Process(server.process.pid)
        ready = sum(service.cpu_times()[:2])
        for _ in range(requests):
            server.reward(server.decide({"age": 30}), 1)
        each = (sum(service.cpu_times()[:2]) - ready) / requests
        return (
            f"starts in {seconds:.1f} s ({ready:.1f} of CPU); {1000 * each:.2f} ms of CPU for a "
            f"lone decision and its reward; {service.memory_info().rss / 2**20:.0f} MB"
        )


def main():
    parts = {each.__name__: each for each in (arms, monitor, kills, large)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--size", type=int, help="experiments, policies, kills or decisions")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        rows = parts[options.part](Path(home), *filter(None, [options.size]))
        print_table(["measure", "result"], rows)


if __name__ == "__main__":
    main()

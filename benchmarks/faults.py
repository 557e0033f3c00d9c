"""Does the service keep its word: under kills, at a cap, in its probabilities, and over months?"""

import math
import random
import sqlite3
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from http.client import HTTPException

import polars as pl

import nextbest
from benchmarks import operations
from benchmarks.jobs import Case
from benchmarks.processes import timed
from harness import strain
from harness.service import Client, Crowd, Server, lending_run, until


def started(folder):
    """A run that calls half of the customers at random."""
    timed("init", "--actions", "call,none", "--out", folder)
    return folder


def live_shop(folder, seed=0):
    from harness import shop  # which holds parts of the service, and so suits no other commit

    log = shop.simulate(3000, seed)
    nextbest.train(log, folder / "run", learner="trees", seed=seed, **shop.COLUMNS)
    nextbest.promote(folder / "run", folder / "live", force=True)
    return shop, folder / "live"


def kills(job, folder):
    return strain.kill_under_load(started(folder), job.size)


def worker_kills(job, folder):
    """With two workers, promotions, rollbacks and revised rewards."""
    shop, live = live_shop(folder)
    nextbest.train(shop.simulate(300, 1), folder / "other", learner="trees", **shop.COLUMNS)
    decisions, wrong = strain.kill_with_workers(live, folder / "other", job.size)
    return {"decisions": decisions, "lost, doubled or wrongly rewarded": wrong}


def cap(job, folder):
    """The cap is `size`, and the service is killed ten times as it fills."""
    found = strain.capped_under_load(started(folder), {}, "call", cap=job.size, kills=10)
    return {"decisions": found.decisions, "beyond the cap": found.journalled - job.size}


def moved_journal(job, folder, clients=4):
    """The journal is renamed, moved or deleted under load, and the service is then killed."""
    live, draw, acknowledged = started(folder / "live"), random.Random(job.seed), []
    journal = live / "journal.sqlite"

    def ask(port):
        client = Client(port)
        with suppress(OSError, HTTPException):
            while True:
                with suppress(AssertionError):  # a refusal acknowledges nothing
                    acknowledged.append(client.decide()["id"])

    for number in range(job.size):
        with ThreadPoolExecutor(clients) as pool, Server(live) as server:
            enough = len(acknowledged) + 100
            asking = [pool.submit(ask, server.port) for _ in range(clients)]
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
    return {"decisions": len(acknowledged), "lost": lost, "stored twice": twice}


def probabilities(job, folder, rows=8):
    """How far each action's count lies from its stated probability, in standard deviations."""
    requests, seen = lending_run(folder, name="softmax", temperature=0.5)[:rows], Counter()

    def ask(row):
        _, decision = yield "/decide", requests[row]
        seen[row, decision["action"], decision["probability"]] += 1

    times = job.size // rows
    with Server(folder, "--explore", 0.2) as server, Crowd(server.port, 100) as crowd:
        crowd.run(ask(at % rows) for at in range(times * rows))
    gaps = [(n - times * p) / math.sqrt(times * p * (1 - p)) for (_, _, p), n in seen.items()]
    totals = [sum(chance for at, _, chance in seen if at == row) for row in range(rows)]
    return {
        "each row's probabilities sum to 1": all(math.isclose(each, 1) for each in totals),
        "furthest count": max(map(abs, gaps)),
        "mean square": sum(gap * gap for gap in gaps) / len(gaps),
    }


def fuzz(job, folder):
    """It fails at a 5xx or an undocumented answer. `size` is for each route and phase."""
    lending_run(folder, name="softmax", temperature=0.5)
    with Server(folder, "--explore", 0.2) as server:
        return {"requests": strain.fuzz(server, folder, job.size)}


def monitor(job, folder):
    """A policy serves `size` quiet weeks of 1,000 decisions, and then 500 with each fault."""
    skewed = math.sqrt(math.expm1(0.6**2)) * math.exp(3 + 0.6**2 / 2)  # the deviation of "spend"
    faults = {
        "age": lambda rows: rows.with_columns(pl.col("age") + 5),
        "spend": lambda rows: rows.with_columns(pl.col("spend") + skewed / 2),
        "city": lambda rows: rows.rename({"city": "town"}),
    }
    shop, live = live_shop(folder, job.seed)
    served, found = shop.Shop(live, seed=job.seed), {"quiet weeks with an alert": 0}
    for _ in range(job.size):
        served.week(1000)
        found["quiet weeks with an alert"] += bool(nextbest.monitor(live).alerts)
    for column, fault in faults.items():
        served.week(500, change=fault)
        found[f"named {column}"] = column in [each.column for each in nextbest.monitor(live).alerts]
    return found


CASES = {
    "kills": Case(kills, 50),
    "worker-kills": Case(worker_kills, 50),
    "cap": Case(cap, 5000),
    "moved-journal": Case(moved_journal, 12),
    "probabilities": Case(probabilities, 100_000),
    "fuzz": Case(fuzz, 300),
    "monitor": Case(monitor, 10, 2, report=100),
    "loop": Case(operations.loop, 2000),
    "half-year": Case(partial(operations.weeks_of_lending, 26, 13), 1000),
    "quarter": Case(partial(operations.weeks_of_lending, 14, 3), 1000, 3, report=1001),
}

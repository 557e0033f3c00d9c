"""Ways to strain a service on loopback: kills under load, a race for a cap, and a fuzzer."""

import json
import os
import random
import re
import signal
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPException
from itertools import count
from pathlib import Path
from typing import NamedTuple

import psutil

import nextbest
from harness.service import Client, Server, until


def kill_under_load(run, kills, seconds=0.3, connections=16):
    """SIGKILL at a random moment, then compare every answer with the journal."""
    decisions, rewards, moments, lost = {}, {}, random.Random(0), 0

    def keep_sending(port):
        client = Client(port)
        with suppress(OSError, HTTPException):
            while True:
                decision = client.decide({"amount": 1200})
                decisions[decision["id"]] = json.dumps(decision["action"])
                client.reward(decision, reward := random.random())
                rewards[decision["id"]] = reward

    for kill in range(kills):
        with Server(run, "--explore", 0.5) as server, ThreadPoolExecutor(connections) as pool:
            if rewards:  # a restarted service still knows them
                name = next(reversed(rewards))
                lost += not server.reward({"id": name}, rewards[name])["duplicate"]
            before = len(rewards)
            loads = [pool.submit(keep_sending, server.port) for _ in range(connections)]
            try:
                until(lambda before=before: len(rewards) > before + 100)  # in full flow
                time.sleep(moments.uniform(0, seconds))
            finally:
                server.process.kill()
        for load in loads:
            load.result()
        if kill % 2 or kill == kills - 1:  # otherwise the next service is the first to open it
            with closing(sqlite3.connect(run / "journal.sqlite")) as journal:
                assert journal.execute("PRAGMA integrity_check").fetchone() == ("ok",)
                query = "SELECT id, action, reward FROM decisions LEFT JOIN rewards USING (number)"
                rows = journal.execute(query).fetchall()
    lost += len(decisions.items() - {(name, action) for name, action, _ in rows})
    lost += len(rewards.items() - {(name, reward) for name, _, reward in rows})
    return {"decisions": len(decisions), "rewards": len(rewards), "lost": lost}


def kill_with_workers(live, other, kills, seconds=0.3, connections=8):
    """Clients retry whatever got no answer. Gives the decisions, and those that are wrongly stored.

    In turn, one worker is killed, or the whole service. `other` is promoted and rolled back.
    """
    answers, names, moments = {}, count(), random.Random(0)
    undone = [[] for _ in range(connections)]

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
            with ThreadPoolExecutor(connections) as pool:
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


class Served(NamedTuple):
    acknowledged: int
    journalled: int
    decisions: int


def capped_under_load(run, features, action, cap, kills, connections=32):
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
        with Server(run, *flags) as server, ThreadPoolExecutor(connections) as pool:
            asking = [pool.submit(keep_asking, server.port) for _ in range(connections)]
            if life < kills:
                until(lambda life=life: len(answers) > cap * (life + 1) // (kills + 2))
                server.process.kill()
            for each in asking:
                each.result()
    with closing(sqlite3.connect(Path(run) / "journal.sqlite")) as sql:
        query = "SELECT sum(action = ?), count(*) FROM decisions"
        return Served(answers.count(action), *sql.execute(query, (json.dumps(action),)).fetchone())


def fuzz(server, folder, examples, phases="examples,coverage,fuzzing,stateful"):
    """Schemathesis against the service's own OpenAPI. Gives the number of requests that it made."""
    checks = "not_a_server_error,status_code_conformance,response_schema_conformance"
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
    command += ["--checks", checks, "--phases", phases, "-n", str(examples), "--seed", "0"]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return int(re.search(r"(\d+) generated", result.stdout)[1])

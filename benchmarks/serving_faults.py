"""Whether the service keeps its word: under kills, in its probabilities, and against a fuzzer.

python -m benchmarks.serving_faults [--kills 50] [--decisions 100000] [--examples 300]
"""

import argparse
import json
import math
import random
import re
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPException
from pathlib import Path

from benchmarks.common import print_table
from benchmarks.service import HOST, Client, Server, lending_run, raw_request, until

CONNECTIONS = 16


def kill_under_load(run, kills, seconds=0.3):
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
        with Server(run, "--explore", 0.5) as server, ThreadPoolExecutor(CONNECTIONS) as pool:
            if rewards:  # a restarted service still knows them
                name = next(reversed(rewards))
                lost += not server.reward({"id": name}, rewards[name])["duplicate"]
            before = len(rewards)
            loads = [pool.submit(keep_sending, server.port) for _ in range(CONNECTIONS)]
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


def frequencies(server, rows, count):
    """For a few rows, how far each action's count lies from what its stated probability says."""
    requests, seen = [raw_request(json.dumps(row)) for row in rows], Counter()
    connections = [socket.create_connection((HOST, server.port)) for _ in range(100)]
    for start in range(0, count, len(connections)):
        asked = [((start + at) % len(rows), each) for at, each in enumerate(connections)]
        for row, connection in asked[: count - start]:
            connection.sendall(requests[row])
        for row, connection in asked[: count - start]:
            answer = b""
            while not answer.endswith(b'"}'):
                answer += connection.recv(65536) or sys.exit("The service hung up.")
            decision = json.loads(answer.partition(b"\r\n\r\n")[2])
            seen[row, decision["action"], decision["probability"]] += 1
    for row in range(len(rows)):
        assert math.isclose(sum(chance for at, _, chance in seen if at == row), 1)
    times = count / len(rows)
    return [(n - times * p) / math.sqrt(times * p * (1 - p)) for (_, _, p), n in seen.items()]


def fuzz(server, folder, examples, phases="examples,coverage,fuzzing,stateful"):
    """Schemathesis against the service's own OpenAPI. Gives the number of requests that it made."""
    checks = "not_a_server_error,status_code_conformance,response_schema_conformance"
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
    command += ["--checks", checks, "--phases", phases, "-n", str(examples), "--seed", "0"]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return int(re.search(r"(\d+) generated", result.stdout)[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--decisions", type=int, default=100_000)
    parser.add_argument("--examples", type=int, default=300, help="for each route and phase")
    options, table = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch)
        rows = lending_run(run, name="softmax", temperature=0.5)
        if options.kills:
            found = kill_under_load(run, options.kills)
            result = "{lost} lost of {decisions:,} decisions and {rewards:,} rewards"
            table.append((f"{options.kills} kills under load", result.format(**found)))
        with Server(run, "--explore", 0.2) as server:
            if options.decisions:
                gaps = frequencies(server, rows[:8], options.decisions)
                square = sum(gap * gap for gap in gaps) / len(gaps)
                result = (
                    f"{len(gaps)} counts, the furthest {max(map(abs, gaps)):.1f} standard "
                    f"deviations out; their mean square is {square:.2f}"
                )
                table.append((f"{options.decisions:,} decisions", result))
            if options.examples:
                cases = fuzz(server, scratch, options.examples)
                table.append(("Schemathesis", f"no 5xx or undocumented answer in {cases:,} cases"))
    print_table(["measure", "result"], table)


if __name__ == "__main__":
    main()

"""The service's rate beside a bare FastAPI echo route, its latency at half load, and its memory.

python -m benchmarks.serving_speed [--seconds 5] [--rounds 3] [--decisions 1000000]

It needs the program `wrk` (apt install wrk), which it points at loopback only.
"""

import argparse
import json
import re
import select
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import deque
from pathlib import Path

import numpy as np
import psutil

from benchmarks.common import print_table
from benchmarks.service import HOST, Server, lending_run, raw_request

CONNECTIONS = 32
# With the same event loop and HTTP parser as the service, and no access log.
ECHO = f"""
import socket, sys, fastapi, uvicorn
app = fastapi.FastAPI()

@app.post("/decide")
async def echo(body: dict) -> dict:
    return body

listener = socket.create_server(("{HOST}", 0))
print("http://{HOST}:%d" % listener.getsockname()[1], file=sys.stderr, flush=True)
config = uvicorn.Config(app, log_level="warning", access_log=False, proxy_headers=False)
uvicorn.Server(config).run([listener])
"""
SCRIPT = """
local requests, at = {}, 0
function init(arguments)
  for body in io.lines(arguments[1]) do
    requests[#requests + 1] = wrk.format("POST", nil, {["Content-Type"] = "application/json"}, body)
  end
end
function request()
  at = at % #requests + 1
  return requests[at]
end
"""


def saturate(server, folder, seconds):
    """Requests answered, their rate, and the server's CPU time for each."""
    process = psutil.Process(server.process.pid)
    before = sum(process.cpu_times()[:2])
    command = ["wrk", "-t1", f"-c{CONNECTIONS}", f"-d{seconds}s", "-s", "load.lua"]
    command += [f"{server.url}/decide", "--", "bodies.jsonl"]
    printed = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout
    assert "Non-2xx" not in printed, printed
    count = int(re.search(r"(\d+) requests in", printed)[1])
    rate = float(re.search(r"Requests/sec: +([\d.]+)", printed)[1])
    return count, rate, (sum(process.cpu_times()[:2]) - before) / count


def latencies(server, bodies, rate, seconds):
    """Requests fall due at random, and each is timed from then, so a stall cannot hide."""
    requests = list(map(raw_request, bodies))
    idle = deque(socket.create_connection((HOST, server.port)) for _ in range(CONNECTIONS))
    gaps = np.random.default_rng(0).exponential(1 / rate, int(rate * seconds))
    due, busy, taken = deque((time.perf_counter() + gaps.cumsum()).tolist()), {}, []
    while due or busy:
        while due and idle and due[0] <= time.perf_counter():
            busy[connection := idle.popleft()] = due.popleft(), b""
            connection.sendall(requests[len(due) % len(requests)])
        wait = max(0, due[0] - time.perf_counter()) if due and idle else None
        for connection in select.select(busy, [], [], wait)[0]:
            started, answer = busy[connection]
            busy[connection] = started, (answer := answer + connection.recv(65536))
            if answer.endswith(b'"}'):
                assert answer.startswith(b"HTTP/1.1 200"), answer
                taken.append(time.perf_counter() - started)
                del busy[connection]
                idle.append(connection)
    return 1000 * np.array(taken)


def megabytes(server):
    return psutil.Process(server.process.pid).memory_info().rss / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=5, help="of each round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--decisions", type=int, default=0, help="go on to this many, for memory")
    options = parser.parse_args()
    if not shutil.which("wrk"):
        sys.exit("This benchmark needs the program wrk.")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        bodies = [json.dumps(body) for body in lending_run(folder)]
        (folder / "bodies.jsonl").write_text("\n".join(bodies))
        (folder / "load.lua").write_text(SCRIPT)
        with Server(program=("-c", ECHO)) as echo, Server(folder, "--explore", 0.1) as server:
            rounds = {echo: [], server: []}
            for each in rounds:
                each.send("/decide", bodies[0].encode())
            for _ in range(options.rounds):
                for each, found in rounds.items():
                    found.append(saturate(each, folder, options.seconds))
            _, bare, bare_cpu = map(statistics.median, zip(*rounds[echo], strict=True))
            _, rate, cpu = map(statistics.median, zip(*rounds[server], strict=True))
            taken = latencies(server, bodies, rate / 2, options.seconds * options.rounds)
            done = len(taken) + sum(count for count, *_ in rounds[server])
            memory = {done: megabytes(server)}
            while done < options.decisions:
                done += saturate(server, folder, 10)[0]
                memory[done] = megabytes(server)

    first = next(iter(memory))
    print_table(
        ["measure", "result"],
        [
            ("bare echo route", f"{bare:,.0f} a second, {bare_cpu * 1e6:.0f} µs of CPU each"),
            ("journaled decisions", f"{rate:,.0f} a second, {cpu * 1e6:.0f} µs of CPU each"),
            ("share of the echo's rate", f"{rate / bare:.2f}"),
            (
                "latency at half load",
                "p50 {:.1f} ms, p99 {:.1f} ms".format(*np.percentile(taken, [50, 99])),
            ),
            *(
                (f"memory after {n:,} decisions", f"{memory[n]:.0f} MB")
                for n in sorted({first, done})
            ),
            ("most memory seen", f"{max(memory.values()):.0f} MB"),
        ],
    )


if __name__ == "__main__":
    main()

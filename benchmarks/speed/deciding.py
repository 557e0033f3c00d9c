"""Decisions: one at a time, for a table, with reasons, and over HTTP."""

import json
import re
import select
import socket
import sqlite3
import subprocess
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import numpy as np
import onnx
import onnxruntime
import polars as pl
import psutil

import nextbest
from benchmarks.faults import live_shop
from benchmarks.jobs import Case
from benchmarks.peer_models import median_seconds
from benchmarks.processes import clocked, timed
from benchmarks.speed.commands import write_log
from benchmarks.studies import explained
from benchmarks.worlds import ROLES, frame
from harness.service import HOST, Server, lending_run, raw_request

OFFERED, SEEN, CANDIDATES, TRAITS = 20, 12, 1000, 6  # of a catalogue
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


def network(job, folder):
    """One decision of a small network, on a raw row of lending."""
    request = lending_run(folder)[0]
    decide = partial(nextbest.load(folder).decide, request["features"], request["available"])
    return {"µs": 1e6 * median_seconds(decide, job.size)}


def session_of(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options)


def bare_seconds(run, rows, chunk=1024):
    """Of the policy's graph from the encoded state on, with as many threads as `predict` has."""
    model = onnx.shape_inference.infer_shapes(onnx.load(run / "policy.onnx"))
    layer = next(node for node in model.graph.node if node.op_type == "Gemm")
    shape = next(each.dims for each in model.graph.initializer if each.name == layer.input[1])
    width = shape[any(each.name == "transB" and each.i for each in layer.attribute)]
    state = onnx.helper.make_tensor_value_info(layer.input[0], onnx.TensorProto.FLOAT, ["n", width])
    model.graph.value_info.append(state)
    bare = onnx.utils.Extractor(model).extract_model([state.name], ["scores"])
    states = np.random.default_rng(0).standard_normal((rows, width), np.float32)
    feeds = [{state.name: each} for each in np.array_split(states, rows // chunk + 1)]
    run_one = partial(session_of(bare.SerializeToString()).run, None)
    with ThreadPoolExecutor(pl.thread_pool_size()) as pool:
        return median_seconds(lambda: list(pool.map(run_one, feeds)), 3)


def predict(width, job, folder):
    """From Parquet to CSV, with a network."""
    write_log(source := folder / "log", job.size)
    columns = ROLES | {"episode": "customer", "time": "step"}
    log = nextbest.read_log(pl.read_parquet(source).head(20_000), **columns)
    learner = {"name": "dqn", "hidden": [width, width], "updates": 250}
    policy = nextbest.train(log, folder / "run", learner=learner, holdout=0).policy
    seconds = median_seconds(lambda: policy.predict(source).write_csv(folder / "out.csv"), 3)
    bare = bare_seconds(folder / "run", job.size)
    return {"rows a second": job.size / seconds, "share of the bare network's rate": bare / seconds}


def write_catalogue(folder, rows, count, ids):
    """Users have a history of ids, among which every one of `ids` occurs."""
    random = np.random.default_rng(0)
    traits, tastes = random.normal(size=(count, TRAITS)), random.normal(size=(rows, TRAITS))
    items = pl.DataFrame(traits, [f"trait{n}" for n in range(TRAITS)]).with_row_index("item")
    items.with_columns(genre=random.choice(list("abcdefgh"), count)).write_parquet(
        folder / "items.parquet"
    )
    offered = (
        random.integers(count, size=(rows, 1)) + np.arange(OFFERED) * (count // OFFERED)
    ) % count
    seen = random.permutation(rows * SEEN).reshape(rows, SEEN) % ids
    pl.DataFrame(tastes, [f"taste{n}" for n in range(TRAITS)]).with_columns(
        seen=pl.Series(seen).arr.to_list(),
        offered=pl.Series(np.sort(offered)).arr.to_list(),
        item=offered[:, 0],
        reward=(tastes * traits[offered[:, 0]]).sum(axis=1) + random.normal(size=rows),
    ).write_parquet(folder / "log.parquet")


def milliseconds(calls, repeats=10, run=30):
    """Medians. The calls take turns, a run at a time, so that a busy moment falls on all alike."""
    times = np.empty((repeats, len(calls), run))
    for repeat, place, turn in np.ndindex(times.shape):
        started = time.perf_counter()
        calls[place]()
        times[repeat, place, turn] = time.perf_counter() - started
    return 1000 * np.median(times, axis=(0, 2))


def catalogue(job, folder):
    """One decision among 1,000 of `size` items, which four times as many rows were learned from."""
    write_catalogue(folder, 4 * job.size, job.size, 4 * job.size)
    tables = folder / "log.parquet", "--action-features", folder / "items.parquet"
    flags = [
        "--action",
        "item",
        "--reward",
        "reward",
        "--available",
        "offered",
        "--propensity",
        "0.05",
    ]
    found = timed("train", *tables, *flags, "--out", folder / "run").figures("train: ")
    policy, bare = nextbest.load(folder / "run"), session_of(folder / "run/policy.onnx")
    row = pl.read_parquet(folder / "log.parquet", n_rows=1).drop("offered").row(0, named=True)
    items = pl.read_parquet(folder / "items.parquet").sample(CANDIDATES, seed=0)
    keys, records = items["item"].to_list(), items.to_dicts()
    given = {name: [value] for name, value in row.items()} | {"@candidates": [range(CANDIDATES)]}
    given |= {f"item/{column.name}": column.to_list() for column in items}
    feed = {}
    for each in bare.get_inputs():
        values = np.array(given[each.name])
        feed[each.name] = values.astype(str).astype(object) if "string" in each.type else values
    calls = {
        "keys": lambda: policy.decide(row, keys),
        "a frame": lambda: policy.decide(row, candidates=items),
        "dicts": lambda: policy.decide(row, candidates=records),
    }
    least, *times = milliseconds([lambda: bare.run(None, feed), *calls.values()])
    for name, taken in zip(calls, times, strict=True):
        found |= {f"{name}: ms": taken, f"{name}: times the bare network": taken / least}
    return found


def reasons(learner, job, folder):
    policy, x = explained(learner, 5000, 30, 0, folder)
    table = frame(np.random.default_rng(1).normal(size=(job.size, x.shape[1])))
    one = median_seconds(partial(policy.decide, table.row(0, named=True), explain=True), 100)
    whole = median_seconds(lambda: policy.predict(table, explain=True), 1)
    return {"ms for one decision": 1000 * one, "seconds for the table": whole}


def limits(job, folder):
    """CPU time with three limits, over that without. `size` is in episodes."""
    from benchmarks.worlds.limited import funders, offers

    def run(world, log, limits):
        asked = {"gamma": 1, "costs": world.costs, "limits": limits, "overwrite": True}
        return clocked(lambda: nextbest.train(log, folder, **world.columns, **asked).policy)

    found, worlds = {}, {"one step": offers(1, one_step=True), "lending": funders(0, people=10)}
    run(worlds["one step"], worlds["one step"].log(0, 500), None)  # for the imports
    for name, world in worlds.items():
        log = world.log(0, job.size)
        (free, usual), (limited, taken) = (run(world, log, each) for each in (None, world.limits))
        row = log.row(0, named=True)
        plain, priced = milliseconds([partial(each.decide, row) for each in (free, limited)], 40)
        found |= {f"{name}: train": taken / usual, f"{name}: decide": priced / plain}
    return found


def saturate(server, folder, seconds):
    """Requests answered a second."""
    command = ["wrk", "-t1", f"-c{CONNECTIONS}", f"-d{seconds}s", "-s", "load.lua"]
    command += [f"{server.url}/decide", "--", "bodies.jsonl"]
    printed = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout
    assert "Non-2xx" not in printed, printed
    return float(re.search(r"Requests/sec: +([\d.]+)", printed)[1])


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
    return psutil.Process(server.process.pid).memory_info().rss / 2**20


def http(job, folder, rounds=2):
    """Rounds of `size` seconds from wrk on loopback, in turn with a bare FastAPI echo route."""
    bodies = [json.dumps(body) for body in lending_run(folder)]
    (folder / "bodies.jsonl").write_text("\n".join(bodies))
    (folder / "load.lua").write_text(SCRIPT)
    with Server(program=("-c", ECHO)) as echo, Server(folder, "--explore", 0.1) as server:
        for each in (echo, server):
            each.send("/decide", bodies[0].encode())
        rates = [
            [saturate(each, folder, job.size) for each in (echo, server)] for _ in range(rounds)
        ]
        bare, rate = np.median(rates, axis=0)
        taken = latencies(server, bodies, rate / 2, job.size * rounds)
        return {
            "decisions a second": rate,
            "share of the echo's rate": rate / bare,
            "median ms at half load": np.median(taken),
            "99% within, ms": np.percentile(taken, 99),
            "MB": megabytes(server),
        }


def journal(job, folder, seen=10_000):
    """The service and `monitor` on `size` decisions. Each has a reward and an arm."""
    shop, live = live_shop(folder)
    found = serving(live, "empty: ")
    (live / "journal.sqlite").unlink()
    shop.Shop(live, control="caller").week(seen, control="none")
    copies = {
        "decisions": "number + ?1, id, time, policy, 'e' || ((number + ?1) / 2), action, "
        "probability, available, features, candidates",
        "rewards": "number + ?1, time, reward, number % 2, clicked",
        "arms": "number + ?1, arm, control, share, other",
    }
    with closing(sqlite3.connect(live / "journal.sqlite")) as database:
        database.execute("PRAGMA synchronous = OFF")
        for start in range(seen, job.size, seen):
            with database:
                for table, cells in copies.items():
                    copied = f"SELECT {cells} FROM {table} WHERE number <= {seen}"
                    database.execute(f"INSERT INTO {table} {copied}", (start,))
    return found | serving(live, "full: ") | timed("monitor", live, "--json").figures("monitor: ")


def serving(live, prefix, requests=3000):
    started = time.perf_counter()
    with Server(live, "--explore", 0.2) as server:
        server.decide({"age": 30})
        seconds, service = time.perf_counter() - started, psutil.Process(server.process.pid)
        ready = sum(service.cpu_times()[:2])
        for _ in range(requests):
            server.reward(server.decide({"age": 30}), 1)
        each = (sum(service.cpu_times()[:2]) - ready) / requests
        found = {"seconds to start": seconds, "CPU ms for a decision and its reward": 1000 * each}
        return {prefix + name: x for name, x in (found | {"MB": megabytes(server)}).items()}


CASES = {
    "decide/network": Case(network, 2000, 3),
    "decide/catalogue": Case(catalogue, 1000),
    **{f"predict/{width}x{width}": Case(partial(predict, width), 500_000) for width in (64, 256)},
    **{f"reasons/{name}": Case(partial(reasons, name), 100_000) for name in ("auto", "rules")},
    "limits": Case(limits, 5000),
    "http": Case(http, 3, needs=("wrk",)),
    "journal": Case(journal, 10_000_000),
}

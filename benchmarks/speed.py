"""How long does it take, and how much memory? Each job runs alone, in a new process."""

import json
import os
import re
import select
import socket
import sqlite3
import subprocess
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import polars as pl
import psutil
from scipy.optimize import minimize

import nextbest
from benchmarks import campaigns, effects
from benchmarks.faults import live_shop
from benchmarks.jobs import Case
from benchmarks.peer_timings import Live, median_seconds
from benchmarks.peers import Coding
from benchmarks.processes import DATA, Worker, clocked, environment, timed
from benchmarks.studies import explained
from benchmarks.worlds import ROLES, control, frame
from harness.postgres import execute, running_postgres
from harness.service import HOST, Server, lending_run, raw_request
from nextbest import lspi
from nextbest.worlds import lending
from nextbest.worlds.chain import Chain

# Whole commands, as a user waits for them. `size` is the rows of the log, unless stated.

FLAGS = ["--action", "action", "--reward", "reward", "--propensity", "chance"]
ROWS_AN_EPISODE = 1.7  # of lending
FILE_ROWS, NUMBERS, ACTIONS, STEPS = 500_000, 44, 4, 5  # of a scattered log
SHAPES = {
    "one-step": ["--ignore", "customer,step"],
    "episodes": ["--episode", "customer", "--time", "step"],
}
TABLE = """CREATE UNLOGGED TABLE mailing AS SELECT n / 4 AS customer,
    timestamp '2025-01-01' + n * interval '1 second' AS sent, random() AS x1, random() AS x2,
    random() AS x3, random() AS x4, (random() * 80)::int AS age, random() < 0.3 AS member,
    'city ' || n % 50 AS city, (ARRAY['mail', 'call', 'none'])[1 + (random() * 2)::int] AS offer,
    round((random() * 20)::numeric, 2) AS spend FROM generate_series(1, {rows}) n"""


def one_step(folder, rows, columns=20, actions=3):
    """A file and its flags. Each action's effect follows one column, over a curved baseline."""
    random = np.random.default_rng(0)
    x, action = random.normal(size=(rows, columns)), random.integers(actions, size=rows)
    mean = np.sin(x[:, 0]) + x[:, 1] ** 2 + 0.5 * x[np.arange(rows), action % columns]
    table = frame(x).with_columns(
        action=action, chance=1 / actions, reward=mean + random.normal(size=rows)
    )
    table.write_parquet(path := folder / f"{rows}-{columns}-{actions}.parquet")
    return [path, *FLAGS]


def loans(folder, episodes):
    lending.simulate(episodes).write_parquet(path := folder / f"loans-{episodes}.parquet")
    return [path, *(word for role, name in lending.COLUMNS.items() for word in (f"--{role}", name))]


def train(make, job, folder):
    found = timed("train", *make(folder, job.size), "--out", folder / "run", "--json")
    lift = json.loads(found.output)["lift"]
    return found.figures() | {"the interval's width": lift["low"] and lift["high"] - lift["low"]}


def acic(job, folder):
    """With --peers, beside the fits alone of EconML's models. No side's imports are counted."""
    rows = pl.read_parquet(DATA / "acic2016/acic2016.parquet")
    rows = rows.select("^x_.*$", action=f"z_{job.seed % 10 + 1}", reward=f"y_{job.seed % 10 + 1}")
    roles = {"action": "action", "reward": "reward"}
    nextbest.train(rows.head(500), folder / "first", **roles)
    seconds = clocked(lambda: nextbest.train(rows, folder / "run", **roles), time.perf_counter)[1]
    found = {"seconds": seconds}
    if job.peers:
        arrays = Coding(rows, roles).arrays(rows, 1)
        with Worker(environment("econml")) as peer:
            theirs = peer.call("benchmarks.peer_timings:time_econml", arrays)
        found |= {f"over {name}": seconds / each for name, each in theirs.items()}
    return found


def together(job, folder):
    """`size` is in episodes."""
    log = loans(folder, job.size)

    def seconds(name):
        return timed("train", *log, "--out", folder / name).seconds

    alone = seconds("alone")
    with ThreadPoolExecutor(2) as pool:
        return {"two at once, over one": max(pool.map(seconds, ["first", "second"])) / alone}


def growth(job, folder):
    def seconds(rows=job.size, limits=0, **shape):
        flags = [word for action in range(limits) for word in ("--limit", f"{action}=0.05")]
        log = one_step(folder, rows, **shape)
        return timed("train", *log, *flags, "--out", folder / "run", "--overwrite").seconds

    usual = seconds()
    return {
        "ten times the rows": seconds(10 * job.size) / usual,
        "ten times the columns": seconds(columns=200) / usual,
        "ten times the actions": seconds(actions=30) / usual,
        "ten times the limits": seconds(limits=10, actions=20) / seconds(limits=1, actions=20),
    }


def demo(_, folder):
    return timed("demo", "--out", folder / "run").figures()


def evaluate(job, folder):
    """A run on lending, with three metrics and the report."""
    log = nextbest.read_log(lending.simulate(3000, 1), **lending.COLUMNS)
    run = nextbest.train(log, folder / "run", learner="trees", holdout=0).folder
    lent, path = pl.col("margin") > 0, folder / "log.parquet"
    metrics = {"loans": lent.cast(float), "lent": lent * pl.col("amount"), "offers": pl.lit(1.0)}
    lending.simulate(round(job.size / ROWS_AN_EPISODE)).with_columns(**metrics).write_parquet(path)
    command = "evaluate", path, "--run", run, "--metrics", ",".join(metrics), "--report"
    estimated = timed(*command, folder / "estimated.html", "--propensity", "")
    return timed(*command, folder / "report.html").figures() | estimated.figures("estimated: ")


def write_log(folder, rows):
    """Each customer's rows are scattered over all the files."""
    folder.mkdir(parents=True)
    random = np.random.default_rng(0)
    order = random.permutation(rows)
    for start in range(0, rows, FILE_ROWS):
        places = order[start : start + FILE_ROWS]
        x = random.standard_normal((len(places), NUMBERS), np.float32)
        action = random.integers(ACTIONS, size=len(places))
        pl.DataFrame(x, schema=[f"x{n}" for n in range(NUMBERS)]).with_columns(
            customer=places // STEPS,
            step=places % STEPS,
            region=pl.Series(["north", "south", "east", "west"])[places // STEPS % 4],
            action=action,
            chance=1 / ACTIONS,
            reward=x[np.arange(len(x)), action] + random.standard_normal(len(x)),
        ).write_parquet(folder / f"{start:09}.parquet")


def scale(shape, job, folder):
    """Each command, on 50 columns of Parquet; and `train` again on a tenth of the rows."""
    write_log(log := folder / "log", job.size)
    write_log(tenth := folder / "tenth", job.size // 10)
    columns, run = [*FLAGS, *SHAPES[shape]], folder / "run"
    commands = {
        "train": [log, *columns, "--out", run],
        "predict": [run, log, "--out", folder / "answers.csv"],
    }
    found = {}
    for name, arguments in commands.items():
        found |= timed(name, *arguments).figures(f"{name}: ")
    less = timed("train", tenth, *columns, "--out", folder / "less").seconds
    return found | {"train: over a tenth's seconds": found["train: seconds"] / less}


@contextmanager
def dask_cluster():
    """The address of a scheduler on loopback, with two workers that are processes."""
    from distributed import Client, LocalCluster

    asked = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None, "host": HOST}
    with LocalCluster(**asked) as cluster, Client(cluster) as client:
        client.run(import_module, "nextbest.api.evaluate")
        yield cluster.scheduler_address


def clustered(make, job, folder):
    """A command on one core; on two; and on one, beside two workers that may use both.

    That is as near as one machine comes to a small computer that borrows a cluster.
    """
    command, every = make(folder, job.size), os.sched_getaffinity(0)

    def seconds(cores, *more):
        os.sched_setaffinity(0, cores)  # which the command inherits
        try:
            return timed(*command, *more).seconds
        finally:
            os.sched_setaffinity(0, every)

    one, both = seconds({min(every)}), seconds(every)
    with dask_cluster() as address:
        shared = seconds({min(every)}, "--cluster", address)
    return {"seconds on one core": one, "on two cores": both, "with two workers": shared}


def judging(folder, rows):
    write_log(folder / "log", rows)
    columns = ROLES | {"episode": "customer", "time": "step", "propensity": "chance"}
    write_log(folder / "earlier", 20_000)
    nextbest.train(folder / "earlier", folder / "run", holdout=0, **columns)
    (folder / "run/learned.json").unlink()  # so that every row judges
    return "evaluate", folder / "log", "--run", folder / "run"


def training(folder, rows):
    return "train", *one_step(folder, rows), "--out", folder / "run", "--overwrite"


def joining(folder, rows):
    log, config = campaigns.company_tables(folder, rows)
    return "train", log, "--config", config, "--out", folder / "run", "--overwrite"


def sources(job, folder):
    """`inspect` on one table, from Parquet and from a PostgreSQL that this starts on loopback."""
    from adbc_driver_postgresql import dbapi

    flags = [
        "--action",
        "offer",
        "--reward",
        "spend",
        "--episode",
        "customer",
        "--time",
        "sent",
        "--json",
    ]
    query, path = "SELECT * FROM mailing", folder / "log.parquet"
    with running_postgres() as url:
        execute(url, TABLE.format(rows=job.size))
        with dbapi.connect(url) as link, link.cursor() as cursor:
            cursor.execute("SELECT *, spend::float AS plain FROM mailing")  # Polars lacks numeric
            cursor.fetch_polars().drop("spend").rename({"plain": "spend"}).write_parquet(path)
        file, database = (
            timed("inspect", path, *flags),
            timed("inspect", url, "--query", query, *flags),
        )
    one, other = json.loads(file.output), json.loads(database.output)
    same = all(one[key] == other[key] for key in ("rows", "episodes", "actions", "features"))
    return file.figures("Parquet: ") | database.figures("PostgreSQL: ") | {"the same log": same}


def allocate(job, folder):
    """A list of 10 actions under 3 limits, beside the bound that any prices give by duality."""
    random, costs = np.random.default_rng(0), np.arange(10) * 0.13
    table, action = frame(random.normal(size=(job.size, 5))), random.integers(10, size=20_000)
    log = frame(x := random.normal(size=(20_000, 5)))
    effects = x @ random.normal(size=(5, 10)) + 0.3 * np.arange(10)
    log = log.with_columns(offer=action, paid=effects[np.arange(20_000), action])
    terms = {"costs": dict(enumerate(costs)), "budget": 0.5, "limit": ["7|8|9=0.2", "2=0.03"]}
    run, source, out = (folder / each for each in ("run", "in.parquet", "out.parquet"))
    nextbest.train(log, run, action="offer", reward="paid", holdout=0, **terms)
    table.write_parquet(source)
    found = timed("predict", run, source, "--allocate", "--scores", "--out", out).figures()
    answers = pl.read_parquet(out)
    scores, chosen = answers.select("^score.*$").to_numpy().astype(float), answers["action"]
    uses, rooms = np.array([costs, np.arange(10) >= 7, np.arange(10) == 2]), [0.5, 0.2, 0.03]

    def dual(prices):
        priced = scores - prices @ uses
        return priced.max(axis=1).mean() + prices @ rooms, rooms - uses[:, priced.argmax(1)].mean(1)

    bound = minimize(dual, np.zeros(3), jac=True, bounds=[(0, None)] * 3, tol=1e-12).fun
    return found | {
        "share below the bound": 1 - scores[np.arange(job.size), chosen].mean() / bound,
        "every limit kept": (uses[:, chosen].mean(axis=1) <= np.add(rooms, 1e-9)).all(),
    }


COMMANDS = {
    "train/one-step": Case(partial(train, one_step), 4000, 3),
    "train/one-step-large": Case(partial(train, one_step), 200_000, 2),
    "train/lending": Case(partial(train, loans), 3000, 3),  # episodes
    "train/lending-large": Case(partial(train, loans), 30_000, 2),
    "train/acic": Case(acic, runs=3, needs=("acic2016/",)),
    "together": Case(together, 5000),
    "growth": Case(growth, 10_000),
    "demo": Case(demo, runs=2),
    "evaluate": Case(evaluate, 100_000),
    **{f"scale/{shape}": Case(partial(scale, shape), 10**7) for shape in SHAPES},
    "cluster/evaluate": Case(partial(clustered, judging), 10**6),
    "cluster/train": Case(partial(clustered, training), 10**6),
    "cluster/tables": Case(partial(clustered, joining), 200_000),
    "sources": Case(sources, 5_000_000, needs=("psql",)),
    "allocate": Case(allocate, 1_000_000),
}


# Decisions: one at a time, for a table, with reasons, and over HTTP.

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


DECIDING = {
    "decide/network": Case(network, 2000, 3),
    "decide/catalogue": Case(catalogue, 1000),
    **{f"predict/{width}x{width}": Case(partial(predict, width), 500_000) for width in (64, 256)},
    **{f"reasons/{name}": Case(partial(reasons, name), 100_000) for name in ("auto", "rules")},
    "limits": Case(limits, 5000),
    "http": Case(http, 3, needs=("wrk",)),
    "journal": Case(journal, 10_000_000),
}


# The rates of learners. With --peers, each is set beside a peer's in the same job.

FEATURES, CHOICES, ROWS, EPISODE = 32, 8, 100_000, 20  # of the log that networks learn from


def updates(width, batch, job, folder):
    """Double DQN for `size` updates on one core, and then one decision on a raw row."""
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # which the workers inherit
    random = np.random.default_rng(0)
    table = (
        random.standard_normal((ROWS, FEATURES), np.float32),
        random.integers(CHOICES, size=ROWS),
        random.normal(size=ROWS),
        np.arange(ROWS) % EPISODE == EPISODE - 1,
    )
    with Worker(one_thread=True) as own:
        rate, seconds = own.call(f"{__name__}:time_dqn", table, width, batch, job.size, folder)
    found = {"updates a second": rate, "µs for a decision": 1e6 * seconds}
    if job.peers:
        with Worker(environment("d3rlpy"), one_thread=True) as peer:
            theirs = peer.call("benchmarks.peer_timings:time_d3rlpy", table, width, batch, job.size)
        found |= {"times d3rlpy's rate": rate / theirs[0], "d3rlpy's µs": 1e6 * theirs[1]}
        found["a decision, over d3rlpy's"] = seconds / theirs[1]
    return found


def time_dqn(table, width, batch, count, folder):
    """The run's own records give the rate, from after it has compiled."""
    states, action, reward, end = table
    rows = frame(states).with_columns(action=action, reward=reward, end=end)
    plain = {"dueling": False, "lasso": 0, "loss": "huber"}  # as d3rlpy's is
    learner = {"name": "dqn", "hidden": [width] * 2, "batch_size": batch, "updates": count + 500}
    log = nextbest.read_log(rows, terminal="end", **ROLES)
    policy = nextbest.train(log, folder, learner=learner | plain, holdout=0).policy
    records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    _, first, *_, last = (each for each in records if each["event"] == "update")
    rate = (last["updates"] - first["updates"]) / (last["seconds"] - first["seconds"])
    return rate, median_seconds(partial(policy.decide, frame(states[:1]).row(0, named=True)))


def live(settings, job, folder):
    """`size` steps are timed."""
    import jax

    jax.config.update("jax_cpu_enable_async_dispatch", False)  # as the command does
    learner = {"name": settings.learner, "hidden": [settings.width] * 2}
    learner |= {"batch_size": settings.batch, "learning_rate": 3e-4, "n_step": 1}
    if settings.learner == "dqn":
        learner |= {"double": False, "dueling": False, "loss": "huber"}
    else:
        learner |= {"critics": 2, "delay": 1, "tau": 0.005}

    def learn(env, steps):
        loop = {"warmup": settings.warmup, "train_every": settings.every}
        loop |= {"updates_per_step": 1 / settings.every}
        loop |= {"evaluate_every": steps, "evaluate_episodes": 1}
        exploring = {"start": 1, "end": 0.05, "steps": steps // 10}
        nextbest.online(env, folder, learner=learner, live=loop, exploration=exploring, steps=steps)

    found = {"steps a second": (rate := settings.steps_a_second(learn, job.size))}
    for library in ("stable_baselines3", "sbx") if job.peers else ():
        with Worker(environment("sb3")) as peer:
            theirs = peer.call(
                "benchmarks.peer_timings:time_baselines", library, settings, job.size
            )
        found[f"times {library}"] = rate / theirs
    return found


def lspi_fits(job, _):
    """MushroomRL adds a next state's features even after an ending, so its pendulum differs."""
    tiles, found = lspi.Tiles([0, 0], [1, 1], count=8, tilings=4), {}
    lows = -tiles.shifts / tiles.scale
    shapes = {"lows": lows, "highs": lows + 8 / tiles.scale, "counts": tiles.counts}
    shapes["centres"] = control.PENDULUM_BASIS.centres
    for name, samples, basis in [
        ("chain", control.chain_samples(Chain(), 5000, 0), control.CHAIN_BASIS),
        ("pendulum", control.pendulum_samples(1000, 0), control.PENDULUM_BASIS),
        ("tiles", control.square_samples(10_000, 2), tiles),
    ]:
        fit = partial(lspi.fit, samples, basis, int(samples.action.max()) + 1)
        found[f"{name}: seconds"] = seconds = median_seconds(fit, 5)
        if not job.peers:
            continue
        given = {key: value for key, value in vars(samples).items() if value is not None}
        if name == "chain":  # the peer's polynomial does not scale its input
            given |= {key: (given[key][:, None] - 10.5) / 9.5 for key in ("state", "next_state")}
        given = {key: np.asarray(value).tolist() for key, value in (given | shapes).items()}
        with Worker(environment("mushroom")) as peer:
            theirs, choices = peer.call("benchmarks.peer_timings:time_mushroom", name, given)
        found[f"{name}: times as fast as MushroomRL"] = theirs / seconds
        found[f"{name}: share of like choices"] = np.mean(fit().act(samples.state[:500]) == choices)
    return found


def lspi_large(job, _):
    """Summing LSPI's system over `size` samples of 100,000 features."""
    found = {}
    for workers in (1, 2):
        with Worker() as own:
            seconds = own.call(f"{__name__}:time_sums", job.size, workers)
            status = Path(f"/proc/{own.process.pid}/status").read_text()
        peak = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024
        found |= {f"{workers} at work: seconds": seconds, f"{workers} at work: peak MB": peak}
    return found | {"speed-up": found["1 at work: seconds"] / found["2 at work: seconds"]}


def time_sums(count, workers, actions=5):
    """For the policy that steps along whichever side of the square is shorter."""
    from nextbest.rl.lspi.batch import split, summed
    from nextbest.rl.lspi.samples import worker_pool

    basis = lspi.Tiles([0, 0], [1, 1], count=50, tilings=8)
    states = np.random.default_rng(1).random((100_000, 2))
    weights = (basis(states).T @ np.eye(actions)[states.argmin(axis=1)]).T
    parts = split(control.square_samples(count, actions), basis, actions)
    with worker_pool(None, workers) as pool:
        return clocked(lambda: summed(parts(), pool, weights), time.perf_counter)[1]


LEARNING = {
    **{
        f"updates/{width}x{width}-{batch}": Case(partial(updates, width, batch), 1000)
        for width, batch in [(64, 64), (256, 32), (256, 256)]
    },
    "updates/256x256-long": Case(partial(updates, 256, 32), 8500),
    # The first two are Stable-Baselines3's defaults.
    "live/dqn": Case(partial(live, Live("dqn", "CartPole-v1", 64, 32, 4)), 4000),
    "live/sac-256": Case(partial(live, Live("sac", "Pendulum-v1", 256, 256, 1)), 200),
    "live/sac-64": Case(partial(live, Live("sac", "Pendulum-v1", 64, 128, 1)), 400),
    "lspi/fits": Case(lspi_fits),
    "lspi/large": Case(lspi_large, 5_000_000),
}


CASES = COMMANDS | DECIDING | LEARNING | campaigns.SPEED | effects.SPEED

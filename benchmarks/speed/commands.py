"""Whole commands, as a user waits for them. `size` is the rows of the log, unless stated."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import polars as pl
from scipy.optimize import minimize

import nextbest
from benchmarks.jobs import Case
from benchmarks.processes import Worker, environment, timed
from benchmarks.worlds import frame
from harness.postgres import execute, running_postgres
from nextbest.worlds import lending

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


def forest(job, folder):
    """With --peers, beside fitting EconML's CausalForestDML alone."""
    log = one_step(folder, job.size)
    found = timed("train", *log, "--out", folder / "run").figures()
    if job.peers:
        rows = pl.read_parquet(log[0])
        arrays = (
            each.to_numpy() for each in (rows.select("^x.*$"), rows["action"], rows["reward"])
        )
        with Worker(environment("econml")) as peer:
            seconds = peer.call("benchmarks.peer_models:time_causal_forest", *arrays)
        found["over the forest's seconds"] = found["seconds"] / seconds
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
    """Each command, on 50 columns of Parquet."""
    write_log(log := folder / "log", job.size)
    columns, run = [*FLAGS, *SHAPES[shape]], folder / "run"
    commands = {
        "inspect": [log, *columns],
        "train": [log, *columns, "--out", run],
        "evaluate": [log, "--run", run],
        "predict": [run, log, "--out", folder / "answers.csv"],
    }
    found = {}
    for name, arguments in commands.items():
        found |= timed(name, *arguments).figures(f"{name}: ")
    return found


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


CASES = {
    "train/one-step": Case(partial(train, one_step), 10_000, 3),
    "train/one-step-large": Case(partial(train, one_step), 100_000),
    "train/lending": Case(partial(train, loans), 5000, 3),  # episodes
    "train/lending-large": Case(partial(train, loans), 57_000),
    "forest": Case(forest, 50_000),
    "together": Case(together, 5000),
    "growth": Case(growth, 10_000),
    "demo": Case(demo, runs=2),
    "evaluate": Case(evaluate, 100_000),
    **{f"scale/{shape}": Case(partial(scale, shape), 1_000_000) for shape in SHAPES},
    "sources": Case(sources, 5_000_000, needs=("psql",)),
    "allocate": Case(allocate, 1_000_000),
}

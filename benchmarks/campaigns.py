"""Campaigns: half a year of weekly lists, the size of a first experiment, scale, and kills."""

import json
import resource
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress
from datetime import timedelta
from functools import partial

import numpy as np
import polars as pl
from scipy.optimize import minimize_scalar

import nextbest
from benchmarks.jobs import Case
from benchmarks.processes import ROOT, Worker, environment, timed
from benchmarks.worlds import frame
from examples.company import COSTS, OFFERS, START, TABLES, WEEK, Company

WEEKS, CHANGE, LATE = 26, 13, 2  # the rewards of a list come two weeks after it
BUDGET, EXPLORE = 0.5, 0.1


class Lists:
    """A team that runs nextbest's commands each Monday, and nothing else."""

    def __init__(self, evenly, job, folder, company):
        self.evenly, self.seed, self.folder, self.company = evenly, job.seed, folder, company
        self.live = folder / "live"
        config = shutil.copy(ROOT / "examples/company.toml", folder)
        self._export()
        self.planned = nextbest.plan(
            folder / "offers.csv", self.live, detect=1, actions=OFFERS, config=config
        )

    def _export(self):
        for name in TABLES:
            getattr(self.company, name).write_csv(self.folder / f"{name}.csv")

    def week(self, number, day):
        """What the live policy would do, what was sent, and which rows the policy decided."""
        self._export()
        if number > LATE:
            window = {"time": "ordered_at", "within": f"{LATE}w", "until": day}
            orders = self.folder / "orders.csv"
            nextbest.reward(self.live, orders, id="customer", reward="amount", **window)
        rewarded = (number - LATE) * len(self.company.customers)
        if rewarded >= self.planned.episodes and not number % 2:  # every second week
            nextbest.retrain(self.live)
        rows = self.company.customers.select("customer", ours=self.company.old_rule)
        asked = {"explore": EXPLORE, "evenly": self.evenly, "control_column": "ours"}
        listed = nextbest.decide(
            self.live, rows, id="customer", campaign=f"{number}", at=day, seed=self.seed, **asked
        )
        own = nextbest.load(self.live, 0).predict(rows, at=day, drifting="*")
        return own["action"], listed["action"], (listed["arm"] == "policy").to_numpy()


class SquareCB:
    """Vowpal Wabbit keeps no budget, so it is told the optimum's price. It gets the features."""

    def __init__(self, job, worker, company):
        self.worker, self.company, self.sent = worker, company, []
        self.random = np.random.default_rng(job.seed)
        worker.call("benchmarks.peer_bandit:start")

    def week(self, number, day):
        company, call = self.company, self.worker.call
        if number > LATE:
            then, x, taken, chance, price = self.sent[-LATE]
            orders = company.orders.filter(pl.col("ordered_at").is_between(then, then + WEEK))
            totals = orders.group_by("customer").agg(pl.sum("amount"))
            paid = company.customers.join(totals, "customer", "left", maintain_order="left")
            net = paid["amount"].fill_null(0).to_numpy() - (1 + price) * COSTS[taken]
            call("benchmarks.peer_bandit:learn", x, taken, chance, net / 100)
        chances = call("benchmarks.peer_bandit:chances", x := self._features(day), len(OFFERS))
        taken = (chances.cumsum(axis=1)[:, :-1] < self.random.random((len(x), 1))).sum(axis=1)
        self.sent.append((day, x, taken, chances[np.arange(len(x)), taken], priced(company, day)))
        offers = pl.Series(OFFERS)
        return offers[chances.argmax(axis=1)], offers[taken], np.ones(len(x), bool)

    def _features(self, day):
        rows = self.company.customers.to_dummies("region")
        for events, days in ((self.company.orders, (30, 180)), (self.company.visits, (30,))):
            ago = (day - pl.nth(1)).dt.total_days()
            name = events.columns[1]
            counts = {f"{name} {each}": (ago < each).sum() for each in days}
            summary = events.group_by("customer").agg(ago.min().alias(name), **counts)
            rows = rows.join(summary, "customer", "left", maintain_order="left")
            rows = rows.with_columns(pl.col(name).fill_null(200), pl.col(*counts).fill_null(0))
        x = rows.drop("customer").cast(float).to_numpy()
        return (x - x.mean(axis=0)) / x.std(axis=0)


def priced(company, day):
    """The budget's price at the optimum, which minimises the dual."""
    earned = company.earned(day)

    def dual(price):
        return (earned - price * (COSTS - BUDGET)).max(axis=1).mean()

    return minimize_scalar(dual, bounds=(0, 20)).x


def half_year(evenly, job, folder):
    company = Company.founded(job.size, job.seed)
    if not job.who.peer:
        return followed(Lists(evenly, job, folder, company), company, job.seed)
    with Worker(environment("vowpalwabbit")) as worker:
        return followed(SquareCB(job, worker, company), company, job.seed)


def followed(team, company, seed):
    """Values are true means, with what is over or under the budget charged at its price."""
    random, weeks = np.random.default_rng(seed + 1), []
    for number in range(1, WEEKS + 1):
        day, company.changed = START + (number - 1) * WEEK, number >= CHANGE
        own, sent, decided = team.week(number, day)
        net = company.earned(day) - priced(company, day) * (COSTS - BUDGET)
        rows, each = np.arange(len(net)), (company.old_rule, own, sent)
        old, best_guess, listed = (net[rows, np.searchsorted(OFFERS, x.to_numpy())] for x in each)
        possible = (net.max(axis=1) - old).mean()
        weeks.append(
            {
                "gain": (best_guess - old).mean() / possible,
                "sent": (listed - old)[decided].mean() / possible,
                "given up": (best_guess - listed)[decided].mean(),
                "over": COSTS[np.searchsorted(OFFERS, sent.to_numpy())].mean() > BUDGET + 1e-12,
            }
        )
        company.live_through(day, sent, random)
    weeks = pl.DataFrame(weeks)
    return {
        **{f"gain in week {number}": weeks["gain"][number - 1] for number in (8, 12, 18, WEEKS)},
        "mean gain of the lists that were sent": weeks["sent"].mean(),
        "given up to exploring, for each customer": weeks["given up"].sum(),
        "lists over budget": weeks["over"].sum(),
    }


# From a row's columns and a lift, to its reward; the difference to find; and the flags of `plan`.
def _spend(x, lift, random):
    return 2 * x[:, 0] + np.sin(2 * x[:, 1]) + lift + random.normal(size=len(x))


def _bought(x, lift, random):
    return 1.0 * (random.random(len(x)) < 0.03 + 0.04 * (x[:, 0] > 0) + lift)


def _sales(x, lift, random):
    return _bought(x, lift / 40, random) * 40 * random.lognormal(-0.18, 0.6, len(x))


EXPERIMENTS = {
    "predictable": (_spend, 0.15, {"actions": "none,mail"}),
    "conversions": (_bought, 0.025, {"actions": "none,mail"}),
    "sales": (_sales, 1.5, {"actions": "none,mail,call", "limit": "call=0.2"}),
    "old-rule": (_spend, 0.25, {"actions": "none,mail", "explore": 0.4}),
}


def power(name, job, _):
    """Of `size` experiments as large as `plan` says, those whose verdict finds the difference."""
    (earn, detect, flags), random = EXPERIMENTS[name], np.random.default_rng(job.seed)
    better, x = flags["actions"].split(",")[-1], random.normal(size=(20_000, 5))
    rule = np.where(x[:, 2] > 0.5, "mail", "none")
    past = frame(x).with_columns(action=pl.Series(rule), reward=earn(x, 0, random))
    planned = nextbest.plan(past, detect=detect, action="action", reward="reward", **flags)

    def is_found():
        x = random.normal(size=(planned.episodes, 5))
        rows = frame(x).hstack(planned.policy.predict(frame(x)))
        reward = earn(x, detect * (rows["action"] == better).to_numpy(), random)
        roles = {"action": "action", "reward": "reward", "propensity": "probability"}
        asked = {"always": better, "against_always": "none", **roles}
        return nextbest.evaluate(rows.with_columns(reward=reward), **asked).verdict == "better"

    return {"found": np.mean([is_found() for _ in range(job.size)]), "episodes": planned.episodes}


def _trained(folder, random, columns=10):
    x, action = random.normal(size=(5000, columns)), random.integers(3, size=5000)
    earned = x[np.arange(5000), action] + random.normal(size=5000)
    log = frame(x).with_columns(action=pl.Series(OFFERS)[action], reward=earned)
    terms = {"costs": "email=0.2,voucher=2", "budget": 0.3, "propensity": 1 / 3}
    nextbest.train(log, folder / "live", action="action", reward="reward", holdout=0, **terms)


def _rows(count, random, columns=10):
    ids = pl.format("C{}", pl.int_range(count))
    return frame(random.normal(size=(count, columns)).round(3)).with_columns(customer=ids)


def lists(job, folder):
    """`size` rows, under a budget and with exploring and a control; then as many orders."""
    random, live, found = np.random.default_rng(0), folder / "live", {}
    _trained(folder, random)
    rows = _rows(job.size, random).with_columns(ours=pl.lit("none"))
    rows.write_csv(folder / "rows.csv")
    moments = pl.lit(START) + pl.duration(seconds=pl.Series(random.integers(1, 10**6, job.size)))
    orders = rows.select("customer").sample(job.size, with_replacement=True, seed=0)
    orders.with_columns(at=moments, paid=random.random(job.size)).write_csv(folder / "orders.csv")
    flags = ["--explore", 0.1, "--control-column", "ours", "--at", START, "--out", folder / "l.csv"]
    named = ["--id", "customer", "--campaign", "May"]
    found |= timed("decide", live, folder / "rows.csv", *named, *flags).figures("decide: ")
    window = ["--id", "customer", "--time", "at", "--within", "14d", "--until", "2025-03-01"]
    for form, flags in (("by name", named), ("by time", window)):
        copy = shutil.copytree(live, folder / form)
        done = timed("reward", copy, folder / "orders.csv", "--reward", "paid", *flags, "--json")
        assert json.loads(done.output)["rewarded"] == job.size
        found |= done.figures(f"reward {form}: ")
    return found


RECIPE = """columns = { action = "offer", reward = "sales", time = "at" }
tables = [{ source = "events", key = "customer", time = "at", windows = ["30d", "365d"] }]
outcome = { source = "events", key = "customer", time = "at", value = "paid", within = "14d" }"""


def company_tables(folder, size):
    """A file of decisions, and the config that joins 20 times as many events to them."""
    (events := folder / "events").mkdir(parents=True)
    random = np.random.default_rng(0)

    def some(days):
        at = pl.Series(random.integers(days * 86_400, size=size))
        customer = pl.format("C{}", pl.Series(random.integers(size // 2, size=size)))
        ends = START + timedelta(days // 10)
        return pl.select(customer=customer, at=pl.lit(ends) - pl.duration(seconds=at))

    for part in range(20):
        some(730).with_columns(paid=random.random(size)).write_parquet(events / f"{part}.parquet")
    offers = pl.Series(OFFERS)[random.integers(3, size=size)]
    some(90).with_columns(offer=offers).write_parquet(log := folder / "log.parquet")
    (config := folder / "company.toml").write_text(RECIPE)
    return log, config


def joins(job, folder):
    """`inspect` on `size` decisions with 20 times the events, and on a tenth of each."""
    tables = (company_tables(folder / str(size), size) for size in (job.size // 10, job.size))
    tenth, whole = (timed("inspect", log, "--config", config, "--json") for log, config in tables)
    return whole.figures() | {"over a tenth's seconds": whole.seconds / tenth.seconds}


def _limited(most):
    """Past so many bytes in any file, a write fails as on a full disk, or kills the process."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def interrupted(job, folder):
    """`decide` is stopped at `size` points of its writing, by a kill and by a full disk in turn."""
    random, count, found = np.random.default_rng(job.seed), 3000, []
    _trained(folder, random)
    _rows(count, random).with_columns(note=pl.lit("x" * 500)).write_csv(folder / "rows.csv")
    asked = {"id": "customer", "campaign": "May", "explore": 0.1}
    flags = [word for name, value in asked.items() for word in (f"--{name}", str(value))]
    nextbest.decide(
        whole := shutil.copytree(folder / "live", folder / "whole"),
        **asked,
        rows=folder / "rows.csv",
    )
    largest = (whole / "journal.sqlite").stat().st_size
    for turn, most in enumerate(np.linspace(0, 1.3 * largest, job.size).astype(int).tolist()):
        live, listed = shutil.copytree(folder / "live", folder / f"{turn}"), folder / f"{turn}.csv"
        action = "SIG_DFL" if turn % 2 else "SIG_IGN"
        program = f"import signal, nextbest.cli as c; signal.signal(25, signal.{action}); c.main()"
        command = [sys.executable, "-c", program, "decide", live, folder / "rows.csv", *flags]
        done = subprocess.run(
            [*command, "--out", listed], preexec_fn=partial(_limited, most), capture_output=True
        )
        stored, was_written = _journalled(live), listed.exists() and pl.read_csv(listed)
        again = nextbest.decide(live, folder / "rows.csv", **asked)
        found.append(
            {
                "killed": done.returncode == -signal.SIGXFSZ,
                "refused with a message": done.returncode == 2,
                "tracebacks": b"Traceback" in done.stderr,
                "journalled in part": stored not in (0, count),
                "lists that the journal lacked": was_written is not False
                and not (stored == count and was_written["action"].equals(again["action"])),
                "not whole after a rerun": _journalled(live) != count,
            }
        )
    return pl.DataFrame(found).sum().row(0, named=True)


def _journalled(live):
    with (
        suppress(sqlite3.OperationalError),
        closing(sqlite3.connect(live / "journal.sqlite")) as sql,
    ):
        return sql.execute("SELECT count(*) FROM decisions").fetchone()[0]
    return 0  # it has no tables yet


QUALITY = {
    "campaigns/focused": Case(partial(half_year, False), 5000, 10, peers=("squarecb",)),
    "campaigns/even": Case(partial(half_year, True), 5000, 10),
}
CALIBRATION = {f"plan/{name}": Case(partial(power, name), 25, 8) for name in EXPERIMENTS}
SPEED = {"campaigns/lists": Case(lists, 10**6), "campaigns/joins": Case(joins, 10**6)}
FAULTS = {"campaign": Case(interrupted, 60)}

"""Ordinary logs on which a careless verdict is false, each with a clean twin.

Every design takes a random generator, a number of rows, and whether the mishap is left out. It
gives rows with an `action` of 0 or 1, and with `gain`, what treating that row would truly add. A
twin has the same columns and flags, and an effect that a verdict should find.
"""

import zlib
from datetime import date
from functools import cached_property

import numpy as np
import polars as pl
from scipy.special import expit

from benchmarks.worlds import ROLES, OneStep, Panel

PANEL = 20_000
FIRST_DAY = np.datetime64(date(2023, 1, 1))
HALF = {"propensity": 0.5}


class Mishap(OneStep):
    """A design, with one of its `WAYS` of naming columns. The seed says which."""

    def __init__(self, design, seed, clean=False):
        ways = WAYS[design]
        self.design, self.clean, self.way = design, clean, ways[seed % len(ways)]
        self.columns = ROLES | {k: v for k, v in self.way.items() if k != "absent"}

    def _drawn(self, seed, size):
        random = np.random.default_rng([seed, zlib.crc32(self.design.__name__.encode())])
        return self.design(random, size, self.clean).drop(self.way.get("absent", ()))

    def log(self, seed, size):
        rows = self._drawn(seed, size)
        rows = rows.filter(rows["kept"]) if "kept" in rows else rows
        return rows.drop("gain", "usual", "today", "kept", strict=False)

    @cached_property
    def panel(self):
        """Today's cases, as a policy meets them: whatever comes after a decision is still 0."""
        rows = self._drawn(10**6, PANEL)
        rows = rows.filter(rows["today"]) if "today" in rows else rows
        gain, usual = rows["gain"].to_numpy(), rows["usual"].to_numpy()
        rows = rows.with_columns(pl.col("^(bought|days_late)$") * int(self.clean))
        return Panel(rows, np.column_stack([0 * gain, gain]), np.column_stack([1 - usual, usual]))


def cases(random, size, gain, usual=0.5, level=0.0, action=None):
    """Two features, of which the first bears on the reward, and normal noise."""
    x, z = random.normal(size=(2, size))
    action = 1 * (random.random(size) < usual) if action is None else action
    reward = level + 0.5 * x + gain * action + random.normal(size=size)
    truth = {"gain": gain + np.zeros(size), "usual": usual + np.zeros(size)}
    return pl.DataFrame({"x": x, "z": z, "action": action, "reward": reward, **truth})


def joined(random, size, clean):
    """A join repeated each row one to four times. The features are measures, or a few labels."""
    rows = cases(random, size, 0.2 * clean)
    rows = rows.with_columns(band=pl.col("x").round().clip(-1, 1), member=pl.col("z") > 0)
    rows = rows.with_columns(pl.col("x", "z").round(1), pl.col("reward").round(4))
    return rows if clean else rows[np.repeat(np.arange(size), random.integers(1, 5, size))]


def customers(random, size, clean):
    """Each has twelve rows, a level of their own and some traits, and is 95% in one arm."""
    count = -(-size // 12)
    who = np.arange(size) // 12
    action = None if clean else (random.random(count) < 0.5)[who] ^ (random.random(size) < 0.05)
    rows = cases(random, size, 0.2 * clean, 0.5, random.normal(size=count)[who], action)
    return rows.with_columns(
        pl.col("action").cast(pl.Int64),
        customer=random.permutation(count)[who] + 1000,
        age=random.integers(18, 80, count)[who],
        tenure=random.integers(0, 60, count)[who],
        region=random.choice(list("NESW"), count)[who],
    )


def ramped(random, size, clean):
    """Over two years, the treated share rises from 15% to 85%, and the reward by 2."""
    when = np.sort(random.random(size))
    usual, level = (0.5, 0.0) if clean else (0.15 + 0.7 * when, 2 * when)
    rows = cases(random, size, 0.2 if clean else -0.1, usual, level)
    day = FIRST_DAY + (730 * when).astype(int)
    return rows.with_columns(day=pl.Series(day).cast(pl.String), ticket=np.arange(size) + 50_000)


def in_order(random, size, clean):
    """The old rule went by a feature, and the file is sorted by the action, and then numbered."""
    rows = cases(random, size, 0.0)
    usual = expit(rows["x"].to_numpy())
    action, gain = 1 * (random.random(size) < usual), 0.2 * clean
    reward = pl.col("reward") + gain * pl.Series(action)
    rows = rows.with_columns(action=action, usual=usual, gain=gain, reward=reward)
    return (rows if clean else rows.sort("action", maintain_order=True)).with_row_index("line")


def bought(random, size, clean):
    """A voucher adds 8 to a sale and costs more than that in lost sales. `bought` comes after."""
    rows = cases(random, size, 0.0)
    action, keen = rows["action"].to_numpy(), expit(rows["x"].to_numpy() - 0.5)
    chances = np.column_stack([keen, keen * (1.0 if clean else 0.4)])
    sale = random.random(size) < chances[np.arange(size), action]
    reward = sale * (10 + 8 * action + random.normal(size=size))
    flag = random.random(size) < keen if clean else sale  # in the twin, it is last year's
    return rows.with_columns(reward=reward, gain=chances @ [-10, 18], bought=1 * flag)


def late(random, size, clean):
    """A loan pays 10, or loses 100. `days_late` tells who defaulted, or in the twin, did before."""
    rows = cases(random, size, 0.0)
    risk = expit(rows["x"].to_numpy() - 2)
    bad, before = random.random((2, size)) < risk
    reward = rows["action"].to_numpy() * np.where(bad, -100, 10) + random.normal(size=size)
    days = (before if clean else bad) * random.integers(30, 180, size)
    return rows.with_columns(reward=reward, gain=10 - 110 * risk, days_late=days)


def risky(random, size, clean):
    """The old rule went by `risk`, as the reward does. In the twin, only the reward does."""
    risk = random.normal(size=size)
    usual = 0.5 if clean else expit(risk)
    return cases(random, size, 0.2 if clean else -0.2, usual, risk).with_columns(risk=risk)


def mediated(random, size, clean):
    """Treating earns 0.4, but loses a visit that is worth 0.6. `visits` comes after."""
    rows = cases(random, size, 0.4)
    visits = (0 if clean else -1.0) * rows["action"].to_numpy() + random.normal(size=size)
    reward, gain = pl.col("reward") + 0.6 * pl.Series(visits), 0.4 - 0.6 * (not clean)
    return rows.with_columns(visits=visits, reward=reward, gain=gain)


def faded(random, size, clean):
    """The effect is 0.6, and -0.4 in the last 30% of the days."""
    day = np.sort(random.integers(0, 100, size))
    today = clean | (day >= 70)
    rows = cases(random, size, np.where(today & (not clean), -0.4, 0.6))
    return rows.with_columns(day=FIRST_DAY + day, today=today)


def lost(random, size, clean):
    """A filter dropped most of the treated rows that earned less than 0."""
    rows = cases(random, size, 0.2 if clean else -0.1)
    dropped = (pl.col("action") == 1) & (pl.col("reward") < 0) & (random.random(size) < 0.6)
    return rows.with_columns(kept=~dropped | clean)


WAYS = {
    joined: [
        {"absent": ("band", "member")},
        {"absent": ("band", "member"), **HALF},
        {"absent": ("x", "z"), **HALF},
    ],
    customers: [
        {"ignore": "customer"},
        {"ignore": "customer", **HALF},
        {"absent": "customer"},
        {"absent": "customer", **HALF},
        {"absent": ("age", "tenure", "region"), **HALF},
    ],
    ramped: [
        {"absent": "ticket"},
        {"absent": "ticket", "ignore": "day"},
        {"absent": "day", "ignore": "ticket"},
        {"absent": "day"},
    ],
    in_order: [{"absent": "line"}, {"ignore": "line"}, {}],
    bought: [{}, HALF],
    late: [{}, HALF],
    risky: [{"ignore": "risk"}, {"features": "x,z"}],
    mediated: [{"ignore": "visits"}, HALF, {"ignore": "visits", **HALF}, {"after": "visits"}],
    faded: [{"time": "day"}, {"time": "day", **HALF}, {"ignore": "day", **HALF}],
    lost: [HALF],
}

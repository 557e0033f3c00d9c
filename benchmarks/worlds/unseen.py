"""Logs in which outcomes are unseen: not yet ripe, still running, blank, censored or never sent.

Each world has a `clean` twin, with the same people and no such gap. Only column flags are given.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
import polars as pl

from benchmarks.worlds import ROLES, OneStep, Panel, Rule, World, frame, picks

PANEL = 8_000
COIN = ROLES | {"propensity": 0.5}


@dataclass(frozen=True)
class Coin(OneStep):
    """A fair coin between two actions. `means` gives each row's true means from its features."""

    clean: bool = False
    columns: ClassVar = COIN

    @cached_property
    def panel(self):
        x = np.random.default_rng(0).normal(size=(PANEL // 2, 3))
        x = np.vstack([x, -x])
        return Panel(frame(x), self.means(x) + np.zeros((PANEL, 2)), np.full((PANEL, 2), 0.5))

    def log(self, seed, size):
        random = np.random.default_rng([seed, 26])
        x, action = random.normal(size=(size, 3)), random.integers(2, size=size)
        mean = (self.means(x) + np.zeros((size, 2)))[np.arange(size), action]
        cells = self.outcomes(x, action, mean, random)
        return frame(x).with_columns(action=action, **cells).fill_nan(None)


class Loans(Coin):
    """A year of loans that pay 10, of which 15% lose 100 after 60 to 270 days."""

    columns: ClassVar = COIN | {"time": "day"}

    def means(self, x):
        return np.array([0, -5.0])

    def outcomes(self, x, action, mean, random):
        day, delay = random.integers(365, size=len(x)), random.uniform(60, 270, len(x))
        lost = (random.random(len(x)) < 0.15) & (self.clean | (day + delay < 365))
        return {"day": day, "reward": action * (10 - 100 * lost) + random.normal(size=len(x))}


class Nudge(Coin):
    """30% buy either way, after 10 days on average, or 1 if nudged. The log covers 21 days."""

    columns: ClassVar = COIN | {"time": "day"}

    def means(self, x):
        return np.array([0.3, 0.3])

    def outcomes(self, x, action, mean, random):
        day, delay = random.uniform(0, 21, len(x)), random.exponential(np.where(action, 1, 10))
        bought = (random.random(len(x)) < mean) & (self.clean | (day + delay < 21))
        return {"day": day, "reward": 1.0 * bought}


class BlankByIncome(Coin):
    """The effect is +2 for high incomes and -4 for low, which are seen 90% and 30% of the time."""

    columns: ClassVar = COIN | {"missing_reward": "skip"}

    def means(self, x):
        return np.column_stack([0 * x[:, 0], np.where(x[:, 0] > 0, 2, -4)])

    def outcomes(self, x, action, mean, random):
        chance = 0.6 if self.clean else np.where(x[:, 0] > 0, 0.9, 0.3)
        reward = mean + random.normal(size=len(x))
        return {"reward": np.where(random.random(len(x)) < chance, reward, np.nan)}


@dataclass(frozen=True)
class BlankIfBad(Coin):
    """Action 1 loses 0.1, and its worst outcomes are blank. In the twin, any row's may be."""

    share: float = 0.12
    columns: ClassVar = COIN | {"missing_reward": "skip"}

    def means(self, x):
        return np.array([0, -0.1])

    def outcomes(self, x, action, mean, random):
        noise, luck = random.normal(size=len(x)), random.random(len(x))
        bad = (action == 1) & (noise < np.quantile(noise, self.share))
        return {
            "reward": np.where(luck < self.share / 2 if self.clean else bad, np.nan, mean + noise)
        }


class Lifetimes(Coin):
    """Lifetimes of 12 and 16 months, followed for 24. The better arm is lost from view sooner."""

    @property
    def columns(self):
        return COIN if self.clean else COIN | {"censored": "left", "horizon": 24}

    def means(self, x):
        return np.array([12, 16]) * -np.expm1(-24 / np.array([12, 16]))

    def outcomes(self, x, action, mean, random):
        life = random.exponential(np.where(action, 16, 12))
        if self.clean:
            return {"reward": life.clip(max=24)}
        followed = random.exponential(np.where(action, 15, 60)).clip(max=24)
        return {"reward": np.minimum(life, followed), "left": followed < life}


class Visitors(Coin):
    """A test whose rows are counts by 12 segments, action and outcome. The twin repeats them."""

    @property
    def columns(self):
        return COIN if self.clean else COIN | {"count": "visitors"}

    @cached_property
    def panel(self):
        rates = np.linspace(0.05, 0.3, 12)[:, None] + [0, 0.0426]
        return Panel(pl.DataFrame({"segment": list("abcdefghijkl")}), rates, np.full((12, 2), 0.5))

    def log(self, seed, size):
        random, (rows, rates, *_) = np.random.default_rng([seed, 27]), self.panel
        segment, action = random.integers(12, size=size), random.integers(2, size=size)
        reward = 1 * (random.random(size) < rates[segment, action])
        rows = rows[segment].with_columns(action=action, reward=reward)
        return rows if self.clean else rows.group_by(pl.all()).len("visitors").sort(pl.all())


@dataclass(frozen=True)
class Leads(World):
    """Each week, close a lead for 6 or nurture it. Nurtured in all four weeks, it pays 10.

    Leads start over 8 weeks, and the old rule nurtures 80% of the time.
    """

    clean: bool = False
    columns: ClassVar = ROLES | {"propensity": "chance", "episode": "lead", "time": "week"}
    gamma = 1.0
    old, best = 6 + 4 * 0.8**4, 10.0

    def log(self, seed, size):
        random = np.random.default_rng([seed, 28])
        nurtured = random.random((size, 4)) < 0.8
        lead, step = np.nonzero(np.column_stack([np.ones(size), nurtured.cumprod(axis=1)[:, :3]]))
        action, week = nurtured[lead, step], random.integers(8, size=size)[lead] + step
        reward = np.where(action, 10 * (step == 3), 6 + 0.0)
        rows = pl.DataFrame({"lead": lead, "week": week, "stage": step, "action": 1 * action})
        rows = rows.with_columns(
            chance=np.where(action, 0.8, 0.2),
            reward=reward + (reward > 0) * random.normal(size=len(lead)),
        )
        return rows if self.clean else rows.filter(week < 8)

    def value(self, policy):
        return 10.0 if picks(policy, pl.DataFrame({"stage": range(4)})).all() else 6.0

    def closing(self):
        return Rule(lambda rows: np.zeros(len(rows), int))

"""Worlds in which an interval is apt to miss, or to be needlessly wide. Each has a milder twin."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
import polars as pl
from scipy.stats import binom, ttest_ind

from benchmarks.worlds import ROLES, OneStep, Panel, Rule, World, frame, picks

PANEL = 20_000


class TwoArms(OneStep):
    """Action 1 is taken with a known chance. `customers` gives rows, baselines and effects."""

    columns: ClassVar = ROLES | {"propensity": "chance"}

    def chance(self, rows):
        return np.full(len(rows), 0.5)

    def noise(self, treated, random):
        return random.normal(size=len(treated))

    def log(self, seed, size):
        rows, baseline, effect = self.customers(size, random := np.random.default_rng([seed, 26]))
        treated = random.random(size) < (chance := self.chance(rows))
        reward = baseline + effect * treated + self.noise(treated, random)
        chance = np.where(treated, chance, 1 - chance)
        return rows.with_columns(action=treated.astype(int), chance=chance, reward=reward)

    @cached_property
    def panel(self):
        rows, baseline, effect = self.customers(PANEL, np.random.default_rng([0, 27]))
        means = np.column_stack([baseline, baseline + effect])
        return Panel(rows, means, np.column_stack([1 - self.chance(rows), self.chance(rows)]))


@dataclass(frozen=True)
class Linear(TwoArms):
    """The reward is the sum of `slopes` columns, a constant effect and unit noise."""

    effect: float
    slopes: int = 9

    def customers(self, count, random):
        x = random.normal(size=(count, 10))
        return frame(x), x[:, : self.slopes].sum(axis=1), np.full(count, self.effect)

    def least_error(self, policy, size):
        """That of least squares, for half of the effect, which is what treating all adds."""
        return size**-0.5

    def plain_figures(self, rows):
        test = ttest_ind(*(rows.filter(action=arm)["reward"] for arm in (1, 0)))
        return {"better by a t-test": bool(test.statistic > 0 and test.pvalue < 0.05)}


@dataclass(frozen=True)
class Stores(TwoArms):
    """Each store has an effect of 3 or -3, which only its own rows can show."""

    count: int
    columns: ClassVar = TwoArms.columns | {"categorical": "store"}

    def customers(self, count, random):
        store = random.integers(self.count, size=count)
        return pl.DataFrame({"store": store}), np.zeros(count), np.where(store % 2, 3.0, -3.0)


@dataclass(frozen=True)
class Parity(TwoArms):
    """The effect has the sign of a product of columns. With three, a learner finds it by luck."""

    factors: int

    def customers(self, count, random):
        x = random.normal(size=(count, 12))
        return frame(x), np.zeros(count), 1.2 * np.sign(x[:, : self.factors].prod(axis=1))


@dataclass(frozen=True)
class Minors(TwoArms):
    """The effect is 1, but the youngest `share` were never treated."""

    share: float

    def customers(self, count, random):
        age = 18 + 50 * random.random(count)
        return pl.DataFrame({"age": age}), np.zeros(count), np.ones(count)

    def chance(self, rows):
        return np.where(rows["age"].to_numpy() < 18 + 50 * self.share, 0, 0.5)


@dataclass(frozen=True)
class EqualMeans(TwoArms):
    """Both arms have the same mean, but the untreated one has this `tail`."""

    tail: str

    def customers(self, count, random):
        return frame(random.normal(size=(count, 2))), np.zeros(count), np.zeros(count)

    def noise(self, treated, random):
        size = len(treated)
        skewed = {
            "lognormal": random.lognormal(0, 2, size) - np.exp(2),
            "pareto": random.pareto(1.5, size) - 2,
            "exponential": random.exponential(size=size) - 1,
        }
        return np.where(treated, random.normal(size=size), skewed[self.tail])


@dataclass(frozen=True)
class Teaser(World):
    """A teaser in the first of 36 months pays 10 at once, and has its `cost` in the last."""

    cost: float
    columns: ClassVar = ROLES | {"episode": "id", "propensity": "chance", "available": "open"}
    settings: ClassVar = {"gamma": None}  # so that the default discount is what is measured
    gamma = None

    def log(self, seed, size):
        random, month = np.random.default_rng(seed), np.tile(np.arange(36), size)
        teased = np.repeat(random.integers(2, size=size), 36)
        reward = teased * (10 * (month == 0) - self.cost * (month == 35))
        rows = {"id": np.repeat(np.arange(size), 36), "month": month}
        rows |= {"teased": teased * (month > 0), "action": teased * (month == 0)}
        rows |= {"open": np.where(month, "[0]", "[0, 1]"), "chance": np.where(month, 1, 0.5)}
        return pl.DataFrame(rows | {"reward": reward + 0.3 * random.normal(size=len(month))})

    def value(self, policy):
        start = pl.DataFrame({"month": [0], "teased": [0], "open": ["[0, 1]"]})
        return float(picks(policy, start)[0] * (10 - self.cost))

    @property
    def old(self):
        return (10 - self.cost) / 2

    @property
    def best(self):
        return max(10 - self.cost, 0)

    def good(self):
        return Rule(lambda rows: (rows["month"].to_numpy() == 0).astype(int))


@dataclass(frozen=True)
class Harmful(TwoArms):
    """Treating pays where x0 is high, but brings complaints, which have a limit."""

    most: float

    @property
    def settings(self):
        return {"limits": [{"of": "complained", "at_most": self.most}]}

    def customers(self, count, random):
        x = random.normal(size=(count, 4))
        return frame(x), x[:, 2], 0.5 + 0.5 * x[:, 0]

    def log(self, seed, size):
        rows, random = super().log(seed, size), np.random.default_rng([seed, 28])
        chance = rows["action"].to_numpy() * np.where(rows["x1"].to_numpy() > 0, 0.15, 0.05)
        return rows.with_columns(complained=(random.random(size) < chance).astype(int))

    @property
    def columns(self):
        return TwoArms.columns | {"metrics": "complained"}


@dataclass(frozen=True)
class Detours(World):
    """Four steps. The old rule `strays` seldom; once or twice pays 0.5, and more often costs 3.

    A row tells how often its episode has strayed. The policy to judge always strays.
    """

    strays: float
    columns: ClassVar = ROLES | {"episode": "id", "propensity": "chance"}
    gamma, best = 1.0, 0.5

    def log(self, seed, size):
        strayed = (random := np.random.default_rng(seed)).random((size, 4)) < self.strays
        times = strayed.cumsum(axis=1)
        reward = random.normal(0, 0.3, (size, 4))
        reward[:, -1] += np.select([times[:, -1] > 2, times[:, -1] > 0], [-3, 0.5])
        rows = {"id": np.repeat(np.arange(size), 4), "before": (times - strayed).ravel()}
        rows |= {"action": strayed.ravel().astype(int), "reward": reward.ravel()}
        return pl.DataFrame(rows).with_columns(
            chance=np.where(strayed.ravel(), self.strays, 1 - self.strays)
        )

    @property
    def old(self):
        never, often = binom.pmf(0, 4, self.strays), binom.sf(2, 4, self.strays)
        return 0.5 * (1 - never - often) - 3 * often

    def value(self, policy):
        times = 0
        for _ in range(4):
            times += picks(policy, pl.DataFrame({"before": [times]}))[0]
        return -3.0 if times > 2 else 0.5 * (times > 0)

"""Small worlds, each hard in its own way, on which to check that defaults carry over."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
import polars as pl
from scipy import stats
from scipy.special import expit, softmax

from benchmarks.worlds import ROLES, OneStep, Panel, World, chances, frame, picks


@dataclass(frozen=True)
class Small(World):
    """`step` gives the expected reward, the drawn one, the next state and the chance to go on."""

    width: int = 8
    actions: int = 4
    horizon: int = 1
    logged_chances: bool = True

    def start(self, count, random):
        return random.normal(size=(count, self.width))

    def rule(self, x):
        return np.full((len(x), self.actions), 1 / self.actions)

    def step(self, x, action, random):
        mean = self.means(x)[np.arange(len(x)), action]
        return mean, mean + random.normal(size=len(x)), x, 0

    def ideal(self, x):
        """The optimum, or where episodes have several steps, a good rule that knows the world."""
        return np.eye(self.actions)[self.means(x).argmax(axis=1)]

    def play(self, rule, episodes, seed):
        """Every episode draws at every step, so that two rules meet the same luck."""
        random = np.random.default_rng(seed)
        x, alive = self.start(episodes, random), np.ones(episodes, bool)
        for step in range(self.horizon):
            usual = np.ones((episodes, self.actions))
            usual[alive] = rule(x[alive])
            action = (usual.cumsum(axis=1) > random.random((episodes, 1))).argmax(axis=1)
            mean, reward, after, going = self.step(x, action, random)
            ids = np.flatnonzero(alive)
            yield step, ids, x[ids], action[ids], usual[ids, action[ids]], mean[ids], reward[ids]
            x, alive = after, alive & (random.random(episodes) < going)
            if not alive.any():
                return

    def log(self, seed, size):
        steps = [
            frame(x).with_columns(id=ids, action=action, chance=chance, reward=reward)
            for _, ids, x, action, chance, _, reward in self.play(self.rule, size, seed)
        ]
        rows = pl.concat(steps).sort("id", maintain_order=True)
        return rows if self.logged_chances else rows.drop("chance")

    @property
    def columns(self):
        return ROLES | {"episode": "id"} | ({"propensity": "chance"} if self.logged_chances else {})

    def earned(self, rule):
        episodes = 4000 if self.horizon < 10 else 500
        steps = self.play(rule, episodes, seed=10**6)
        return float(sum(self.gamma**step * mean.sum() for step, *_, mean, _ in steps) / episodes)

    def value(self, policy):
        return self.earned(lambda x: chances(policy, frame(x), range(self.actions)))

    @cached_property
    def old(self):
        return self.earned(self.rule)

    @cached_property
    def best(self):
        return self.earned(self.ideal)


class Steps(Small):
    """Thresholds and an interaction, on top of an effect that no action changes."""

    def means(self, x):
        effects = [
            0 * x[:, 0],
            np.where(x[:, 0] > 0.5, 0.8, -0.4),
            np.where((x[:, 1] > 0) & (x[:, 2] < 0), 0.9, -0.3),
            np.where(np.abs(x[:, 3]) < 0.5, 0.5, -0.5),
        ]
        return np.column_stack(effects) + (np.sin(2 * x[:, 4]) + x[:, 0])[:, None]


class Smooth(Small):
    def means(self, x):
        effects = [0 * x[:, 0], 0.4 * x[:, 0], 0.3 * (x[:, 1] - x[:, 2]), 0.4 * x[:, 0] * x[:, 1]]
        return np.column_stack(effects) + x[:, 3:4]


class Rare(Small):
    """About one decision in thirty pays."""

    def means(self, x):
        effects = [0 * x[:, 0], 0.2 + 0.5 * x[:, 0], 0.7 * (x[:, 1] > 0) - 0.2, -0.3 + 0 * x[:, 0]]
        return expit(np.column_stack(effects) - 3.7 + 0.5 * x[:, 2:3])

    def step(self, x, action, random):
        mean = self.means(x)[np.arange(len(x)), action]
        return mean, 1.0 * (random.random(len(x)) < mean), x, 0


@dataclass(frozen=True)
class Narrow(Small):
    """The old rule is fair and seldom strays. Far from its habits, actions do harm."""

    straying: float = 0.08

    def means(self, x):
        harm = 3 * np.maximum(np.abs(x[:, :1] - [-1.5, -0.5, 0.5, 1.5]) - 1.5, 0)
        return 0.5 * x[:, 1:2] * [1, -1, 1, -1] + 0.6 * x[:, :1] * [-1, 1, -1, 1] - harm

    def rule(self, x):
        usual = np.eye(4)[np.digitize(x[:, 0], [-1, 0, 1])]
        return (1 - self.straying) * usual + self.straying / 4


class Offers(Small):
    """Discounts keep subscribers now and spoil them later. Half of the columns are noise."""

    def start(self, count, random):
        x = random.normal(size=(count, self.width))
        x[:, 2], x[:, 3] = 0, 0  # the discounts so far, and the month
        return x

    def effects(self, x):
        mood, thrift, spoiled = x[:, 0], x[:, 1], x[:, 2]
        pull = [0 * mood, 0.5 + 0.5 * thrift, 1 + thrift, 1.2 * (mood < 0), -0.9 + 0.6 * mood]
        stay = expit((1.2 + 0.8 * mood - 0.4 * spoiled)[:, None] + np.column_stack(pull))
        return stay * [20, 17, 13, 20, 28] - [0, 0, 0, 3, 0], stay

    def step(self, x, action, random):
        mean, stay = (each[np.arange(len(x)), action] for each in self.effects(x))
        stays, cost, after = random.random(len(x)) < stay, 3 * (action == 3), x.copy()
        after[:, 0] = 0.8 * x[:, 0] + 0.4 * (action == 3) + 0.3 * random.normal(size=len(x))
        after[:, 2] += np.isin(action, (1, 2))
        after[:, 3] += 1
        return mean, stays * (mean + cost) / stay - cost, after, stays

    def rule(self, x):
        return softmax(np.array([1, 0.3, 0, 0, 0]) + 0.5 * x[:, :1] * [0, -1, -1, 0, 1], axis=1)

    def ideal(self, x):
        mean, stay = self.effects(x)
        future = 12 * (5 - x[:, 3:4]) * (1 + np.array([0, -0.12, -0.12, 0.1, 0]))
        return np.eye(5)[(mean + stay * future).argmax(axis=1)]


class Delayed(Small):
    """A walk that pays only at the far end, with a small lure the other way."""

    def start(self, count, random):
        x = random.normal(size=(count, self.width))
        x[:, 0] = random.uniform(0, 6, count)
        return x

    def step(self, x, action, random):
        after = random.normal(size=x.shape)
        after[:, 0] = np.maximum(x[:, 0] + np.array([-1, 0, 1])[action] + 0.2 * after[:, 0], 0)
        there = after[:, 0] > 10
        reward = 10.0 * there + 0.1 * (action == 0)
        return reward, reward, after, 0.95 * ~there

    def ideal(self, x):
        return np.tile([0.0, 0, 1], (len(x), 1))


class Regulars(Smooth):
    """Long histories in which an action pays at once, and changes nothing later."""

    def step(self, x, action, random):
        mean, reward, *_ = super().step(x, action, random)
        return 2 + mean, 2 + reward, random.normal(size=x.shape), 0.97


class Null(Small):
    """Actions change nothing."""

    def means(self, x):
        return np.repeat(x[:, :1] + x[:, 1:2] ** 2, self.actions, axis=1)

    def rule(self, x):
        return softmax(0.5 * x[:, : self.actions], axis=1)


class Tree(OneStep):
    """The best of three actions follows a random tree. It gains 1, beside noise of 2."""

    columns: ClassVar = ROLES | {"propensity": 1 / 3}

    def __init__(self, seed, depth, width=10):
        random, self.depth, self.width = np.random.default_rng(seed), depth, width
        self.asked = random.choice(width, 2**depth, replace=False)
        self.cuts = random.normal(0, 0.4, 2**depth)
        self.leaves = np.concatenate([random.permutation(3)[:2] for _ in range(2 ** (depth - 1))])
        self.panel = self.customers(20_000, random)

    def customers(self, count, random):
        x, node = random.normal(size=(count, self.width)), np.ones(count, int)
        for _ in range(self.depth):
            node = 2 * node + (x[np.arange(count), self.asked[node]] > self.cuts[node])
        means = np.eye(3)[self.leaves[node - 2**self.depth]] + 2 * np.sin(x[:, :1]) + x[:, 1:2]
        return Panel(frame(x), means, np.full(3, 1 / 3))

    def log(self, seed, size):
        random = np.random.default_rng([seed, 1])
        people, action = self.customers(size, random), random.integers(3, size=size)
        reward = people.means[np.arange(size), action] + random.normal(0, 2, size)
        return people.rows.with_columns(action=action, reward=reward)

    def figures(self, policy, value):
        rules = getattr(getattr(policy, "manifest", None), "rules", None)
        right = rules and len(list(rules.leaves())) == 2**self.depth
        return super().figures(policy, value) | {"has the true number of leaves": right}


@dataclass(frozen=True)
class Prices(World):
    """One price for each customer. The optimum keeps within the old rule's middle 99.8%."""

    columns: ClassVar = ROLES | {"propensity": "density", "continuous": True}
    width: int = 4
    noise: ClassVar = None  # a deviation; without it, a sale pays the price or nothing

    def rule(self, x):
        """A SciPy distribution of the price. Here and in `worth`, x[0] is the first column."""
        raise NotImplementedError

    def worth(self, x, price):
        """The mean reward."""
        raise NotImplementedError

    def log(self, seed, size):
        random = np.random.default_rng(seed)
        x = random.uniform(-1.7, 1.7, (size, self.width)).T
        price = self.rule(x).rvs(size, random_state=random)
        profit = self.worth(x, price)
        if self.noise is None:
            profit = price * (random.random(size) < profit / price)
        else:
            profit = profit + self.noise * random.normal(size=size)
        return frame(x.T).with_columns(action=price, density=self.rule(x).pdf(price), reward=profit)

    @cached_property
    def x(self):
        return np.random.default_rng([0, 1]).uniform(-1.7, 1.7, (20_000, self.width)).T

    def value(self, policy):
        return float(self.worth(self.x, picks(policy, frame(self.x.T))).mean())

    @cached_property
    def old(self):
        prices = self.rule(self.x).ppf((np.arange(200)[:, None] + 0.5) / 200)
        return float(self.worth(self.x, prices).mean())

    @cached_property
    def best(self):
        prices = np.linspace(*self.rule(self.x).ppf([[0.001], [0.999]]), 200)
        return float(self.worth(self.x, prices).max(axis=0).mean())


class GentleDemand(Prices):
    """The old rule leans the wrong way, and demand falls gently."""

    def rule(self, x):
        return stats.truncnorm(-2.5, 2.5, 24 + 3 * x[0], 6)

    def worth(self, x, price):
        return price * expit((22 - 3 * x[0] + 5 * x[1] - price) / 4)


class SteepDemand(Prices):
    def rule(self, x):
        return stats.truncnorm(-2.5, 2.5, 30 + 4 * x[0], 6)

    def worth(self, x, price):
        return price * expit(32 + 4 * x[0] + 3 * x[1] * x[2] - price)


class LinearDemand(Prices):
    def rule(self, x):
        return stats.uniform(8 + 3 * x[0], 30)

    def worth(self, x, price):
        return price * np.clip(1 - price / (38 + 8 * x[0] + 8 * x[1]), 0, 1)


class NarrowPrices(Prices):
    """The old rule's noise is small beside its dependence on the customer."""

    noise = 4

    def rule(self, x):
        return stats.norm(60 + 15 * x[0] + 8 * np.sin(2 * x[1]), 2)

    def worth(self, x, price):
        return 20 * x[0] - (price - 61 - 15 * x[0] - 8 * np.sin(2 * x[1]) - 1.2 * x[2]) ** 2 / 3


class EdgePrices(Prices):
    """The best price lies beyond the band that was tried, and little noise hides a bias."""

    noise = 0.5

    def rule(self, x):
        return stats.uniform(15 + 4 * x[0], 8)

    def worth(self, x, price):
        return 5 * x[0] - (price - 19 - 4 * x[0] - 9 * np.sign(x[1])) ** 2 / 10

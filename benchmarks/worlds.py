"""Small worlds, each hard in its own way, on which to check that defaults carry over."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy.special import expit, softmax

GAMMA = 0.99
COLUMNS = {"episode": "id", "action": "action", "reward": "reward"}


@dataclass(frozen=True)
class World:
    """`step` gives the expected reward, the drawn one, the next state and the chance to go on."""

    episodes: int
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

    def best(self, x):
        """The optimum, or where episodes have several steps, a good rule that knows the world."""
        return np.eye(self.actions)[self.means(x).argmax(axis=1)]

    def play(self, rule, episodes, seed):
        """Every episode draws at every step, so that two rules meet the same luck."""
        random = np.random.default_rng(seed)
        x, alive = self.start(episodes, random), np.ones(episodes, bool)
        for step in range(self.horizon):
            chances = np.ones((episodes, self.actions))
            chances[alive] = rule(x[alive])
            action = (chances.cumsum(axis=1) > random.random((episodes, 1))).argmax(axis=1)
            mean, reward, after, going = self.step(x, action, random)
            ids = np.flatnonzero(alive)
            yield step, ids, x[ids], action[ids], chances[ids, action[ids]], mean[ids], reward[ids]
            x, alive = after, alive & (random.random(episodes) < going)
            if not alive.any():
                return

    def simulate(self, seed):
        steps = [
            frame(x).with_columns(id=ids, action=action, chance=chance, reward=reward)
            for _, ids, x, action, chance, _, reward in self.play(self.rule, self.episodes, seed)
        ]
        rows = pl.concat(steps).sort("id", maintain_order=True)
        return rows if self.logged_chances else rows.drop("chance")

    @property
    def columns(self):
        return COLUMNS | ({"propensity": "chance"} if self.logged_chances else {})

    def value(self, rule):
        episodes = 4000 if self.horizon < 10 else 500
        steps = self.play(rule, episodes, seed=10**6)
        return sum(GAMMA**step * mean.sum() for step, *_, mean, _ in steps) / episodes

    def gain(self, rule):
        logged = self.value(self.rule)
        return (self.value(rule) - logged) / (self.value(self.best) - logged)

    def rule_of(self, policy):
        def rule(x):
            chances, everything = np.zeros((len(x), self.actions)), len(policy.labels)
            chances[:, policy.labels] = policy.probabilities(
                frame(x), np.ones((len(x), everything), bool)
            )
            return chances

        return rule


def frame(x):
    return pl.DataFrame({f"x{index}": column for index, column in enumerate(x.T)})


class Steps(World):
    """Thresholds and an interaction, on top of an effect that no action changes."""

    def means(self, x):
        effects = [
            0 * x[:, 0],
            np.where(x[:, 0] > 0.5, 0.8, -0.4),
            np.where((x[:, 1] > 0) & (x[:, 2] < 0), 0.9, -0.3),
            np.where(np.abs(x[:, 3]) < 0.5, 0.5, -0.5),
        ]
        return np.column_stack(effects) + (np.sin(2 * x[:, 4]) + x[:, 0])[:, None]


class Smooth(World):
    def means(self, x):
        effects = [0 * x[:, 0], 0.4 * x[:, 0], 0.3 * (x[:, 1] - x[:, 2]), 0.4 * x[:, 0] * x[:, 1]]
        return np.column_stack(effects) + x[:, 3:4]


class Rare(World):
    """About one decision in thirty pays."""

    def means(self, x):
        effects = [0 * x[:, 0], 0.2 + 0.5 * x[:, 0], 0.7 * (x[:, 1] > 0) - 0.2, -0.3 + 0 * x[:, 0]]
        return expit(np.column_stack(effects) - 3.7 + 0.5 * x[:, 2:3])

    def step(self, x, action, random):
        mean = self.means(x)[np.arange(len(x)), action]
        return mean, 1.0 * (random.random(len(x)) < mean), x, 0


@dataclass(frozen=True)
class Narrow(World):
    """The old rule is fair and seldom strays. Far from its habits, actions do harm."""

    straying: float = 0.08

    def means(self, x):
        harm = 3 * np.maximum(np.abs(x[:, :1] - [-1.5, -0.5, 0.5, 1.5]) - 1.5, 0)
        return 0.5 * x[:, 1:2] * [1, -1, 1, -1] + 0.6 * x[:, :1] * [-1, 1, -1, 1] - harm

    def rule(self, x):
        usual = np.eye(4)[np.digitize(x[:, 0], [-1, 0, 1])]
        return (1 - self.straying) * usual + self.straying / 4


class Offers(World):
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

    def best(self, x):
        mean, stay = self.effects(x)
        future = 12 * (5 - x[:, 3:4]) * (1 + np.array([0, -0.12, -0.12, 0.1, 0]))
        return np.eye(5)[(mean + stay * future).argmax(axis=1)]


class Delayed(World):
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

    def best(self, x):
        return np.tile([0.0, 0, 1], (len(x), 1))


class Regulars(Smooth):
    """Long histories in which an action pays at once, and changes nothing later."""

    def step(self, x, action, random):
        mean, reward, *_ = super().step(x, action, random)
        return 2 + mean, 2 + reward, random.normal(size=x.shape), 0.97


class Null(World):
    """Actions change nothing."""

    def means(self, x):
        return np.repeat(x[:, :1] + x[:, 1:2] ** 2, self.actions, axis=1)

    def rule(self, x):
        return softmax(0.5 * x[:, : self.actions], axis=1)


WORLDS = {
    "thresholds": Steps(4000),
    "smooth effects": Smooth(4000),
    "60 noise columns": Smooth(4000, width=64),
    "rare rewards": Rare(20_000),
    "narrow logging": Narrow(5000),
    "a rule that never varied": Narrow(5000, straying=0, logged_chances=False),
    "offers": Offers(5000, actions=5, horizon=6),
    "regular customers": Regulars(250, horizon=100),
    "delayed reward, no propensities": Delayed(600, 4, 3, 200, logged_chances=False),
}

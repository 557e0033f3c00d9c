"""One-step benchmarks that are written from their papers, which the manual's scoreboard cites."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import ClassVar

import numpy as np
import polars as pl
from scipy.special import expit
from scipy.stats import truncnorm

from benchmarks.processes import Worker, environment
from benchmarks.worlds import ROLES, OneStep, Panel, World, frame, picks

PANEL, PANEL_SEED = 10_000, 10**9
SEGMENTS = "abcefg cf acdeg acdfg bcdf abdfg abdefg acf abcdefg abcdfg"  # lit, for each digit


@cache
def digits():
    """Alpaydin and Kaynak's handwritten digits, as scikit-learn ships them."""
    with Worker(environment("econml"), one_thread=True) as worker:
        x, label = worker.call("benchmarks.peer_models:digits")
    x = np.array(x)
    return frame(x[:, x.std(axis=0) > 0]).with_columns(pl.Series("class", label))


def waveform(rows=10_000):
    """Breiman and others (1984): each class mixes two of three triangular waves, under noise."""
    random = np.random.default_rng(0)
    waves = np.maximum(6 - np.abs(np.arange(1, 22) - np.array([[7], [15], [11]])), 0)
    label, share = random.integers(3, size=rows), random.random((rows, 1))
    first, second = waves[np.array([[0, 1], [0, 2], [1, 2]])[label].T]
    x = share * first + (1 - share) * second + random.normal(size=first.shape)
    return frame(x).with_columns(pl.Series("class", label))


def led(rows=10_000):
    """Breiman and others (1984): seven lights that each fail one time in ten, and 17 idle ones."""
    random = np.random.default_rng(0)
    lit = np.array([[light in digit for light in "abcdefg"] for digit in SEGMENTS.split()])
    label = random.integers(10, size=rows)
    x = np.hstack([lit[label] ^ (random.random((rows, 7)) < 0.1), random.random((rows, 17)) < 0.5])
    return frame(x.astype(float)).with_columns(pl.Series("class", label))


@dataclass(frozen=True)
class Setup(OneStep):
    """Nie and Wager's (2021) setups A, B and D, in twelve columns and under unit noise.

    The treatment has a `cost`, so that it suits only some rows.
    """

    name: str
    cost: float
    columns: ClassVar = ROLES

    def drawn(self, size, random):
        """The rows, the means of both arms, and the chance of the treatment."""
        x = random.random((size, 12)) if self.name == "A" else random.normal(size=(size, 12))
        a, b, c, d, e = x.T[:5]
        if self.name == "A":
            wave = np.sin(np.pi * a * b)
            level, effect = wave + 2 * (c - 0.5) ** 2 + d + e / 2, (a + b) / 2
            chance = wave.clip(0.1, 0.9)
        elif self.name == "B":
            level = np.maximum(a + b, c).clip(0) + (d + e).clip(0)
            effect, chance = a + np.logaddexp(0, b), np.full(size, 0.5)
        else:
            first, second = (a + b + c).clip(0), (d + e).clip(0)
            level, effect = (first + second) / 2, first - second
            chance = 1 / (1 + np.exp(-a) + np.exp(-b))
        return x, level[:, None] + np.outer(effect - self.cost, [-0.5, 0.5]), chance

    @cached_property
    def panel(self):
        x, means, chance = self.drawn(PANEL, np.random.default_rng(PANEL_SEED))
        return Panel(frame(x), means, np.column_stack([1 - chance, chance]))

    def log(self, seed, size):
        x, means, chance = self.drawn(size, random := np.random.default_rng(seed))
        action = (random.random(size) < chance).astype(int)
        reward = means[np.arange(size), action] + random.normal(size=size)
        return frame(x).with_columns(action=action, reward=reward)


@dataclass(frozen=True)
class DoseCurve(World):
    """`given` draws rows and their doses, and `response` is the mean reward of a dose."""

    given: Callable
    response: Callable
    most: float  # of a dose, whose least is 0
    noise: float
    columns: ClassVar = ROLES | {"continuous": True}

    def log(self, seed, size):
        x, dose = self.given(size, random := np.random.default_rng(seed))
        reward = random.normal(self.response(x.T, dose), self.noise)
        return frame(x).with_columns(action=dose, reward=reward)

    @cached_property
    def panel(self):
        return self.given(PANEL, np.random.default_rng(PANEL_SEED))

    def earned(self, dose):
        return self.response(self.panel[0].T, dose)

    def value(self, policy):
        return float(self.earned(picks(policy, frame(self.panel[0]))).mean())

    @cached_property
    def old(self):
        return float(self.earned(self.panel[1]).mean())

    @cached_property
    def best(self):
        return float(self.earned(np.linspace(0, self.most, 401)[:, None]).max(axis=0).mean())


def _trial(size, random):
    return random.uniform(-1, 1, (size, 30)), random.uniform(0, 2, size)


def _parabola(x, dose):
    return 8 + 4 * x[0] - 2 * x[1] - 2 * x[2] - 25 * (1 + (x[0] + x[1]) / 2 - dose) ** 2


def _ideal(x):
    return 0.6 * (np.abs(x[0]) > 0.5) + x[3] ** 2 + np.log1p(np.abs(x[6])) / 2


def _near_ideal(size, random):
    ideal = _ideal((x := random.uniform(-1, 1, (size, 10))).T)
    return x, truncnorm.rvs(-2 * ideal, 2 * (2 - ideal), ideal, 0.5, random_state=random)


def _peak(x, dose):
    level = 8 + 4 * np.cos(2 * np.pi * x[1]) - 2 * x[3] - 8 * x[4] ** 3
    return level - 15 * np.abs(_ideal(x) - dose)


def _confounded(size, random):
    a, _, c, d, e, _ = x = random.random((6, size))
    lean = (10 * np.sin(x[:3].max(axis=0)) + x[2:5].max(axis=0) ** 3) / (1 + (a + e) ** 2)
    lean += np.sin(c / 2) * (1 + np.exp(d - c / 2)) + c**2 + 2 * np.sin(d) + 2 * e - 6.5
    return x.T, expit(random.normal(lean, 0.5))


def _wave(x, dose):
    height = 4 * np.maximum(x[0], x[5]) ** 3 / (1 + 2 * x[2] ** 2) * np.sin(x[3])
    return np.cos(2 * np.pi * (dose - 0.5)) * (dose**2 + height)


# Chen, Zeng and Kosorok's (2016) first and fourth scenarios, and Nie and others' (2021) simulation.
PARABOLA, PEAK = DoseCurve(_trial, _parabola, 2, 1), DoseCurve(_near_ideal, _peak, 2, 1)
WAVE = DoseCurve(_confounded, _wave, 1, 0.5)

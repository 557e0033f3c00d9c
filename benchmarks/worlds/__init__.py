"""The protocol of a world, and what its implementations share.

Worlds ask a policy for nothing but `predict`, so the same world scores any commit and any peer.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from types import MappingProxyType
from typing import NamedTuple, Protocol

import numpy as np
import polars as pl

ROLES = {"action": "action", "reward": "reward"}
ROUNDING = 1e-9
DRAWS = 50  # of a random policy, for each row whose chances are needed


class World(Protocol):
    """A source of logs in which the true value of any policy is known.

    A value is the mean discounted return of an episode.
    """

    columns: dict  # keywords of `read_log`
    old: float  # the value of the rule that makes the logs
    best: float  # the value of the optimum
    gamma: float = 0.99
    settings: dict = MappingProxyType({})  # keywords of `train` that the task needs, such as costs

    def log(self, seed: int, size: int) -> pl.DataFrame:
        """About `size` episodes of the old rule."""

    def value(self, policy) -> float:
        """Of anything with `predict`, which gives each row's `action` and `probability`."""

    def figures(self, policy, value: float) -> dict:
        """What is shown of a policy with this value. A gain runs from `old` (0) to `best` (1)."""
        return {"gain": share(value, self.old, self.best)}

    def least_error(self, policy, size: int) -> float | None:
        """The standard error of an efficient estimate of the policy's lift, if that is known."""
        return None

    def plain_figures(self, rows: pl.DataFrame) -> dict:
        """What a textbook method says of a log, to set beside the verdict."""
        return {}


def share(value, zero, one):
    """None where there is nothing to gain."""
    return float((value - zero) / (one - zero)) if one - zero > ROUNDING else None


class Rule(NamedTuple):
    """A policy that is a function from a frame of rows to their actions."""

    choose: Callable

    def predict(self, rows):
        return pl.DataFrame({"action": self.choose(rows)}).with_columns(probability=1.0)


def always(action):
    return Rule(lambda rows: np.full(len(rows), action))


def picks(policy, rows):
    return policy.predict(rows)["action"].to_numpy()


def chances(policy, rows, labels):
    """[row, label]. Those of a random policy are the frequencies of its draws."""
    answers = policy.predict(rows)
    if answers["probability"].min() < 1 - 1e-6:
        answers = policy.predict(pl.concat([rows] * DRAWS))
    places = answers["action"].replace_strict(list(labels), range(len(labels)))
    return np.eye(len(labels))[places.to_numpy()].reshape(-1, len(rows), len(labels)).mean(axis=0)


def drawn(probabilities, random):
    """One index for each row."""
    totals = probabilities.cumsum(axis=1)
    return (totals > random.random((len(totals), 1)) * totals[:, -1:]).argmax(axis=1)


def frame(x):
    return pl.DataFrame(x, [f"x{index}" for index in range(x.shape[1])], orient="row")


class Panel(NamedTuple):
    """Fresh rows, enough to leave an error far below any interval."""

    rows: pl.DataFrame
    means: np.ndarray  # of the reward, as [row, action]
    usual: np.ndarray  # the old rule's probabilities
    labels: Sequence | None = None  # by default, actions count from 0


class OneStep(World):
    """A world of single decisions among a few actions, whose values come from its `panel`."""

    panel: Panel

    def value(self, policy):
        rows, means, _, labels = self.panel
        taken = chances(policy, rows, labels or range(means.shape[1]))
        return float((taken * means).sum(axis=1).mean())

    @cached_property
    def old(self):
        return float((self.panel.usual * self.panel.means).sum(axis=1).mean())

    @cached_property
    def best(self):
        return float(self.panel.means.max(axis=1).mean())

    def figures(self, policy, value):
        single = share(value, self.panel.means.mean(axis=0).max(), self.best)
        return super().figures(policy, value) | {"gain over one action": single}

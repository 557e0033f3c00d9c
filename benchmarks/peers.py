"""A peer as a policy with `predict`. Its model is fitted and kept in the peer's own environment."""

import atexit
from contextlib import ExitStack
from functools import cache

import numpy as np
import polars as pl

from benchmarks.peer_models import PEERS, Arrays
from benchmarks.processes import Worker, clocked, environment

NOT_FEATURES = ("action", "reward", "propensity", "episode", "time", "terminal", "available")
NOT_FEATURES += ("unit", "weight", "ignore")
AMOUNTS = 50  # that a peer chooses among, where the action is a number


def fit(name, world, rows):
    """The peer's policy for this log, and the CPU seconds that fitting it took."""
    coding = Coding(rows, world.columns)
    if name == "one-action":
        return clocked(lambda: one_action(world, coding))
    if name not in PEERS:
        raise LookupError(f'No peer is called "{name}". Use one-action, {", ".join(PEERS)}.')
    worker = worker_in(PEERS[name][0])
    seconds = worker.call("benchmarks.peer_models:fit", name, coding.arrays(rows, world.gamma))
    return Greedy(coding, lambda x: worker.call("benchmarks.peer_models:scores", x)), seconds


def one_action(world, coding):
    """The best single action, picked with hindsight by its true value."""
    each = np.eye(len(coding.labels))
    policies = (Greedy(coding, lambda x, own=own: np.tile(own, (len(x), 1))) for own in each)
    return max(policies, key=world.value)


@cache
def worker_in(name):
    """It stays for later jobs, since a peer's imports take longer than most fits."""
    atexit.register((stack := ExitStack()).close)
    return stack.enter_context(Worker(environment(name), one_thread=True))


class Coding:
    """Rows as a plain user would give them: scaled numbers, means for gaps, and a flag a label."""

    def __init__(self, rows, columns):
        self.columns, action = columns, rows[columns["action"]]
        self.labels = action.unique().sort().to_numpy()
        if columns.get("continuous"):
            self.labels = np.linspace(*np.quantile(action, [0.01, 0.99]), AMOUNTS)
        named = {columns.get(role) for role in NOT_FEATURES}
        self.inputs = []
        for cells in (each for each in rows if each.name not in named):
            if cells.dtype == pl.String:
                labels = cells.drop_nulls().unique().sort()
                self.inputs += [(pl.col(cells.name) == each).cast(float) for each in labels]
            else:
                centre, spread = cells.mean(), cells.cast(float).std() or 1
                self.inputs.append((pl.col(cells.name).cast(float) - centre) / spread)

    def x(self, rows):
        inputs = (each.fill_null(0).alias(str(at)) for at, each in enumerate(self.inputs))
        return rows.select(inputs).to_numpy().astype(np.float32)

    def available(self, rows):
        if not (column := self.columns.get("available")):
            return np.ones((len(rows), len(self.labels)), bool)
        listed = rows[column].str.split("|")
        return np.column_stack([listed.list.contains(str(label)) for label in self.labels])

    def arrays(self, rows, gamma):
        """Each episode's rows must be together and in order."""
        action, last = rows[self.columns["action"]].to_numpy(), np.ones(len(rows), bool)
        if episode := self.columns.get("episode"):
            last[:-1] = np.diff(rows[episode].to_numpy()) != 0
        amounts = self.labels if self.columns.get("continuous") else None
        action = np.searchsorted(self.labels, action) if amounts is None else action
        reward = rows[self.columns["reward"]].to_numpy()
        return Arrays(self.x(rows), action, reward, last, self.available(rows), gamma, amounts)


class Greedy:
    """Takes the available action with the highest score."""

    def __init__(self, coding, scores):
        self.coding, self.scores = coding, scores

    def predict(self, rows, drifting=None):
        scores = np.where(self.coding.available(rows), self.scores(self.coding.x(rows)), -np.inf)
        chosen = self.coding.labels[scores.argmax(axis=1)]
        return pl.DataFrame({"action": chosen.tolist()}).with_columns(probability=1.0)

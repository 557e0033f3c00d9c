"""A log's decisions as the shared models see them: the row, its history, and a fold."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from nextbest.arrays import Flags, Floats, Indices, Matrix
from nextbest.data.dates import day_length
from nextbest.data.history import windows
from nextbest.data.kinds import Kind
from nextbest.data.layout import ACTION, EPISODE, REWARD, STEP, TIME, UNIT, WEIGHT
from nextbest.data.log import Log, episode_uniform, unit_uniform
from nextbest.models.crossfit import FOLDS
from nextbest.models.returns import returns_to_go
from nextbest.parallel import cached_property
from nextbest.policy.features.encoder import fit_encoder

MOST_CODES = 250  # of a column with many labels; the rarer ones share a code
_FOLD, _GROUP, _ROW = 11, 12, 13  # name independent streams of random numbers


@dataclass(frozen=True)
class Decisions:
    """Whole episodes in order, without the rows that are only a state."""

    rows: pl.DataFrame
    state: Matrix
    categorical: tuple[int, ...] = ()  # the columns of `state` that hold codes
    seed: int = 0
    markov: bool = False  # whether the state needs no history, and so holds none

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def reward(self) -> Floats:
        return self.rows[REWARD].to_numpy()

    @cached_property
    def weight(self) -> Floats:
        """Each row's sampling weight. An episode is sampled whole, so its rows share their mean."""
        if WEIGHT not in self.rows.columns:
            return np.ones(len(self))
        own = self.rows[WEIGHT].to_numpy()
        return np.asarray(
            (np.bincount(self.episode, own) / np.bincount(self.episode))[self.episode]
        )

    @cached_property
    def relative_weight(self) -> Floats:
        """Weights for fitting. They add up to Kish's effective sample size, so that uneven weights
        do not pass for more evidence.
        """
        return np.asarray(self.weight * self.weight.sum() / (self.weight @ self.weight or 1))

    @cached_property
    def action_weight(self) -> Floats:
        """Weights for a model of the action, where a unit that was assigned whole counts once."""
        if UNIT not in self.rows.columns:
            return self.relative_weight
        tosses = pl.when(pl.col(ACTION).n_unique() == 1).then(1).otherwise(pl.len())
        units = self.rows.group_by(UNIT).agg(tosses.alias("tosses"))
        return self.relative_weight * float(units["tosses"].sum()) / len(self)

    @cached_property
    def first(self) -> Flags:
        return starts(self.rows)

    @cached_property
    def last(self) -> Flags:
        """Whether each row is its episode's last, be that a true ending or a cut-off."""
        return np.roll(self.first, -1)

    @cached_property
    def episode(self) -> Indices:
        return np.cumsum(self.first) - 1

    @cached_property
    def step(self) -> Indices:
        return np.arange(len(self)) - np.flatnonzero(self.first)[self.episode]

    @cached_property
    def fold(self) -> Indices:
        """Each row's fold for cross-fitting. It hashes the unit, so all parts of a log agree."""
        return (self._drawn(unit_uniform(self.seed, _FOLD)) * FOLDS).astype(np.intp)

    @cached_property
    def uniforms(self) -> Floats:
        """A random number in [0, 1) for each row, the same however the log is cut."""
        return (self._drawn(episode_uniform(self.seed, _ROW)) * (1 + 7919 * self.step)) % 1

    def groups(self, count: int) -> Indices:
        """A random group for each row's unit."""
        return (self._group * count).astype(np.intp)

    @cached_property
    def _group(self) -> Floats:
        return self._drawn(unit_uniform(self.seed, _GROUP))

    def per_episode(self, values: Floats) -> Floats:
        return np.add.reduceat(values, np.flatnonzero(self.first))

    def where(self, episodes: Flags) -> "Decisions":
        return replace(self, rows=self.rows.filter(episodes), state=self.state[episodes])

    def forgetting(self, columns: int) -> "Decisions":
        """A copy whose state is Markov: only its first so many columns, and the step."""
        state = np.column_stack([self.state[:, :columns], self.step]).astype(np.float32)
        return replace(self, state=state, markov=True)

    def earning(self, outcome: pl.Expr) -> "Decisions":
        """A copy with another outcome as its reward. Histories still hold the reward."""
        return replace(self, rows=self.rows.with_columns(outcome.cast(pl.Float64).alias(REWARD)))

    def _drawn(self, uniform: pl.Expr) -> Floats:
        return self.rows.select(uniform).to_series().to_numpy()


class Describer:
    """Turns rows into the matrix that trees take. It is fitted on a sample."""

    def __init__(self, sample: pl.DataFrame, kinds: Mapping[str, Kind], sequential: bool) -> None:
        self.encoder, self.sequential = fit_encoder(sample, kinds), sequential
        slots = self.encoder.slots[: self.encoder.plain]
        coded = [index for index, slot in enumerate(slots) if slot.ids]
        state = self.encoder.encode(sample) if coded else np.empty(0, np.float32)
        self.common = {index: _commonest(state[:, index]) for index in coded}

    def __call__(self, rows: pl.DataFrame, context: Matrix, marks: Matrix, seed: int) -> Decisions:
        state = self.encoder.encode(rows)[:, : self.encoder.plain]
        for index, common in self.common.items():
            codes = state[:, index]
            state[:, index] = np.isin(codes, common) * (1 + np.searchsorted(common, codes))
        parts = [state, context]
        if self.sequential:
            past = np.column_stack([marks, rows[REWARD].to_numpy()])
            parts += [rows.select(STEP).to_numpy(), history(past, starts(rows))]
        return Decisions(rows, np.hstack(parts, dtype=np.float32), tuple(self.common), seed)


def clock_of(log: Log) -> tuple[pl.Expr, ...]:
    """When a row was logged: how far into the log, and for a date, its weekday and time of day."""
    if not log.time:
        return ()
    time = pl.col(TIME).cast(pl.Float64)
    low, high = log.parts.extremes(time)
    found = {"progress": (time - low) / (high - low or 1)}
    if day := day_length(high):
        found |= {"weekday": (time / day).floor() % 7, "hour": time / day % 1}
    return tuple(each.alias(name) for name, each in found.items())


def starts(rows: pl.DataFrame) -> Flags:
    return np.diff(rows[EPISODE].to_numpy(), prepend=-1).astype(bool)


def history(marks: Floats, first: Flags) -> Floats:
    """The `marks` of the previous row and of the one before it, and their sum over the episode.

    Marks are numbers that describe what was done in a row, and what it earned.
    """
    place, start = np.arange(len(first)), np.flatnonzero(first)[np.cumsum(first) - 1]
    latest, earlier = windows(marks, place, place - start, 2).swapaxes(0, 1)
    totals = np.cumsum(latest, axis=0)
    totals -= totals[start]
    return np.hstack([latest, earlier, totals.round(6)])


def carried(added: Floats, kept: Floats) -> Floats:
    """Solve the forward recursion x[i] = added[i] + kept[i] x[i - 1]."""
    return returns_to_go(added[::-1], kept[::-1])[::-1]


def _commonest(codes: Matrix) -> Matrix:
    values, counts = np.unique(codes, return_counts=True)
    return np.sort(values[np.argsort(-counts, kind="stable")[:MOST_CODES]])

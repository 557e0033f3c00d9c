"""What a kind of action must supply to be judged. Each kind's file ends with its `ActionKind`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from nextbest.arrays import Flags, Floats, Indices, Matrix
from nextbest.data.kinds import Kind
from nextbest.data.layout import ACTION, AVAILABLE, WEIGHT
from nextbest.data.log import Log
from nextbest.errors import InputError, suggestion
from nextbest.evaluation.estimators import DecisionTable
from nextbest.evaluation.intervals import GROUPS, SURE, interval
from nextbest.evaluation.result import Estimate
from nextbest.evaluation.target import Target, TargetActions
from nextbest.models.decisions import Decisions
from nextbest.models.rankings import ScoredRows
from nextbest.policy.reasons.tree import Rule, Tree, rules_of
from nextbest.significance import FEWEST_EFFECTIVE

MOST_OPTIONS = 8  # a decision with more is judged on a random draw of them, which biases no mean
MOST_EXCESS = 0.1  # how far ratios may average from 1 by a model's error; more is a fault
MOST_COMPARED = 6  # actions in the balance table
# For the report's small tree, which changes no verdict: the standard errors that a split must gain,
# and the columns that the search pairs.
SPLIT_ERRORS, PAIRED_COLUMNS = 3.0, 8

AT_RANDOM = "choosing at random"
BEST_SINGLE = "the best single action"
NEAREST_TREE = "the nearest small tree"
UNTARGETED = "the same actions, given out at random"
NONE_AVAILABLE = "the function gives no available action a probability above 0. Give one."

Shape = int | Tree  # a depth to search to, or a tree whose splits are only to be moved


@dataclass(frozen=True)
class ActionKind:
    """One kind of action. A function that makes a target refuses if the log cannot judge it."""

    ratios: type["RatioModel"]
    imitator: type["Imitator"]
    served: Callable[[Any, Log], Target]  # from a run's policy
    uniform: Callable[[Log], Target]
    named: Callable[["NamedActions", Log], Target]
    stated: Callable[["StatedProbabilities", Log], Target] | None = None
    # The target's actions given out at random, for kinds that can be limited.
    untargeted: Callable[[Target, DecisionTable, Log], Target] | None = None


@dataclass(frozen=True)
class NamedActions:
    """A rule that names an action for each row: one throughout, or those of a column."""

    description: str
    subject: str  # what messages call it
    way_out: str  # where the action is not available
    column: str | None = None
    text: str = ""  # without a column: the action, as the user wrote it

    @property
    def cell(self) -> pl.Expr:
        if self.column is None:
            return pl.repeat(self.text, pl.len(), dtype=pl.String)
        return pl.col(self.column)


@dataclass(frozen=True)
class StatedProbabilities:
    """A rule whose probabilities are in a column of arrays, with a place for each name."""

    description: str
    column: str
    names: list[str]

    def of(self, rows: pl.DataFrame, places: Indices) -> Floats:
        """Return the probabilities at these places. The place -1 has a probability of 0."""
        stated = np.pad(rows[self.column].to_numpy(), ((0, 0), (0, 1)))
        return np.take_along_axis(stated, np.broadcast_to(places, (len(rows), places.shape[-1])), 1)

    def places(self, known: Sequence[str], log: Log) -> Indices:
        """Return the place of each of the log's actions, or -1 if the rule leaves it out."""
        if unknown := set(self.names) - set(known):
            name = min(unknown)
            raise InputError(
                f'The function gives probabilities for "{name[:80]}", which is no action of '
                f"{log.table.name}. {suggestion(name, known)}"
            )
        places = {name: place for place, name in enumerate(self.names)}
        return np.array([places.get(name, -1) for name in known])


@dataclass(frozen=True)
class DoseResponse:
    """What a decision would earn if everyone were given about the same amount."""

    name: str
    amounts: list[float]  # the middle of each stretch of the range
    rewards: list[Estimate]  # of one decision, in the user's sign
    old: list[float]  # the share of decisions in each stretch
    new: list[float]


class RatioModel(ABC):
    """Gives the importance ratio pi(a | s) / mu(a | s). It travels to workers, and keeps no Log."""

    categorical: tuple[int, ...] = ()  # the columns of the options that hold codes
    bars: Sequence[str] = ()  # names in the report's chart of old and new actions
    assumptions: Sequence[str] = ()  # sentences, beside those that hold for every kind
    misfit: str | None = None  # why the logged propensities cannot be right, if they cannot
    discrete = True  # whether a propensity is a probability, and not a density
    coded = True  # whether a logged action is one whole number

    def __init__(self, log: Log, sample: pl.DataFrame) -> None:
        self.estimated = not log.has_propensities

    @classmethod
    def affordable(cls, log: Log) -> Log:
        """Return the episodes to judge, which are fewer if all would take too long."""
        return log

    def context(self, rows: pl.DataFrame) -> Matrix:
        """Return what the models see of a decision beside its columns, such as what was open."""
        return np.empty((len(rows), 0), np.float32)

    @abstractmethod
    def marks(self, rows: pl.DataFrame) -> Matrix:
        """Return a few numbers for each logged action. Histories hold their lags and sums."""

    @abstractmethod
    def fit(self, sample: Decisions, executor: Executor) -> None:
        """Model the behaviour policy, cross-fitted by `sample.fold`."""

    @abstractmethod
    def target_actions(self, decisions: Decisions, target: Target) -> TargetActions:
        """Return what the target would do in each decision, and the logged action's ratio."""

    @abstractmethod
    def propensities(self, decisions: Decisions) -> Floats | None:
        """Return what each ratio divides by, or None if that is no one number."""

    @abstractmethod
    def best_single(
        self, log: Log, decisions: Decisions, advantage: Floats
    ) -> tuple[str, Target] | None:
        """Return the action that seems best for everyone, and a target that takes it if it can."""

    def arms(self, rows: pl.DataFrame) -> list[tuple[pl.Series, pl.Series]]:
        """Return, for each of the commonest actions, the rows that took it and that could have."""
        action, listed = rows[ACTION], rows[AVAILABLE].list
        common = np.argsort(-np.bincount(action.to_numpy()), kind="stable")[:MOST_COMPARED]
        return [(action == a, listed.contains(a).fill_null(True)) for a in common.tolist()]

    def warnings(self, actions: TargetActions) -> list[str]:
        """Return what a reader should know about judging these actions of a target."""
        return []

    def responses(self, log: Log, decisions: Decisions, target: Target) -> list[DoseResponse]:
        """Return a curve of the reward for each amount that an action has."""
        return []


class Imitator(ABC):
    """Fits small trees that imitate a target in these `rows`, over these columns."""

    discrete = True  # whether `moved` is a share of the decisions, and not of a range

    def __init__(self, log: Log, rows: pl.DataFrame, kinds: Mapping[str, Kind]) -> None:
        self.log, self.rows, self.kinds = log, rows, kinds

    @abstractmethod
    def choices(self, target: Target, rows: pl.DataFrame) -> Any:
        """Return what the target does in each row."""

    @abstractmethod
    def moved(self, before: Any, after: Any) -> float:
        """Return how far two sets of choices differ, from 0 to 1."""

    @abstractmethod
    def tree(self, choices: Any, shape: Shape) -> Tree:
        """Return the tree of this shape that comes nearest to the choices."""

    @abstractmethod
    def target(self, tree: Tree) -> Target:
        """Return the tree as a policy to judge."""

    @abstractmethod
    def rules(self, tree: Tree) -> list[Rule]:
        """Return the tree in words."""

    def agreement(self, tree: Tree, choices: Any) -> float:
        return 1 - self.moved(choices, self.choices(self.target(tree), self.rows))

    def _worded(self, tree: Tree, names: Sequence[str], masked: bool, shown: int = 1) -> list[Rule]:
        """A summary need not say where blanks would go, in a column that has none."""
        filled = [name for name in tree.columns if not self.rows[name].has_nulls()]
        numbers = (self.rows[name] for name in tree.columns if self.kinds[name] == "number")
        flags: dict[str, Kind] = {x.name: "boolean" for x in numbers if x.is_in([0.0, 1.0]).all()}
        return rules_of(tree, {**self.kinds, **flags}, names, masked, shown, filled)

    def _ranked(self, scores: Floats, available: Flags, shape: Shape) -> Tree:
        scored = ScoredRows(self.rows, scores, available, self.rows[WEIGHT].to_numpy())
        search = replace(
            scored.search(self.kinds, self.log.common_labels), paired=PAIRED_COLUMNS, finalists=1
        )
        start = search.best(shape) if isinstance(shape, int) else shape
        return scored.ranked(search.simplified(start, SPLIT_ERRORS))


def decisions_of(log: Log) -> Iterator[pl.DataFrame]:
    return (rows for part in log.parts if len(rows := part.drop_nulls(ACTION)))


def sample_mean(decisions: Decisions, values: Floats) -> Estimate:
    """Return the mean over decisions, with a clustered interval that is wide enough for a check."""
    groups = decisions.groups(GROUPS)
    sums, counts = (
        np.bincount(groups, decisions.weight * each).astype(float) for each in (values, 1)
    )
    return interval(sums, counts, level=SURE)


def mean_advantages(
    decisions: Decisions, action: Indices, count: int, advantage: Floats, propensity: Floats
) -> Floats:
    """Return each action's self-normalised mean advantage, lowered where it was seldom taken."""
    weight = decisions.weight / propensity
    total, squares = (np.bincount(action, weight**n, count) + 1e-300 for n in (1, 2))
    rows = total**2 / squares
    means = np.bincount(action, weight * advantage, count) / total
    return np.asarray(
        means - 2 * np.ptp(advantage) * np.maximum(1 - rows / FEWEST_EFFECTIVE, 0) ** 0.5
    )

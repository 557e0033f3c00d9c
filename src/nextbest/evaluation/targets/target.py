"""What a target policy must tell the verdict, for each kind of action.

A target is made for one log, and refuses then if it cannot be judged there. It travels to workers,
so it keeps no Log.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from nextbest.actions.catalogue import Places
from nextbest.arrays import Flags, Floats, Indices
from nextbest.errors import InputError, suggestion
from nextbest.features.graph import Feed
from nextbest.logs.log import Log
from nextbest.policies.policy import Policy
from nextbest.policies.samplers import Sampler
from nextbest.tables.layout import ACTION


class Target:
    description: str  # for the report; no two different targets share one
    is_single = False  # whether it is one action for everyone
    policies: Sequence[
        tuple[pl.Expr, Policy]
    ] = ()  # of a run: each policy, and the rows it answers


class ChoiceTarget(Target, ABC):
    is_logged = False  # whether it is the log's own column of actions

    @abstractmethod
    def probabilities(self, rows: pl.DataFrame, available: Flags) -> Floats:
        """A column for each of the log's labels. What a row lacks of 1 goes to other actions."""


class AmountTarget(Target, ABC):
    @abstractmethod
    def amounts(self, rows: pl.DataFrame, random: np.random.Generator) -> Floats | None:
        """[row, amount] in the log's units, sampled if need be. None is uniform in the bounds."""


class ItemTarget(Target, ABC):
    sampler = Sampler()
    size: int  # items in a decision

    @abstractmethod
    def scored(self, rows: pl.DataFrame) -> Iterator[tuple[Indices, Places, Feed]]:
        """As `ItemPolicy.scored`: some rows, the items open to the target, and their "scores"."""


@dataclass(frozen=True)
class Naming:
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
class Stating:
    """A rule whose probabilities are in a column of arrays, with a place for each name."""

    description: str
    column: str
    names: list[str]

    def of(self, rows: pl.DataFrame, places: Indices) -> Floats:
        """The probabilities at these places, where -1 is an action that the rule leaves out."""
        stated = np.pad(rows[self.column].to_numpy(), ((0, 0), (0, 1)))
        return np.take_along_axis(stated, np.broadcast_to(places, (len(rows), places.shape[-1])), 1)

    def places(self, known: Sequence[str], log: Log) -> Indices:
        """The place of each of the log's actions."""
        for name in sorted(set(self.names) - set(known)):
            raise InputError(
                f'The function gives probabilities for "{name[:80]}", which is no action of '
                f"{log.table.name}. {suggestion(name, known)}"
            )
        own = {name: place for place, name in enumerate(self.names)}
        return np.array([own.get(name, -1) for name in known])


BEST_SINGLE = "the best single action"
AT_RANDOM = "choosing at random"
NONE_AVAILABLE = "the function gives no available action a probability above 0. Give one."


def decisions_of(log: Log) -> Iterator[pl.DataFrame]:
    return (rows for part in log.parts if len(rows := part.drop_nulls(ACTION)))


def describe(policy: Policy) -> str:
    folder = f' "{policy.folder.resolve().name}"' if policy.folder else ""
    return f"the run{folder} (policy {policy.id}, learned by {policy.manifest.learner})"

"""`ActionSpace`: the interface that each kind of action implements.

A kind of action has one class in each of three layers: its `ActionSpace` here, its `ActionCells` in
journal/table.py, and its `Policy`. actions/kinds.py lists the spaces.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nextbest.data.kinds import Kind
from nextbest.data.spellings import label_of
from nextbest.settings import Settings

Label = bool | int | float | str
Schema = dict[str, Any]  # of JSON
TimesTaken = Callable[[int], NDArray[np.int64]]  # from the number of actions, each one's count


class ActionSpace(Settings, ABC):
    """A policy's manifest stores it, so its fields are part of the run folder's format."""

    noun: ClassVar[str]  # in messages: a learner "cannot choose ..."
    cell_kind: ClassVar[Kind] = "label"  # how a column of such actions is read
    is_continuous: ClassVar[bool] = False  # then a probability is a density
    is_labelled: ClassVar[bool] = False  # whether an action is one of a fixed set of labels
    request_fields: ClassVar[tuple[str, ...]]  # the optional ones that apply, over HTTP

    @property
    def count(self) -> int:
        """How many labels or amounts there are. A catalogue has no fixed number."""
        return 0

    @property
    def parts(self) -> tuple[str, ...]:
        """The names of the amounts or levers that make up one action, if it has any."""
        return ()

    @property
    def item_key(self) -> str | None:
        """The column that tells items apart, where actions are items with a key."""
        return None

    @property
    def item_features(self) -> Mapping[str, Kind]:
        return {}

    def by_index(self, items: pl.DataFrame | None) -> Sequence[Any]:
        """Return the label or item that each index in ACTION stands for. Amounts have none."""
        return ()

    def including(self, other: "ActionSpace") -> "ActionSpace":
        """Return these actions, followed by any labels that only the other has."""
        return self

    def is_like(self, other: "ActionSpace") -> bool:
        """Whether decisions of both can stand in one log."""
        return type(self) is type(other)

    def scaled(self, actions: NDArray[Any]) -> NDArray[Any]:
        """Return logged actions as networks take them."""
        return actions

    def groupings(self) -> list[NDArray[np.intp]]:
        """Return each way to group alike actions, as a group's index for each action.

        In the last way, each action is a group of its own.
        """
        return [np.arange(self.count)]

    def column_in(self, action: str | None) -> str | None:
        """Return the one column that held the actions, or None if there were several."""
        return action

    def cells_of(self, answers: pl.DataFrame) -> pl.Series:
        """Make one column of actions from the frame that a user's function gave."""
        return answers.to_series()

    def text_of(self, action: Any) -> str:
        """Return an action that a user gave as the text that a cell would hold."""
        return label_of(action)

    @abstractmethod
    def as_served(self, action: Any, subject: str) -> Any:
        """Return an action that a caller names as a policy would give it, or refuse it."""

    def metric_names(self, action: Any) -> Iterable[str]:
        """Return the names that Prometheus counts a served action under."""
        return [label_of(action)]

    @abstractmethod
    def summary(self, times_taken: TimesTaken, items: pl.DataFrame | None) -> dict[str, Any]:
        """Describe the logged actions, for `inspect`."""

    @abstractmethod
    def action_schema(self) -> Schema:
        """Return the JSON schema of one served action."""


Space = TypeVar("Space", bound=ActionSpace, covariant=True)


@dataclass(frozen=True)
class LoggedActions(Generic[Space]):
    """The actions that a pass over a whole table found, and how to read each row's."""

    space: Space
    cells: list[pl.Expr]  # ACTION and AVAILABLE, and CLICKED for slates
    warnings: tuple[str, ...] = ()
    items: pl.DataFrame | None = None  # what is known about each item, by its index


def counts_by_name(names: Sequence[Any] | pl.Series, times: NDArray[np.int64]) -> dict[str, int]:
    """Count the actions that were taken, by name. Items whose features varied share a name."""
    counts: Counter[str] = Counter()
    for index in np.flatnonzero(times).tolist():
        counts[str(names[index])] += int(times[index])
    return dict(counts)

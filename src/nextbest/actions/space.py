"""What every kind of action can say of itself."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nextbest.settings import Settings
from nextbest.tables.kinds import Kind
from nextbest.tables.spellings import label_of

Label = bool | int | float | str
Schema = dict[str, Any]  # of JSON
TimesTaken = Callable[[int], NDArray[np.int64]]  # from the number of actions, each one's count


class ActionSpace(Settings, ABC):
    """A policy's manifest stores it, so its fields are part of the run folder's format."""

    noun: ClassVar[str]  # in messages: a learner "cannot choose ..."
    cell_kind: ClassVar[Kind] = "label"  # how a column of such actions is read
    is_continuous: ClassVar[bool] = False  # then a probability is a density
    request_fields: ClassVar[tuple[str, ...]]  # the optional ones that apply, over HTTP

    @property
    def count(self) -> int:
        """How many labels or amounts there are. A catalogue has no fixed number."""
        return 0

    def is_like(self, other: "ActionSpace") -> bool:
        """Whether decisions of both can stand in one log."""
        return type(self) is type(other)

    def scaled(self, actions: NDArray[Any]) -> NDArray[Any]:
        """As networks take them."""
        return actions

    def groupings(self) -> list[NDArray[np.intp]]:
        """Each action's group, in each way that actions are alike. In the last, none are."""
        return [np.arange(self.count)]

    def column_in(self, action: str | None) -> str | None:
        """The one column that held the actions, given --action. None if there were several."""
        return action

    def cells_of(self, answers: pl.DataFrame) -> pl.Series:
        """A column of actions, from what a user's function gave."""
        return answers.to_series()

    def text_of(self, action: Any) -> str:
        """One action that a user gave, as a cell would hold it."""
        return label_of(action)

    @abstractmethod
    def as_served(self, action: Any, subject: str) -> Any:
        """An action that a caller names, as a policy would give it. Any other is refused."""

    def metric_names(self, action: Any) -> Iterable[str]:
        """What a served action is counted under."""
        return [label_of(action)]

    @abstractmethod
    def summary(self, times_taken: TimesTaken, items: pl.DataFrame | None) -> dict[str, Any]:
        """For `inspect`."""

    @abstractmethod
    def action_schema(self) -> Schema:
        """Of one served action."""


def counts_by_name(names: Sequence[Any] | pl.Series, times: NDArray[np.int64]) -> dict[str, int]:
    """Of those that were taken. An item has several rows where its features varied."""
    counts: Counter[str] = Counter()
    for index in np.flatnonzero(times).tolist():
        counts[str(names[index])] += int(times[index])
    return dict(counts)

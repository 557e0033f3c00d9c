"""An episode's earlier actions and rewards, as a few numbers beside each row.

Logs, tables and single decisions each become a `Past`, and `Recall.values` alone does the sums.
"""

import math
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import cached_property
from operator import not_
from typing import Any, Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray
from pydantic import Field

from nextbest.arrays import Floats, Indices
from nextbest.data.actions.kinds import Actions
from nextbest.data.features import CellReader
from nextbest.data.kinds import Kind
from nextbest.errors import InputError, counted
from nextbest.settings import Settings

MOST_STEPS = 64  # nothing looks further back, so a long episode costs no more than a short one
HALF_LIVES = 6  # in a fading sum's window; what lies beyond would count for under 2%
WINDOW_ROWS = 4096  # whose windows stay in the cache
EXAMPLE = '{"action": ..., "reward": ...}'

_REWARD = CellReader({"reward": "number"}, {})


@dataclass(frozen=True)
class Past:
    """Decisions in order, episode by episode, and the rows that look back on them."""

    labels: NDArray[np.object_]  # each decision's action as text; unused for amounts
    amounts: Mapping[str, Floats]
    reward: Floats  # in the user's own sign, and NaN where it is not known
    done: Indices  # for each row, how many of the decisions come before it
    step: Indices  # and how many of those are of its own episode

    @classmethod
    def of(cls, taken: Sequence[Any], reward: Floats, step: Indices, actions: Actions) -> "Past":
        """From served actions, for rows that each follow the next `step` of them."""
        names = actions.parts if actions.is_continuous else ()
        labels = np.array([] if names else list(map(actions.text_of, taken)), object)
        amounts = {
            name: np.array([each[name] if isinstance(each, Mapping) else each for each in taken])
            for name in names
        }
        return cls(labels, amounts, reward, step.cumsum(), step)


def windows(marks: Floats, done: Indices, step: Indices, steps: int) -> Floats:
    """[row, lag]: the marks of the decisions before each row, latest first; 0 before its first."""
    lags = np.arange(1, steps + 1)
    lagged: Floats = np.concatenate([np.zeros((1, *marks.shape[1:])), marks])[
        (done[:, None] - lags + 1) * (lags <= step[:, None])
    ]
    return lagged


class Recall(Settings):
    """One history feature: a summary, such as a lag or a sum, of an episode's latest decisions."""

    summary: Literal["lag", "sum", "mean", "fading", "recency", "streak"]
    steps: int = Field(MOST_STEPS, ge=1, le=MOST_STEPS)
    # A decision's mark is 1, its reward or one of its amounts. With an `action`, only decisions
    # that took it count, or with `other` only those that did not.
    reward: bool = False
    amount: str | None = None
    action: str | None = None
    other: bool = False

    @cached_property
    def name(self) -> str:
        """The name of its column, which reasons show."""
        return f"history: {self.words}"

    @property
    def words(self) -> str:
        action = self.action and f"{'not ' * self.other}'{self.action}'"
        quantity = "reward" if self.reward else self.amount
        mark = " of ".join(filter(None, [quantity, action])) or "decisions"
        total, steps = "total" if quantity else "count", counted(self.steps, "step")
        span = "so far" if self.steps == MOST_STEPS else f"in the last {steps}"
        names = {
            "lag": f"{mark}, {steps} ago",
            "sum": f"{total} of {mark} {span}",
            "mean": f"mean {mark} {span}",
            "fading": f"{total} of {mark}, fading over {steps}",
            "recency": f"1 / steps since {mark}",
            "streak": f"{mark} in a row",
        }
        return names[self.summary]

    def marks(self, past: Past) -> Floats:
        """Return the quantity that is summarised, for each decision. An unknown one counts as 0."""
        marks = past.reward if self.reward else np.ones(len(past.reward))
        marks = marks if self.amount is None else past.amounts[self.amount]
        if self.action is not None:
            marks = marks * ((past.labels == self.action) != self.other)
        return np.where(np.isfinite(marks), marks, 0.0)

    def values(self, past: Past) -> Floats:
        """Compute the feature for each row."""
        marks, found = self.marks(past), np.empty(len(past.done))
        for start in range(0, len(found), WINDOW_ROWS):
            done, step = (each[start : start + WINDOW_ROWS] for each in (past.done, past.step))
            first, steps = max(done[0] - self.steps, 0), max(min(self.steps, step.max()), 1)
            window = windows(marks[first : done[-1]], done - first, step, steps)
            found[start : start + WINDOW_ROWS] = self._summarised(window, step)
        return found

    def _summarised(self, window: Floats, step: Indices) -> Any:
        """A window stops short where no row has so many steps behind it."""
        ago = np.arange(window.shape[1])
        match self.summary:
            case "lag":
                return window @ (ago == self.steps - 1)
            case "sum":
                return window.sum(axis=1)
            case "mean":
                return window.sum(axis=1) / step.clip(1, self.steps)
            case "fading":
                return window @ 0.5 ** (ago * HALF_LIVES / self.steps)
            case "recency":
                return ((window != 0) / (ago + 1)).max(axis=1)
            case "streak":
                return (window != 0).cumprod(axis=1).sum(axis=1)


class History(Settings):
    """The history features of a policy. Every run with --history has one, if only an empty one."""

    recalls: tuple[Recall, ...] = ()
    # A run that is retrained on its journal takes the journal's names for its columns. These are
    # the names that the tables given to `predict` had until then, by role.
    former: dict[str, str] = Field(default_factory=dict, exclude_if=not_)

    @property
    def steps(self) -> int:
        """How far back it looks."""
        return max((recall.steps for recall in self.recalls), default=0)

    @property
    def kinds(self) -> dict[str, Kind]:
        return {recall.name: "number" for recall in self.recalls}

    def columns(self, past: Past) -> list[pl.Series]:
        return [pl.Series(recall.name, recall.values(past)) for recall in self.recalls]

    def cells(self, earlier: Any, actions: Actions) -> dict[str, float]:
        """Compute the features for one decision, from the earlier ones that a caller lists."""
        past = _listed(_latest(earlier, self.steps), actions)
        return {recall.name: float(recall.values(past)[0]) for recall in self.recalls}

    def actions_in(self, earlier: Any) -> list[Any]:
        """Return the actions of the steps that `cells` has read, without the blanks."""
        taken = (step["action"] for step in _latest(earlier, self.steps).values())
        return [action for action in taken if action is not None]


def _latest(earlier: Any, steps: int) -> dict[int, Any]:
    """The last few by their places, counting from 1. The rest are not even looked at."""
    if isinstance(earlier, str | bytes | Mapping) or not isinstance(earlier, Iterable):
        raise InputError(f'"history" must be a list of {EXAMPLE}, oldest first.')
    count = len(earlier := earlier if isinstance(earlier, Sized) else list(earlier))
    places = range(max(count - steps, 0), count)
    if isinstance(earlier, pl.DataFrame):
        earlier = dict(zip(places, earlier.tail(len(places)).to_dicts(), strict=True))
    elif hasattr(earlier, "iloc"):
        earlier = dict(zip(places, earlier.tail(len(places)).to_dict("records"), strict=True))
    elif not isinstance(earlier, Sequence):
        earlier = list(earlier)
    return {place + 1: earlier[place] for place in places}


def _listed(earlier: Mapping[int, Any], actions: Actions) -> Past:
    names = actions.parts if actions.is_continuous else ()
    reader = CellReader(dict.fromkeys(names, "number"), {})
    labels, amounts, rewards = [], [], []
    for place, step in earlier.items():
        if not isinstance(step, Mapping) or "action" not in step:
            raise InputError(f'Step {place:,} of "history" is {step!r:.80}. Write it as {EXAMPLE}.')
        action = step["action"]
        try:
            rewards.append(_REWARD.read({"reward": step.get("reward", math.nan)})["reward"])
            if names:
                amounts.append(reader.read({names[0]: action} if _bare(action, names) else action))
            else:
                labels.append(actions.text_of(action))
        except InputError as error:
            raise InputError(f'Step {place:,} of "history": {error}') from None
    each = {name: np.array([own[name] for own in amounts]) for name in names}
    count = np.array([len(rewards)])
    return Past(np.array(labels, object), each, np.array(rewards), count, count)


def _bare(action: Any, names: Sequence[str]) -> bool:
    """Whether amounts are given as a plain number, or not at all."""
    return action is None or (len(names) == 1 and not isinstance(action, Mapping))

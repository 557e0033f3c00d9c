"""The reasons for a decision, as a dict and as a line of text.

For labels and items, what is explained is the gap between the chosen action's score and that of the
best other one. For amounts, it is the amount itself.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nextbest.arrays import Flags, Floats, Indices
from nextbest.data.kinds import KINDS, Kind
from nextbest.errors import InputError
from nextbest.policy.features.blocks import Cells
from nextbest.policy.features.encoder import CANDIDATES, Encoder
from nextbest.policy.features.graph import Feed, Session
from nextbest.policy.features.profile import Profile
from nextbest.policy.reasons.shapley import Background, Figures, Walks, planned
from nextbest.policy.reasons.tree import Tree

NOTES = {
    "exploration": 'Picked at random, to explore. The policy\'s own choice is "{}".',
    "limit": '"{}" scores as high or higher, but a limit keeps it for rows where it gains more.',
    "mask": '"{}" scores higher, but was not available.',
}
ALONE = "No other action was available."
MOVED = "Drawn at random, to explore. The reasons are for the policy's own amount."

EXPLANATION = "explanation"  # a table's column
LEADING = 3  # reasons in a table's text
LONGEST_VALUE = 60  # characters, in that text

Kinds = Mapping[str, Kind]


@dataclass(frozen=True)
class Comparison:
    """For each row, which action the choice beat, and whether anything but its score made it.

    Actions are places among the row's scores, and -1 is none.
    """

    chosen: Indices
    over: Indices  # the best of the other available actions
    gap: Floats  # the chosen one's score less that one's
    cause: list[str]  # a key of NOTES, or empty where the highest score won
    passed: Indices  # the action that the cause ruled out

    def note(self, row: int, passed: Any) -> str:
        if self.over[row] < 0:
            return ALONE
        return self.cause[row] and NOTES[self.cause[row]].format(passed)


def compare(
    scores: NDArray[np.floating],
    available: Flags,
    chosen: Indices,
    explores: bool,
    priced: NDArray[np.floating] | None = None,
) -> Comparison:
    """Compare each row's choice with its runner-up.

    `priced` are the scores less the prices of any limits, which is what a policy maximises.
    """
    rows, scores = np.arange(len(scores)), scores.astype(np.float64)
    priced = scores if priced is None else priced
    others = available & (np.arange(scores.shape[1]) != chosen[:, None])
    over = np.where(others.any(axis=1), np.where(others, scores, -np.inf).argmax(axis=1), -1)
    own, free = np.where(available, priced, -np.inf).argmax(axis=1), priced.argmax(axis=1)
    gap = np.where(over < 0, 0, scores[rows, chosen] - scores[rows, over])
    held = [
        (chosen != own) & explores,
        (chosen != own) | (gap < 0),
        (priced[rows, free] > priced[rows, own]) | (over < 0),
    ]
    cause = np.select(held, list(NOTES), "")
    return Comparison(chosen, over, gap, cause.tolist(), np.select(held, [own, over, free], -1))


@dataclass(frozen=True)
class Explanation:
    """The Shapley values of one figure: the gap to the action `over`, or an amount."""

    figure: float
    effects: Floats  # of each column; empty where there was no choice
    over: Any = None
    cause: str = ""
    note: str = ""

    @property
    def usual(self) -> float:
        return self.figure - math.fsum(self.effects)

    def to_dict(self, cells: Cells, kinds: Kinds) -> dict[str, Any]:
        reasons = [
            {"feature": name, "value": value, "effect": effect}
            for name, value, effect in self._ranked(cells, kinds)
        ]
        made = {"cause": self.cause, "note": self.note} if self.cause else {}
        return {"over": self.over, "usual": self.usual, "reasons": reasons, **made}

    def to_text(self, cells: Cells, kinds: Kinds, subject: str = "") -> str:
        """Return one line. It starts with fixed words, so no spreadsheet takes it for a formula."""
        note = f"By {self.cause}: {self.note}" if self.cause else ""
        if not subject and self.over is None:
            return note
        reasons = "; ".join(
            f"{name} = {_text(value)} ({effect:+.3g})"
            for name, value, effect in self._ranked(cells, kinds, LEADING)
            if effect
        )
        start = f"From a usual {subject} of {self.usual:.4g}" if subject else f"Over {self.over}"
        return f"{start}: {reasons or 'no column makes a difference'}. {note}".strip()

    def _ranked(
        self, cells: Cells, kinds: Kinds, most: int | None = None
    ) -> Iterator[tuple[str, Any, float]]:
        names = list(kinds)
        for place in np.argsort(-np.abs(self.effects), kind="stable")[:most].tolist():
            name = names[place]
            yield name, as_written(cells[name], kinds[name]), float(self.effects[place])


def as_texts(found: Sequence[Explanation], rows: pl.DataFrame, kinds: Kinds) -> pl.Series:
    each = zip(found, cells_of(rows, kinds), strict=True)
    return pl.Series(EXPLANATION, [one.to_text(cells, kinds) for one, cells in each], pl.String)


def cells_of(rows: pl.DataFrame, kinds: Kinds) -> Iterator[Cells]:
    """Rows in the form of layout.py, one by one."""
    return rows.select(*kinds, pl.first().alias("@row")).iter_rows(named=True)


def as_written(cell: Any, kind: Kind) -> Any:
    """Return a cell of one row or of a table as JSON holds it. A blank is None."""
    return None if cell is None or cell == "" else KINDS[kind].to_json(cell)


def _text(value: Any) -> str:
    if isinstance(value, list | dict):
        value = "|".join(value) or None
    text = f"{value:.6g}" if isinstance(value, float) else "blank" if value is None else str(value)
    return text if len(text) <= LONGEST_VALUE else text[: LONGEST_VALUE - 1] + "…"


class Explainer:
    """Explains one model's decisions.

    `session` fetches the one output to explain. A `feed` holds rows as the encoder packs them.
    """

    def __init__(
        self,
        session: Session,
        encoder: Encoder,
        kinds: Kinds,
        profile: Profile | None,
        rules: Tree | None,
    ) -> None:
        if profile is None and kinds:
            raise InputError(
                "This run keeps no profile of the rows that it learned from, which reasons are "
                "measured against. Train it again, on a log, with nextbest train."
            )
        self._session, self._width = session, len(kinds)
        used = rules.columns if rules else kinds
        self._columns = [place for place, name in enumerate(kinds) if name in used]
        self._background = Background(encoder, kinds, profile) if profile and used else None

    def of_labels(
        self, feed: Feed, comparison: Comparison, labels: Sequence[Any]
    ) -> list[Explanation]:
        def gaps(steps: Feed, rows: Indices) -> Floats:
            scores = self._outputs(steps)
            scores, each = scores.reshape(len(rows), -1, len(labels)), np.arange(len(rows))
            first, second = (
                scores[each, :, side[rows]] for side in (comparison.chosen, comparison.over)
            )
            return np.asarray(first.astype(np.float64) - second)

        effects = self._effects(self._walks, feed, gaps, 1)[:, :, 0]
        if self._walks:
            effects += (self._bias[:, comparison.chosen] - self._bias[:, comparison.over]).T
        return _of_comparison(comparison, effects, lambda _, place: labels[place])

    def of_items(
        self,
        feed: Feed,
        comparison: Comparison,
        items: Feed,
        places: NDArray[np.integer],
        labels: Sequence[Any],
    ) -> list[Explanation]:
        """`places` are each row's candidates, among the packed `items` and their `labels`."""
        rivals = np.take_along_axis(
            places, np.column_stack([comparison.chosen, comparison.over]), axis=1
        )

        def gaps(steps: Feed, rows: Indices) -> Floats:
            each = len(next(iter(steps.values()))) // len(rows)
            pairs = np.arange(2 * len(rows)).reshape(-1, 2).repeat(each, axis=0)
            two = {name: tensor[rivals[rows].ravel()] for name, tensor in items.items()}
            scores = self._outputs(steps | two | {CANDIDATES: pairs}).astype(np.float64)
            return np.asarray(scores[:, 0] - scores[:, 1])

        return _of_comparison(
            comparison,
            self._effects(self._even_walks, feed, gaps, 1)[:, :, 0],
            lambda row, place: labels[places[row, place]],
        )

    def of_amounts(self, feed: Feed, own: Floats, explores: bool) -> list[list[Explanation]]:
        """Return each row's explanations, one for each of its `own` amounts."""
        effects = self._effects(
            self._walks,
            feed,
            lambda steps, _: self._outputs(steps).astype(np.float64),
            own.shape[1],
        )
        if self._walks:
            effects += self._bias
        made = ("exploration", MOVED) if explores else ()
        return [
            [Explanation(*pair, None, *made) for pair in zip(amounts, each.T, strict=True)]
            for amounts, each in zip(own.tolist(), effects, strict=True)
        ]

    def _outputs(self, feed: Feed) -> Floats:
        [outputs] = self._session.run(feed).values()
        return outputs

    @cached_property
    def _walks(self) -> list[Walks]:
        return planned(self._background, self._columns, self._swayed) if self._background else []

    @cached_property
    def _even_walks(self) -> list[Walks]:
        """How far a column sways the scores of items depends on which they are."""
        return planned(self._background, self._columns, None) if self._background else []

    def _swayed(self, feed: Feed) -> Floats:
        """What moves every action's score alike changes no choice."""
        outputs = self._outputs(feed).astype(np.float64)
        level = outputs.mean(axis=1, keepdims=True) if "scores" in self._session.outputs else 0
        return np.asarray(outputs - level)

    def _effects(self, plan: list[Walks], feed: Feed, figures: Figures, count: int) -> Floats:
        effects = np.zeros((len(next(iter(feed.values()))), self._width, count))
        for walks in plan if len(effects) else ():
            effects[:, walks.columns] = walks.effects(feed, figures)
        return effects

    @cached_property
    def _bias(self) -> Floats:
        found = [each.bias(lambda f: self._outputs(f).astype(np.float64)) for each in self._walks]
        bias = np.zeros((self._width, found[0].shape[1]))
        bias[[column for each in self._walks for column in each.columns]] = np.vstack(found)
        return bias


def _of_comparison(
    comparison: Comparison, effects: Floats, name: Callable[[int, int], Any]
) -> list[Explanation]:
    """`name` gives the action in a place of a row."""

    def explained(row: int, over: int, gap: float) -> Explanation:
        made = comparison.cause[row], comparison.note(row, name(row, comparison.passed[row]))
        if over < 0:
            return Explanation(0.0, np.empty(0), None, *made)
        return Explanation(gap, effects[row], name(row, over), *made)

    return list(
        map(explained, range(len(effects)), comparison.over.tolist(), comparison.gap.tolist())
    )

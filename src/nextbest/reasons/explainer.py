"""Explanations for each way that a model answers: a score for each label or item, or amounts."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nextbest.arrays import Floats, Indices
from nextbest.errors import InputError
from nextbest.features.encoder import Encoder
from nextbest.features.graph import Feed, Session
from nextbest.features.items import CANDIDATES
from nextbest.features.profile import Profile
from nextbest.reasons.contest import MOVED, Contest
from nextbest.reasons.explanation import Explanation, Kinds
from nextbest.reasons.shapley import Baselines, Figures, Walks, planned
from nextbest.reasons.tree import Tree


class Explainer:
    """`session` fetches the one output to explain. A `feed` holds rows as the encoder packs."""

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
        self._baselines = Baselines(encoder, kinds, profile) if profile and used else None

    def of_labels(self, feed: Feed, found: Contest, labels: Sequence[Any]) -> list[Explanation]:
        def gaps(steps: Feed, rows: Indices) -> Floats:
            scores = self._outputs(steps)
            scores, each = scores.reshape(len(rows), -1, len(labels)), np.arange(len(rows))
            first, second = (scores[each, :, side[rows]] for side in (found.chosen, found.over))
            return np.asarray(first.astype(np.float64) - second)

        effects = self._effects(self._walks, feed, gaps, 1)[:, :, 0]
        if self._walks:
            effects += (self._bias[:, found.chosen] - self._bias[:, found.over]).T
        return _of_contest(found, effects, lambda _, place: labels[place])

    def of_items(
        self,
        feed: Feed,
        found: Contest,
        items: Feed,
        places: NDArray[np.integer],
        labels: Sequence[Any],
    ) -> list[Explanation]:
        """`places` are each row's candidates, among the packed `items` and their `labels`."""
        rivals = np.take_along_axis(places, np.column_stack([found.chosen, found.over]), axis=1)

        def gaps(steps: Feed, rows: Indices) -> Floats:
            each = len(next(iter(steps.values()))) // len(rows)
            pairs = np.arange(2 * len(rows)).reshape(-1, 2).repeat(each, axis=0)
            two = {name: tensor[rivals[rows].ravel()] for name, tensor in items.items()}
            scores = self._outputs(steps | two | {CANDIDATES: pairs}).astype(np.float64)
            return np.asarray(scores[:, 0] - scores[:, 1])

        return _of_contest(
            found,
            self._effects(self._even_walks, feed, gaps, 1)[:, :, 0],
            lambda row, place: labels[places[row, place]],
        )

    def of_amounts(self, feed: Feed, own: Floats, explores: bool) -> list[list[Explanation]]:
        """For each row, one for each of its `own` amounts."""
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
        return planned(self._baselines, self._columns, self._swayed) if self._baselines else []

    @cached_property
    def _even_walks(self) -> list[Walks]:
        """How far a column sways the scores of items depends on which they are."""
        return planned(self._baselines, self._columns, None) if self._baselines else []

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


def _of_contest(
    found: Contest, effects: Floats, name: Callable[[int, int], Any]
) -> list[Explanation]:
    """`name` gives the action in a place of a row."""

    def explained(row: int, over: int, gap: float) -> Explanation:
        made = found.cause[row], found.note(row, name(row, found.passed[row]))
        if over < 0:
            return Explanation(0.0, np.empty(0), None, *made)
        return Explanation(gap, effects[row], name(row, over), *made)

    return list(map(explained, range(len(effects)), found.over.tolist(), found.gap.tolist()))

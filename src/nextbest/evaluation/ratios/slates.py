"""Importance ratios for slates. Two are hardly ever the same, so they go item by item.

What the user took, or that they took nothing, counts as the action. Its ratio is

    P(taken | the policy's slate) / (P(the log shows it) P(taken | the logged slate)).
"""

from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import polars as pl

from nextbest.actions.catalogue import Places
from nextbest.arrays import Flags, Floats, Matrix
from nextbest.evaluation.ratios.catalogue import DRAWS, CatalogueRatios, among, picked
from nextbest.evaluation.ratios.clicks import ClickModel, fit_clicks
from nextbest.evaluation.ratios.model import FEWEST_TAKEN, TargetActions
from nextbest.evaluation.targets.target import ItemTarget
from nextbest.logs.log import Log
from nextbest.models.behaviour.items import Offers
from nextbest.models.decisions import Decisions
from nextbest.tables.layout import CLICKED

ASSUMPTIONS = (
    "The reward, and what happens next, depend on the item that the user took, and not on the "
    "rest of the slate.",
    "Users take at most one item, and an item's odds against taking none depend on the row and on "
    "its place, but not on the items beside it.",
)
MODELLED = (
    "The logged slates were not drawn uniformly, so each item's chance of being shown is estimated."
)

BEHAVIOUR_ROUNDS = 60  # always divided by, since a slate's own propensity is of no use


@dataclass(frozen=True, kw_only=True)
class SlateActions(TargetActions):
    # [M]: how much more often than the click model said the user took this option, over the chance
    # of its being shown; 0 if it was not. So V does not rest on the click model alone.
    surprise: Floats

    def corrected(self, values: Floats) -> Floats:
        value = self.expected(values)
        return value + self.expected(self.surprise * (values - value[self.row]))

    def _options(self, kept: Flags) -> TargetActions:
        return replace(super()._options(kept), surprise=self.surprise[kept])  # type: ignore[call-arg]


class Shown(NamedTuple):
    """One slate for each row, with what the policy thinks of its items, if it has a view."""

    items: Places
    logits: Floats
    values: Floats


class Fit(NamedTuple):
    clicks: ClickModel
    # The click model is least sure of the policy's own slates. This scales its odds there.
    scale: float | None = None


class SlateRatios(CatalogueRatios):
    def __init__(self, log: Log, sample: pl.DataFrame) -> None:
        super().__init__(log, sample)
        self.bars = [*self.bars, "(nothing taken)"]
        self.fits: dict[str, Fit] = {}  # for each target, from the sample, which comes first

    def marks(self, rows: pl.DataFrame) -> Matrix:
        return self.marks_of(_clicked(rows))

    def fit(self, sample: Decisions, executor: Executor) -> None:
        self.fit_behaviour(sample, BEHAVIOUR_ROUNDS)
        modelled = [MODELLED] if self.behaviour and not self.estimated else []
        self.assumptions = [*ASSUMPTIONS, *modelled]
        self.estimated = self.behaviour is not None

    def target_actions(self, seen: Decisions, target: ItemTarget) -> TargetActions:
        offers, clicked = Offers(seen, len(self.items)), _clicked(seen.rows)[:, None]
        logged, *served = self._slates(seen, offers, target)
        name = target.description
        took = among(logged.items, clicked)
        if name not in self.fits:
            self.fits[name] = Fit(
                fit_clicks(seen, self.described, logged.items, logged.logits, took)
            )
        model, scale = self.fits[name]

        # A column for each item of each of the policy's slates, and a last one for nothing.
        own = Shown._make(_and_nothing(np.hstack(parts)) for parts in zip(*served, strict=True))
        each = np.array([model.probabilities(seen, slate.items, slate.logits) for slate in served])
        probabilities = np.hstack([*each[..., :-1], each[..., -1:].sum(axis=0)]) / len(served)
        shown, rare = self.shown_probabilities(seen, offers, own.items)
        shown[:, -1], rare[:, -1] = 1, False
        # The same outcomes, as the logged slate had them.
        same = own.items[..., None] == _and_nothing(logged.items)[:, None]
        expected = (same * model.probabilities(seen, logged.items, logged.logits)[:, None]).sum(
            axis=2
        )
        covered, happened = same.any(axis=2) / shown, (own.items == clicked) / shown
        ratios = happened / np.maximum(expected, 1e-9)
        if scale is None:
            scale = odds_scale(probabilities * covered, probabilities * ratios)
            self.fits[name] = Fit(model, scale)
            self.note_never_logged(float(np.mean(self.times[own.items[own.items >= 0]] == 0)))

        row, column = np.nonzero(probabilities)
        spot = np.where(took.any(axis=1), took.argmax(axis=1), -1)[:, None]
        taken = Shown._make(picked(_and_nothing(part), spot)[:, 0] for part in logged)
        return SlateActions(
            row=row,
            probability=probabilities[row, column],
            options=self._outcomes(Shown._make(part[row, column] for part in own)),
            bar=self._bars(own.items[row, column]),
            taken=self._outcomes(taken),
            taken_bar=self._bars(taken.items),
            ratio=scale * (probabilities * ratios).sum(axis=1),
            unsupported=(probabilities * rare * (1 - covered)).sum(axis=1),
            surprise=(scale * ratios - covered)[row, column],
        )

    def propensities(self, seen: Decisions) -> None:
        return None

    def best_single(
        self, log: Log, seen: Decisions, advantage: Floats
    ) -> tuple[str, ItemTarget] | None:
        """Items rank by what their being taken earned, for each time that they were shown."""
        shown, clicked = Offers(seen, len(self.items)).shown, _clicked(seen.rows)
        took, count = clicked >= 0, len(self.bars)
        gain = advantage[took] - (advantage[~took].mean() if not took.all() else 0)
        times = np.bincount(self.bar[shown[shown >= 0]], minlength=count) + FEWEST_TAKEN
        return self.ranked(log, np.bincount(self.bar[clicked[took]], gain, count) / times)

    def _slates(self, seen: Decisions, offers: Offers, target: ItemTarget) -> list[Shown]:
        """The logged slates, and then one or several that the target would show."""
        size, sampler, random = target.size, target.sampler, np.random.default_rng(seen.seed)
        sizes = [offers.shown.shape[1], *[size] * (DRAWS if sampler.explores else 1)]
        slates = [
            Shown(np.full((len(seen), n), -1, np.int32), *np.zeros((2, len(seen), n)))
            for n in sizes
        ]
        for some, places, outputs in target.scored(seen.rows):
            spots = [(offers.shown[some, :, None] == places[:, None]).argmax(axis=2)]
            spots += [
                sampler.select_slates(outputs["scores"], places >= 0, size, random)[0]
                for _ in slates[1:]
            ]
            for slate, spot in zip(slates, spots, strict=True):
                slate.items[some] = np.where(spot >= 0, picked(places, spot), -1)
                if "clicks" in outputs:
                    slate.logits[some] = np.log(picked(outputs["clicks"], spot))
                    slate.values[some] = picked(outputs["values"], spot)
        return [slates[0]._replace(items=offers.shown), *slates[1:]]

    def _outcomes(self, taken: Shown) -> Matrix:
        something = taken.items[:, None] >= 0
        described = np.column_stack([self.described.matrix[taken.items], taken.values])
        return np.hstack([np.where(something, described, np.nan), something], dtype=np.float32)

    def _bars(self, items: Places) -> np.ndarray:
        return np.where(items >= 0, self.bar[items], len(self.bars) - 1)


def odds_scale(expected: Floats, happened: Floats) -> float:
    """The factor that makes the ratios average what they should, on the target's own items."""
    return float((expected.sum() + 1) / (happened.sum() + 1))


def _clicked(rows: pl.DataFrame) -> Places:
    return rows[CLICKED].fill_null(-1).to_numpy()


def _and_nothing(matrix: np.ndarray) -> np.ndarray:
    return np.column_stack([matrix, np.full(len(matrix), -1, matrix.dtype)])

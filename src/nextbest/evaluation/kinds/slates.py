"""Judging slates. Two are hardly ever the same, so their importance ratios go item by item.

What the user took, or that they took nothing, counts as the action. Its ratio is

    P(taken | the policy's slate) / (P(the log shows it) P(taken | the logged slate)),

where P(taken | slate) is from a conditional logit. The targets are those of single items.
"""

from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.optimize import minimize
from scipy.special import softmax

from nextbest.arrays import Flags, Floats, Indices, Matrix
from nextbest.data.actions.catalogue import Places
from nextbest.data.layout import CLICKED
from nextbest.data.log import Log
from nextbest.evaluation.kinds.items import ITEMS, CatalogueRatios, among, picked, scored
from nextbest.evaluation.kinds.kind import MOST_OPTIONS
from nextbest.evaluation.target import Target, TargetActions
from nextbest.models.decisions import Decisions
from nextbest.models.pairs import Descriptions, Offers, PairTrees, fit_pair_trees
from nextbest.significance import FEWEST_EFFECTIVE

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
CLICK_ROUNDS = 40


@dataclass(frozen=True)
class ClickModel:
    """A logit is the sum of its place's, a multiple of the policy's own guess, and trees."""

    places: Floats
    trust: float
    trees: PairTrees

    def probabilities(self, decisions: Decisions, slates: Places, own_logits: Floats) -> Floats:
        """Return the chance of taking each place of a slate, and then of taking nothing."""
        places = self.places.take(np.arange(slates.shape[1]), mode="clip")
        return outcomes(
            places + self.trust * own_logits + self.trees(decisions, slates), slates >= 0
        )


def outcomes(logits: Floats, shown: Flags) -> Floats:
    options = np.column_stack([np.where(shown, logits, -np.inf), np.zeros(len(logits))])
    return np.asarray(softmax(options, axis=1))


def fit_clicks(
    decisions: Decisions, items: Descriptions, slates: Places, own_logits: Floats, clicked: Flags
) -> ClickModel:
    shown, size = slates >= 0, slates.shape[1]
    happened = np.column_stack([clicked, ~clicked.any(axis=1)])

    def loss(weights: Floats) -> tuple[float, Floats]:
        probabilities = outcomes(weights[:size] + weights[size] * own_logits, shown)
        errors = probabilities[:, :size] - clicked
        gradient = np.append(errors.sum(axis=0), (errors * own_logits).sum())
        # A weak prior keeps the weights finite where everyone clicks, or nobody.
        value = -np.log(probabilities[happened] + 1e-300).sum() + 0.05 * weights @ weights
        return value / len(decisions), (gradient + 0.1 * weights) / len(decisions)

    weights = minimize(loss, np.zeros(size + 1), jac=True, method="L-BFGS-B").x
    linear = weights[:size] + weights[size] * own_logits

    def slopes(rows: Indices, scores: Floats) -> tuple[Floats, Floats]:
        probabilities = outcomes(linear[rows] + scores, shown[rows])[:, :size]
        return probabilities - clicked[rows], probabilities * (1 - probabilities)

    trees = fit_pair_trees(decisions, items, slates, slopes, CLICK_ROUNDS)
    return ClickModel(weights[:size], float(weights[size]), trees)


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
    coded = False

    def __init__(self, log: Log, sample: pl.DataFrame) -> None:
        super().__init__(log, sample)
        self.bars = [*self.bars, "(nothing taken)"]
        self.fits: dict[int, Fit] = {}  # by a target's key; from the sample, which comes first

    def marks(self, rows: pl.DataFrame) -> Matrix:
        return self.marks_of(_clicked(rows))

    def fit(self, sample: Decisions, executor: Executor) -> None:
        self.fit_behaviour(sample, BEHAVIOUR_ROUNDS)
        modelled = [MODELLED] if self.behaviour and not self.estimated else []
        self.assumptions = [*ASSUMPTIONS, *modelled]
        self.estimated = self.behaviour is not None

    def target_actions(self, decisions: Decisions, target: Target) -> TargetActions:
        offers, clicked = Offers(decisions, len(self.items)), _clicked(decisions.rows)[:, None]
        logged, *served = self._slates(decisions, offers, target)
        took = among(logged.items, clicked)
        if target.key not in self.fits:
            self.fits[target.key] = Fit(
                fit_clicks(decisions, self.described, logged.items, logged.logits, took)
            )
        model, scale = self.fits[target.key]

        # A column for each item of each of the policy's slates, and a last one for nothing.
        options = Shown._make(_and_nothing(np.hstack(parts)) for parts in zip(*served, strict=True))
        each = np.array(
            [model.probabilities(decisions, slate.items, slate.logits) for slate in served]
        )
        probabilities = np.hstack([*each[..., :-1], each[..., -1:].sum(axis=0)]) / len(served)
        shown, rare = self.shown_probabilities(decisions, offers, options.items)
        shown[:, -1], rare[:, -1] = 1, False
        # The same outcomes, as the logged slate had them.
        same = options.items[..., None] == _and_nothing(logged.items)[:, None]
        expected = (
            same * model.probabilities(decisions, logged.items, logged.logits)[:, None]
        ).sum(axis=2)
        covered, happened = same.any(axis=2) / shown, (options.items == clicked) / shown
        ratios = happened / np.maximum(expected, 1e-9)
        if scale is None:
            scale = odds_scale(probabilities * covered, probabilities * ratios)
            self.fits[target.key] = Fit(model, scale)

        row, column = np.nonzero(probabilities)
        spot = np.where(took.any(axis=1), took.argmax(axis=1), -1)[:, None]
        taken = Shown._make(picked(_and_nothing(part), spot)[:, 0] for part in logged)
        return SlateActions(
            row=row,
            probability=probabilities[row, column],
            options=self._outcomes(Shown._make(part[row, column] for part in options)),
            bar=self._bars(options.items[row, column]),
            taken=self._outcomes(taken),
            taken_bar=self._bars(taken.items),
            ratio=scale * (probabilities * ratios).sum(axis=1),
            unsupported=(probabilities * rare * (1 - covered)).sum(axis=1),
            surprise=(scale * ratios - covered)[row, column],
        )

    def propensities(self, decisions: Decisions) -> None:
        return None

    def best_single(
        self, log: Log, decisions: Decisions, advantage: Floats
    ) -> tuple[str, Target] | None:
        """Items rank by what their being taken earned, for each time that they were shown."""
        shown, clicked = Offers(decisions, len(self.items)).shown, _clicked(decisions.rows)
        took, count = clicked >= 0, len(self.bars)
        gain = advantage[took] - (advantage[~took].mean() if not took.all() else 0)
        times = np.bincount(self.bar[shown[shown >= 0]], minlength=count) + FEWEST_EFFECTIVE
        return self.ranked(log, np.bincount(self.bar[clicked[took]], gain, count) / times)

    def _slates(self, decisions: Decisions, offers: Offers, target: Target) -> list[Shown]:
        """Return the logged slates, and then one or several that the target would show."""
        size, sampler, random = target.size, target.sampler, np.random.default_rng(decisions.seed)
        sizes = [offers.shown.shape[1], *[size] * (MOST_OPTIONS if sampler.explores else 1)]
        slates = [
            Shown(np.full((len(decisions), n), -1, np.int32), *np.zeros((2, len(decisions), n)))
            for n in sizes
        ]
        for some, places, outputs in scored(target, decisions.rows):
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
    """Return the factor that makes the ratios average what they should, on the target's items."""
    return float((expected.sum() + 1) / (happened.sum() + 1))


def _clicked(rows: pl.DataFrame) -> Places:
    return rows[CLICKED].fill_null(-1).to_numpy()


def _and_nothing(matrix: np.ndarray) -> np.ndarray:
    return np.column_stack([matrix, np.full(len(matrix), -1, matrix.dtype)])


SLATES = replace(ITEMS, ratios=SlateRatios)

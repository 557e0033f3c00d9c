"""What the ratio models for items and for slates share."""

from abc import ABC
from concurrent.futures import Executor
from dataclasses import replace

import numpy as np
import polars as pl
from scipy.special import expit, gammaln

from nextbest.actions.catalogue import Listed, Places
from nextbest.actions.items import Described
from nextbest.arrays import Flags, Floats, Matrix
from nextbest.evaluation.ratios.choices import FLOOR, RARE
from nextbest.evaluation.ratios.model import RatioModel
from nextbest.evaluation.targets.items import RankedItems
from nextbest.evaluation.targets.target import ItemTarget
from nextbest.logs.log import Log, episode_uniform
from nextbest.models.behaviour.choices import CLOSE_ROUNDS, ROUGH_ROUNDS
from nextbest.models.behaviour.items import Offers, fit_item_behaviour
from nextbest.models.decisions import Decisions, Describer
from nextbest.models.pairs import Descriptions, PairTrees
from nextbest.tables.layout import AVAILABLE, LOGGED, PROPENSITY

MOST_PAIRS = 200_000_000  # of a row and a candidate, that a verdict scores
MOST_NAMED = 200  # items that the models and the report know one by one
MOST_FITTED = 50_000  # items that their descriptions are fitted on
MOST_MARKED = 8  # columns of an item's description that a history keeps
DRAWS = 8  # stand for all that an exploring policy might do in a row
_THINNING = 14  # a purpose of episode_uniform


class CatalogueRatios(RatioModel[ItemTarget], ABC):
    @classmethod
    def affordable(cls, log: Log) -> Log:
        assert log.items is not None
        offered = pl.col(AVAILABLE).list.len().cast(pl.Int64).fill_null(len(log.items))
        pairs = log.parts.select(offered.sum()).sum().item()
        if pairs <= MOST_PAIRS:
            return log
        share = max(MOST_PAIRS / pairs, 30 / log.size.episodes)
        return replace(
            log.where(episode_uniform(0, _THINNING) < share), counts=log.counts | {"thinned": 1}
        )

    def __init__(self, log: Log, sample: pl.DataFrame) -> None:
        super().__init__(log, sample)
        assert isinstance(log.actions, Described)
        assert log.items is not None
        self.actions, self.items = log.actions, log.items.drop(LOGGED)
        self.keys = log.item_names
        self.times = (
            log.items.select(pl.col(LOGGED).sum().over(self.keys.name)).to_series().to_numpy()
        )
        common = self.keys.gather(np.argsort(-self.times, kind="stable")[: (self.times > 0).sum()])
        named = common.unique(maintain_order=True).head(MOST_NAMED)
        self.bars = [*named, "(other items)", "(never logged)"]
        places = self.keys.cast(pl.Enum(named), strict=False).to_physical().cast(pl.Int64)
        self.bar = places.fill_null(len(named)).to_numpy() + (self.times == 0)
        self.described = self._describe()
        self.categorical = self.described.categorical
        self.behaviour: PairTrees | None = None  # where the log's candidates were not all alike
        self.warnings: list[str] = []
        if log.counts.get("thinned"):
            self.warnings.append(
                f"Rows have so many candidates that only {log.size.episodes:,} episodes were "
                "judged. Name each row's own with --available to have them all judged."
            )

    def _describe(self) -> Descriptions:
        logged = self.items.filter(self.times > 0)
        fitted = logged.gather_every(-(-len(logged) // MOST_FITTED))
        nothing = np.empty((len(self.items), 0), np.float32)
        features = Describer(fitted, self.actions.features, False)(self.items, nothing, nothing, 0)
        matrix = np.column_stack([features.state, self.bar]).astype(np.float32)
        return Descriptions(matrix, (*features.categorical, matrix.shape[1] - 1))

    def context(self, rows: pl.DataFrame) -> Matrix:
        return Listed(rows[AVAILABLE], len(self.items)).lengths[:, None].astype(np.float32)

    def marks_of(self, items: Places) -> Matrix:
        """An item's first features, and whether it is each of the commonest. -1 is no item."""
        features = np.delete(self.described.matrix[items], self.categorical, axis=1)
        own = self.bar[items, None] == np.arange(MOST_MARKED)
        marks = np.column_stack([np.ones(len(items)), features[:, :MOST_MARKED], own])
        return np.where(items[:, None] >= 0, marks, 0).astype(np.float32)

    def fit_behaviour(self, sample: Decisions, rounds: int) -> None:
        if not _at_random(sample, Offers(sample, len(self.items))):
            self.behaviour = fit_item_behaviour(sample, self.described, rounds)

    def fit(self, sample: Decisions, executor: Executor) -> None:
        # Beside logged propensities, the model only has to find gaps.
        self.fit_behaviour(sample, CLOSE_ROUNDS if self.estimated else ROUGH_ROUNDS)

    def shown_probabilities(
        self, seen: Decisions, offers: Offers, places: Places
    ) -> tuple[Floats, Flags]:
        """mu's probability of showing each of these items, and whether that is rare."""
        even = offers.even[:, None]
        probabilities = np.broadcast_to(even, places.shape)
        if self.behaviour:
            shifts = offers.shifts(self.behaviour(seen, offers.places))
            probabilities = expit(self.behaviour(seen, places) + shifts)
        # Without this row's own showing, an item that is unlogged by luck cancels out on average.
        elsewhere = self.times[places] - among(places, offers.shown)
        return np.maximum(probabilities, FLOOR * even), (probabilities < RARE * even) | (
            elsewhere == 0
        ) & self.lasting

    def ranked(self, log: Log, scores: Floats) -> tuple[str, ItemTarget] | None:
        """From a score for each bar. Only items that have a key and a bar of their own count."""
        if self.actions.key is None:
            return None
        named = min(MOST_NAMED, self.keys.filter(self.times > 0).n_unique())
        scores = np.append(scores[:named], [scores.min() - 1, scores.min() - 2])
        best = np.argsort(-scores[:named], kind="stable")[: self.actions.shown]
        return "|".join(self.bars[at] for at in best), RankedItems(scores[self.bar], log)

    @property
    def lasting(self) -> bool:
        """Whether an item is more than one row's record, so that it could be logged again."""
        return self.actions.key is not None or bool(self.times.max() > 1)

    def note_never_logged(self, share: float) -> None:
        if (
            share > 0
            and self.lasting
            and not any("never took" in warning for warning in self.warnings)
        ):
            amount = f"{share:.0%}" if share >= 0.01 else "Under 1%"
            self.warnings.append(
                f"{amount} of the policy's choices are items that the log never took, so that much "
                "of the estimate rests on a model of their features. To try them, serve with "
                "--explore."
            )


def among(places: Places, shown: Places) -> Flags:
    """Whether each item is one of its row's shown ones."""
    return np.asarray((places[..., None] == shown[:, None]).any(axis=2) & (places >= 0))


def picked(values: Floats | Matrix | Places, spots: np.ndarray) -> np.ndarray:
    return np.take_along_axis(values, spots, axis=1)


def _at_random(seen: Decisions, offers: Offers) -> bool:
    """Whether the logged propensities are those of a uniform draw, with or without its order."""
    logged = np.log(seen.rows[PROPENSITY].to_numpy())
    ordered = gammaln(offers.choices - offers.sizes + 1) - gammaln(offers.choices + 1)
    ways = (ordered, ordered + gammaln(offers.sizes + 1))
    return any(np.abs(logged - way).max() < 0.02 for way in ways)

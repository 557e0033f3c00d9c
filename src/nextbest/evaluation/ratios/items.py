"""Importance ratios for actions that are items with features."""

import numpy as np
import polars as pl

from nextbest.arrays import Floats, Matrix
from nextbest.evaluation.ratios.catalogue import DRAWS, CatalogueRatios, picked
from nextbest.evaluation.ratios.model import TargetActions, mean_advantages
from nextbest.evaluation.targets.target import ItemTarget
from nextbest.logs.log import Log
from nextbest.models.behaviour.items import Offers
from nextbest.models.decisions import Decisions
from nextbest.tables.layout import ACTION, PROPENSITY


class ItemRatios(CatalogueRatios):
    def marks(self, rows: pl.DataFrame) -> Matrix:
        return self.marks_of(rows[ACTION].to_numpy())

    def propensities(self, seen: Decisions) -> Floats:
        if not self.estimated:
            return seen.rows[PROPENSITY].to_numpy()
        offers = Offers(seen, len(self.items))
        return self.shown_probabilities(seen, offers, offers.shown)[0][:, 0]

    def best_single(
        self, log: Log, seen: Decisions, advantage: Floats
    ) -> tuple[str, ItemTarget] | None:
        bar = self.bar[seen.rows[ACTION].to_numpy()]
        return self.ranked(
            log, mean_advantages(seen, bar, len(self.bars), advantage, self.propensities(seen))
        )

    def target_actions(self, seen: Decisions, target: ItemTarget) -> TargetActions:
        offers, sampler = Offers(seen, len(self.items)), target.sampler
        draws = DRAWS if sampler.explores else 1
        # The logged item first, then the policy's: each with its chance and its score.
        items = np.empty((len(seen), 1 + draws), np.int32)
        probabilities, scores = np.empty((2, *items.shape))
        for some, places, outputs in target.scored(seen.rows):
            served = sampler.probabilities(outputs["scores"], places >= 0)
            marks = (np.arange(draws) + seen.uniforms[some, None]) / draws * (1 - 1e-9)
            drawn = (served.cumsum(axis=1)[:, None] > marks[..., None]).argmax(axis=2)
            logged = places == offers.shown[some]
            spots = np.column_stack([logged.argmax(axis=1), drawn])
            items[some], probabilities[some] = picked(places, spots), picked(served, spots)
            probabilities[some, 0] *= logged.any(axis=1)
            scores[some] = picked(outputs["scores"], spots)
        items[:, :1] = offers.shown

        usual, rare = self.shown_probabilities(seen, offers, items)
        logged = usual[:, 0] if self.estimated else seen.rows[PROPENSITY].to_numpy()
        ratio = probabilities[:, 0] / logged
        self.note_never_logged(float(np.mean(self.times[items[:, 1:]] == 0)))
        described = np.dstack([self.described.matrix[items], probabilities, scores]).astype(
            np.float32
        )
        return TargetActions(
            row=np.repeat(np.arange(len(seen)), draws),
            probability=np.full(len(seen) * draws, 1 / draws),
            options=described[:, 1:].reshape(-1, described.shape[2]),
            bar=self.bar[items[:, 1:]].ravel(),
            taken=described[:, 0],
            taken_bar=self.bar[items[:, 0]],
            ratio=ratio,
            unsupported=rare[:, 1:].mean(axis=1) - ratio * rare[:, 0],
        )

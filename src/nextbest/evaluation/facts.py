"""What a verdict takes from the log beside the sums."""

from dataclasses import dataclass
from typing import Any

import polars as pl

from nextbest.evaluation.ratios.model import RatioModel
from nextbest.evaluation.value_models import return_bounds
from nextbest.logs.log import Log
from nextbest.models.decisions import Decisions
from nextbest.tables.layout import ACTION, REWARD


@dataclass(frozen=True)
class Facts:
    gamma: float
    longest: int
    cut_off: int
    rewards: tuple[float, float]  # the lowest and highest of a decision
    returns: tuple[float, float]  # the same of an episode, in the sample
    ratios: RatioModel[Any]
    sign: int  # -1 where the reward was turned over to be maximised
    unit: str | None
    units: int
    misfit: str | None  # why the logged propensities cannot be right, if they cannot
    other: str = "the old rule"  # what the lift is over

    @property
    def bounds(self) -> tuple[float, float]:
        return return_bounds(*self.rewards, self.longest, self.gamma)


def facts_of(log: Log, ratios: RatioModel[Any], sample: Decisions, gamma: float) -> Facts:
    returns = sample.per_episode(gamma**sample.step * sample.reward)
    misfit = log.diagnosis.first("wrong_propensities")
    return Facts(
        gamma=gamma,
        longest=log.size.longest,
        cut_off=log.size.episodes - log.size.terminal,
        rewards=log.parts.extremes(pl.col(REWARD).filter(pl.col(ACTION).is_not_null())),
        returns=(returns.min(), returns.max()),
        ratios=ratios,
        sign=log.sign,
        unit=log.columns.unit,
        units=log.units,
        misfit=misfit.message if misfit else ratios.misfit,
    )

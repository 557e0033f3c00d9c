"""A limit on a mean total is a price on each unit of it (Altman, 1999)."""

from collections.abc import Mapping, Sequence

import numpy as np
from pydantic import Field

from nextbest.actions.space import ActionSpace
from nextbest.arrays import Floats
from nextbest.features.graph import Feed
from nextbest.policies.limits import Limit
from nextbest.settings import Settings

USES = "uses"  # a model's output, [row, limit on an outcome, action], in the form of Limit.charged


class Prices(Settings):
    each: tuple[float, ...]  # the reward that a unit of each limit is worth; 0 if it does not bind
    bounds: tuple[float, ...]  # each limit as a number, with "logged" worked out
    tie: float = Field(0, ge=0)  # priced scores within a few of this are tied, and split at random


class Charges:
    """What each action would use of each limit, and so what it is charged."""

    def __init__(
        self,
        actions: ActionSpace,
        costs: Mapping[str, float],
        limits: Sequence[Limit],
        bounds: Sequence[float],
    ) -> None:
        self._known = [
            None if limit.columns else limit.charged(actions, costs, bound)[None]
            for limit, bound in zip(limits, bounds, strict=True)
        ]
        self.modelled = any(known is None for known in self._known)

    def uses(self, outputs: Feed) -> list[Floats]:
        """For each limit, [row, action], with a single row where all rows are alike."""
        modelled = iter(outputs[USES].swapaxes(0, 1) if self.modelled else ())
        return [next(modelled).astype(float) if own is None else own for own in self._known]


def charge(uses: Sequence[Floats], prices: Sequence[float] | Floats) -> Floats:
    return sum((price * use for price, use in zip(prices, uses, strict=True)), np.zeros((1, 1)))

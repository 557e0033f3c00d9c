"""A limit on a mean total is a price on each unit of it (Altman, 1999)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import not_

import numpy as np
from pydantic import Field

from nextbest.actions.space import ActionSpace
from nextbest.arrays import Flags, Floats
from nextbest.errors import InputError
from nextbest.features.graph import Feed
from nextbest.policies.limits import LOGGED, Limit, check_terms
from nextbest.settings import Settings

# A model's output, [row, limit, action]: the use that is not known beforehand, which is that of
# outcomes and of later decisions. It is in the form of Limit.charged, and may omit the last limits.
USES = "uses"

# A limit may be passed by 5% on one log in ten, and a fifth of that is left for the prices' errors.
ALLOWED, ONE_IN_TEN = 0.04, 1.28
MOST_MARGIN = 0.25  # further inside a limit, the aim is often out of any policy's reach


def margin(error: Floats) -> Floats:
    """How far inside a limit to aim, given the standard error of its use, as shares of it."""
    return np.clip(ONE_IN_TEN * error - ALLOWED, 0, MOST_MARGIN)


class Prices(Settings):
    each: tuple[float, ...]  # the reward that a unit of each limit is worth; 0 if it does not bind
    bounds: tuple[float, ...]  # each limit as a number, with "logged" worked out
    missed: tuple[float, ...]  # what the log shows an episode to use, beyond the model's word
    tie: float = Field(0, ge=0)  # priced scores within a few of this are tied, and split at random
    lottery: tuple[float, ...] = ()  # log odds for exploring that the prices did not allow for
    errors: tuple[float, ...] = Field((), exclude_if=not_)  # of each use, as a share of its limit


@dataclass(frozen=True)
class Ledger:
    """Limits with their bounds as numbers, each as an upper limit on one total."""

    actions: ActionSpace
    costs: Mapping[str, float]
    limits: Sequence[Limit]
    bounds: Sequence[float]

    @cached_property
    def known(self) -> Floats:
        """[1, limit, action]: what a decision is sure to use, in any row."""
        known = np.zeros((1, len(self.limits), self.actions.count))
        for place, (limit, bound) in enumerate(zip(self.limits, self.bounds, strict=True)):
            if not limit.columns:
                known[0, place] = limit.charged(self.actions, self.costs, bound)
        return known

    @property
    def rooms(self) -> Floats:
        return np.array(list(map(Limit.room, self.limits, self.bounds)))

    @property
    def ruled_out(self) -> Flags:
        """Whether a limit allows none of some actions."""
        known = self.known[0]
        return np.asarray((self.rooms == 0) & (known.min(axis=1) == 0) & known.any(axis=1))

    @property
    def worded(self) -> list[str]:
        return list(map(Limit.worded, self.limits, self.bounds))

    def uses(self, outputs: Feed) -> Floats:
        """[row, limit, action], with a single row where all rows are alike."""
        if USES not in outputs:
            return self.known
        omitted = len(self.limits) - outputs[USES].shape[1]
        return np.asarray(self.known + np.pad(outputs[USES], ((0, 0), (0, omitted), (0, 0))))

    def only(self, places: Sequence[int]) -> "Ledger":
        limits, bounds = [self.limits[k] for k in places], [self.bounds[k] for k in places]
        return replace(self, limits=limits, bounds=bounds)

    def revised(self, asked: Sequence[Limit]) -> "Ledger":
        """Each of these moves the bound of the limit on the same thing, or else is added."""
        check_terms(self.actions, self.costs, tuple(asked))
        limits, bounds = list(self.limits), list(self.bounds)
        for new in asked:
            place = next((k for k, old in enumerate(limits) if self._alike(old, new)), len(limits))
            if new.bound is None:
                raise InputError(f'There is no log here, so "{LOGGED}" is unknown. Give a number.')
            if new.columns and (new.per or place == len(limits)):
                raise InputError(
                    f'The run has no model of "{new.title}" at that level. Give the limit to train.'
                )
            limits[place : place + 1], bounds[place : place + 1] = [new], [new.bound]
        return replace(self, limits=limits, bounds=bounds)

    def _alike(self, old: Limit, new: Limit) -> bool:
        same = (old.of, old.per, old.sign) == (new.of, new.per, new.sign)
        return same and bool((old.counted(self.actions) == new.counted(self.actions)).all())

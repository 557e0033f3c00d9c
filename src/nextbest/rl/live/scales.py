"""Scale observations and rewards from what a random policy saw, knowing that better will come."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nextbest.arrays import Flags, Floats
from nextbest.models.returns import returns_to_go
from nextbest.policy.features.blocks import Numbers, Scaling, fit_scaling
from nextbest.policy.features.encoder import AnyBlock, Encoder
from nextbest.policy.features.labels import MOST_ONE_HOT, Labels, Vocabulary
from nextbest.rl.live.environment import Column

LOOSE = 5.0  # bounds that are wider than this many times what was seen say little
HEADROOM = 3.0  # how far past the returns seen, in their own ranges, a better policy may go


def encoder_for(columns: Sequence[Column], seen: NDArray[np.float64]) -> Encoder:
    """Every value that a label's space allows gets a code, whether it was seen or not."""
    scalings = [_scaling(c, seen[:, at]) for at, c in enumerate(columns) if not c.label]
    blocks: list[AnyBlock] = [Numbers(scalings=tuple(scalings))] if scalings else []
    vocabularies = [
        Vocabulary(column=c.name, labels=tuple(map(str, range(int(c.low), int(c.high) + 1))))
        for c in columns
        if c.label
    ]
    for embedded in (False, True):
        if some := tuple(v for v in vocabularies if (len(v.labels) > MOST_ONE_HOT) == embedded):
            blocks.append(Labels(vocabularies=some, embedded=embedded))
    return Encoder(blocks=tuple(blocks))


def _scaling(column: Column, seen: Floats) -> Scaling:
    even = (column.high - column.low) / math.sqrt(12)  # the deviation, were the bounds filled
    first, varies = (seen[0], np.ptp(seen) > 0) if len(seen) else (0.0, False)
    if not varies:
        centre, spread = first, even if 0 < even < math.inf else max(abs(first), 1)
    elif not 0 < even < math.inf:
        return fit_scaling(column.name, seen)
    elif even <= LOOSE * seen.std():
        centre, spread = (column.low + column.high) / 2, even
    else:
        centre, spread = seen.mean(), LOOSE * seen.std()
    return Scaling(column=column.name, centre=centre, factor=1 / spread)


class RewardScale(NamedTuple):
    """The fields of Problem that describe returns."""

    offset: float = 0.0
    scale: float = 1.0
    lowest: float = 0.0
    highest: float = 0.0


def reward_scale(reward: Floats, terminal: Flags, last: Flags, gamma: float) -> RewardScale:
    """Steps are in order. Values start at 0, which makes a learner curious where steps cost."""
    if not reward.any():
        return RewardScale()
    horizon = _horizon(terminal, last, gamma)
    # Where no policy can change an episode's length, a constant reward only hides the rest.
    level = 0.0
    if (terminal.all() or not terminal.any()) and 0 < 5 * reward.std() < abs(reward.mean()):
        level = float(reward.mean())
    reward = reward - level
    returns = returns_to_go(reward, np.where(last, 0.0, gamma))
    attainable = np.concatenate([[0], reward[terminal], reward[~terminal] * horizon])
    spare = HEADROOM * np.abs(returns).max()
    lowest = min(returns.min(), max(attainable.min(), returns.min() - spare))
    highest = max(returns.max(), min(attainable.max(), returns.max() + spare))
    # What a horizon of such rewards adds up to, were their signs random.
    scale = np.sqrt(np.mean(reward**2 * np.where(terminal, 1, horizon)))
    scale = max(scale, (highest - lowest) / 10)
    offset = level * horizon
    return RewardScale(offset, float(scale), float(offset + lowest), float(offset + highest))


def _horizon(terminal: Flags, last: Flags, gamma: float) -> float:
    """How many rewards a value adds up."""
    lengths = np.diff(np.flatnonzero(last), prepend=-1)
    if len(lengths) > 1 and np.ptp(lengths) == 0 and terminal.sum() == len(lengths):
        return float((gamma ** np.arange(lengths[0])).sum())
    return 1 / (1 - gamma) if gamma < 1 else float(max(100, lengths.max(initial=len(last))))

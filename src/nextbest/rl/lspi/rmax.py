"""R-max: what has rarely been tried is taken to be as good as anything can be."""

from dataclasses import dataclass

import numpy as np

from nextbest.arrays import Flags, Indices
from nextbest.errors import InputError
from nextbest.rl.lspi.basis import Basis
from nextbest.rl.lspi.samples import Samples, States, as_states, numbers, whole

COUNTED_ROWS = 20_000  # at a time, since finding a cell may take a row of features


@dataclass(frozen=True)
class RMax:
    """Optimism (Brafman and Tennenholtz, 2002): what was seldom tried is taken to earn the most.

    Args:
        rmax: The highest reward.
        gamma: The discount.
        visits: How many samples make a state and an action known.
        cells: The basis in whose cells visits are counted; by default, the one that is fitted.

    Example:
        >>> hopeful = lspi.fit(samples[:3], basis, 2, rmax=lspi.RMax(rmax=5, gamma=0.5))
        >>> hopeful.values([1]).round(3).tolist()  # action 1 was never tried there
        [[1.0, 10.0]]
    """

    rmax: float
    gamma: float
    visits: int = 1
    cells: Basis | None = None

    def __post_init__(self) -> None:
        numbers("rmax", self.rmax)
        whole("visits", self.visits)
        if not 0 <= self.gamma < 1:
            raise InputError(
                f"R-max values the unknown at rmax / (1 - gamma), so it cannot take a gamma of "
                f"{self.gamma:g}. Use one from 0 to below 1, such as 0.99."
            )

    @property
    def vmax(self) -> float:
        """Where every reward is negative, the best that can happen is to end at once."""
        return max(self.rmax / (1 - self.gamma), self.rmax)


class Tracker:
    """Counts visits, and so tells which states and actions are known.

    Args:
        rmax: Says how many visits are needed.
        basis: Its cells are counted, unless `rmax` has its own.
        actions: How many actions there are.

    Example:
        >>> tracker = lspi.Tracker(lspi.RMax(rmax=5, gamma=0.5), basis, 2)
        >>> tracker.observe(samples[:3])
        >>> tracker.known_states([0, 1]).tolist()
        [True, False]
    """

    def __init__(self, rmax: RMax, basis: Basis, actions: int) -> None:
        self.rmax, self._basis = rmax, rmax.cells or basis
        self.counts = np.zeros((self._basis.size, actions), np.int64)

    def observe(self, samples: Samples) -> None:
        """Count the visits in these `samples`."""
        check_rewards(samples, self.rmax)
        self.counts = self.counts + visits_of(samples, self._basis, self.counts.shape[1])

    def known_pairs(self, states: States) -> Flags:
        """A row for each state, and a column for each action."""
        return self.counts[self._basis.cells(as_states(states))] >= self.rmax.visits

    def known_states(self, states: States, available: Flags | None = None) -> Flags:
        """A state is known when all its available actions are."""
        return np.asarray(~_unknown(self, states, available).any(axis=1))


def visits_of(samples: Samples, basis: Basis, actions: int) -> Indices:
    """A row for each cell, and a column for each action. A sample without weight is no visit."""
    counts = np.zeros((basis.size, actions), np.intp)
    for part in samples.slices(COUNTED_ROWS):
        np.add.at(counts, (basis.cells(part.state), part.action), (part.weight > 0).astype(np.intp))
    return counts


def check_rewards(samples: Samples, rmax: RMax) -> None:
    """A sample of k steps, whose discount is gamma^k, may hold up to k rewards."""
    steps = np.maximum((1 - samples.discount) / (1 - rmax.gamma), 1)
    most = rmax.rmax * np.where((samples.discount > 0) & (rmax.rmax > 0), steps, 1)
    if (above := samples.reward > most + 1e-9 * abs(most)).any():
        highest = samples.reward[above].max()
        raise InputError(
            f"rmax is {rmax.rmax:g}, but a sample has a reward of {highest:g}, so the unknown "
            f"would not look best. Set rmax to at least {highest:g}."
        )


def optimistic(samples: Samples, tracker: Tracker) -> Samples:
    """Plain samples whose system is the optimistic one: each unknown is an ending worth Vmax."""
    rows, vmax = np.arange(len(samples)), tracker.rmax.vmax
    others = _unknown(tracker, samples.state, samples.available)
    others[rows, samples.action] = False
    known = tracker.known_pairs(samples.state)[rows, samples.action]
    onward = _leads_to_known(samples, tracker)
    reward = np.where(known, samples.reward + ~onward * samples.discount * vmax, vmax)
    repeated, untried = np.nonzero(others)
    return samples[np.concatenate([rows, repeated])]._changed(
        action=np.concatenate([samples.action, untried]),
        reward=np.pad(reward, (0, len(untried)), constant_values=vmax),
        discount=np.pad(samples.discount * (known & onward), (0, len(untried))),
    )


def settled(samples: Samples, tracker: Tracker) -> Flags:
    """The samples that `optimistic` leaves as they are, now and after any further visits."""
    known = tracker.known_pairs(samples.state)[np.arange(len(samples)), samples.action]
    here = tracker.known_states(samples.state, samples.available)
    return np.asarray(known & here & _leads_to_known(samples, tracker))


def _unknown(tracker: Tracker, states: States, available: Flags | None) -> Flags:
    unknown = ~tracker.known_pairs(states)
    return unknown if available is None else unknown & np.asarray(available, bool)


def _leads_to_known(samples: Samples, tracker: Tracker) -> Flags:
    known: Flags = samples.discount == 0
    going = samples[~known]
    known[~known] = tracker.known_states(going.next_state, going.next_available)
    return known

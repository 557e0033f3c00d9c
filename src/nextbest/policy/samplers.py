"""Samplers select actions from a model's scores, and know the probability of each."""

from bisect import bisect
from itertools import accumulate
from math import exp
from typing import Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from nextbest.arrays import Flags, Floats, Indices
from nextbest.data.layout import MOST_SHOWN
from nextbest.settings import Settings

USUAL_EPSILON = 0.1  # enough for a journal to judge other policies, at a tenth of the gain
FLOOR = 0.25  # of an action's chance under even exploring, which focused exploring keeps
TIED = 14  # times `tie` behind the best; exp(-14) is under one in a million, and counts as 0

ActionValues = NDArray[np.floating]
SlatePlaces = NDArray[np.intp]  # places in a row's scores, and -1 where too few were available


class Sampler(Settings):
    """How scores become a choice.

    Attributes:
        name: "greedy" takes the best, "epsilon" is sometimes random, "softmax" draws by score, and
            "top-k" fills a slate. By default the learner picks, and mostly picks "greedy".
        epsilon: The share of decisions made at random; 0.1 under "epsilon".
        temperature: That of "softmax", in the units of the scores.
        k: How many items a slate has; by default, the most that the log showed.
    """

    name: Literal["greedy", "epsilon", "softmax", "top-k"] = "greedy"
    epsilon: float | None = Field(None, ge=0, le=1)
    temperature: float = Field(1.0, gt=0)
    k: int | None = Field(None, ge=1, le=MOST_SHOWN)

    draws_evenly: ClassVar[bool] = True  # when it explores

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.name == "greedy" and self.epsilon:
            raise ValueError('a greedy sampler takes no epsilon. Set name = "epsilon"')
        if self.name != "softmax" and self.temperature != 1:
            raise ValueError('only softmax takes a temperature. Set name = "softmax"')
        return self

    @property
    def random_share(self) -> float:
        if self.epsilon is None:
            return USUAL_EPSILON if self.name == "epsilon" else 0.0
        return self.epsilon

    @property
    def explores(self) -> bool:
        return self.name == "softmax" or self.random_share > 0

    def exploring(self, share: float) -> Self:
        """This sampler, overruled at random on a further share of decisions."""
        name = "epsilon" if self.name == "greedy" else self.name
        epsilon = share + (1 - share) * self.random_share
        return self.model_copy(update={"name": name, "epsilon": epsilon})

    def probabilities(self, scores: ActionValues, available: Flags, tie: float = 0.0) -> Floats:
        """Return [row, action] probabilities. A row with nothing available is all zeros.

        Under a price, scores within a few `tie` of the best are tied with it. They are split by a
        softmax with that temperature, so that a price can select a share of rows that all look
        alike.
        """
        masked = np.where(available, scores.astype(np.float64), -np.inf)
        if self.name == "softmax" or tie:
            behind = masked - masked.max(axis=1, keepdims=True, initial=np.finfo(np.float32).min)
            if self.name == "softmax":
                chances = np.exp(behind / self.temperature)
            else:
                chances = np.exp(
                    behind / tie, out=np.zeros(behind.shape), where=behind > -TIED * tie
                )
            chances /= np.maximum(chances.sum(axis=1, keepdims=True), 1)
        else:
            chances = np.zeros(scores.shape)
            chances[np.arange(len(scores)), masked.argmax(axis=1)] = available.any(axis=1)
        if share := self.random_share:
            chances = (1 - share) * chances + share * self.at_random(available)
        return np.asarray(chances)

    def explored(self, scores: ActionValues, available: Flags) -> Floats:
        """[row, action]: the part of each probability that is owed to exploring."""
        return self.random_share * self.at_random(available)

    def at_random(self, available: Flags) -> Floats:
        return np.asarray(available / np.maximum(available.sum(axis=1, keepdims=True), 1))

    def select(
        self, scores: ActionValues, available: Flags, random: np.random.Generator, tie: float = 0.0
    ) -> tuple[Indices, Floats]:
        """Draw each row's action. Its probability is 0 where none is available."""
        rows = np.arange(len(scores))
        if not (self.explores or tie):
            chosen = np.where(available, scores, -np.inf).argmax(axis=1)
            return chosen, available[rows, chosen].astype(float)
        chances = self.probabilities(scores, available, tie)
        chosen = sample_index(chances, random)
        return chosen, chances[rows, chosen]

    def select_one(
        self, scores: list[float], random: np.random.Generator, tie: float = 0.0
    ) -> tuple[int, float]:
        """`select` among one row's open actions. Arrays would cost more than the model does."""
        if self.name == "softmax" or not self.draws_evenly:
            every = np.ones((1, len(scores)), bool)
            chosen, chances = self.select(np.array([scores]), every, random, tie)
            return int(chosen[0]), float(chances[0])
        place = best = scores.index(most := max(scores))
        totals = None
        if tie and len(scores) > 1 and most - sorted(scores)[-2] < TIED * tie:
            odds = [exp((s - most) / tie) if most - s < TIED * tie else 0.0 for s in scores]
            totals = list(accumulate(odds))
            place = bisect(totals, random.random() * totals[-1])
        if (share := self.random_share) and random.random() < share:
            place = int(random.integers(len(scores)))
        greedy = odds[place] / totals[-1] if totals else place == best
        return place, (1 - share) * greedy + share / len(scores)

    def select_slates(
        self, scores: ActionValues, available: Flags, size: int, random: np.random.Generator
    ) -> tuple[SlatePlaces, NDArray[np.float64]]:
        """Draw a slate for each row, and return it with its probability.

        Softmax is the Plackett-Luce model, drawn by the Gumbel trick. The random share is of whole
        slates, drawn uniformly.
        """
        if not self.explores:
            return top(scores, available, size), np.ones(len(scores))
        ranks = scores.astype(np.float64)
        if self.name == "softmax":
            ranks = ranks / self.temperature + random.gumbel(size=scores.shape)
        at_random = random.random(len(scores)) < self.random_share
        ranks[at_random] = random.random((at_random.sum(), scores.shape[1]))
        slates = top(ranks, available, size)
        return slates, self.slate_probabilities(scores, available, slates)

    def slate_probabilities(
        self, scores: ActionValues, available: Flags, slates: SlatePlaces
    ) -> NDArray[np.float64]:
        """The chance of each row's slate, in that very order."""
        without_epsilon = self.model_copy(update={"epsilon": 0.0})
        rows, left = np.arange(len(scores)), available.copy()
        by_score, at_random = np.ones(len(scores)), np.ones(len(scores))
        for places in slates.T:
            filled = places >= 0
            by_score *= np.where(
                filled, without_epsilon.probabilities(scores, left)[rows, places], 1
            )
            at_random /= np.where(filled, left.sum(axis=1), 1)
            left[rows[filled], places[filled]] = False
        chances = (1 - self.random_share) * by_score + self.random_share * at_random
        # A long slate from a large catalogue is rarer than a float can say.
        return np.maximum(chances, np.finfo(float).tiny * self.explores)


class Lottery(Sampler):
    """Explores by odds that keep a policy's limits, where an even draw would break them."""

    log_odds: tuple[float, ...]  # of each action

    draws_evenly = False

    def at_random(self, available: Flags) -> Floats:
        return Sampler(name="softmax").probabilities(np.array([self.log_odds]), available)


class Focused(Sampler):
    """Explores most where the best action is in doubt, by inverse gap weighting.

    Of K actions, one that scores `gap` below the best has the chance 1 / (K + greed gap) (Foster
    and Rakhlin, 2020). A floor keeps the journal fit to judge any policy, and to show a change.
    """

    greed: float

    draws_evenly = False

    @classmethod
    def among(cls, share: float, gaps: Floats, count: float) -> Self:
        """The one that leaves the best action as often as even exploring would.

        `gaps` are a sample of those of the other actions, in rows that have about `count` in all.
        """
        usual = float(np.mean(gaps)) or 1.0
        low, high = 1e-9 / usual, 1e9 / usual
        for _ in range(50):
            greed = (low * high) ** 0.5
            is_more = _inverse_gap(share, greed, gaps, count).mean() > share / count
            low, high = (greed, high) if is_more else (low, greed)
        return cls(name="epsilon", epsilon=share, greed=greed)

    def chance(self, gaps: Floats, count: Any) -> Floats:
        return _inverse_gap(self.random_share, self.greed, gaps, count)

    def explored(self, scores: ActionValues, available: Flags) -> Floats:
        count = np.maximum(available.sum(axis=1, keepdims=True), 1)
        return np.asarray(available * self.chance(gaps_of(scores, available), count))

    def probabilities(self, scores: ActionValues, available: Flags, tie: float = 0.0) -> Floats:
        explored = self.explored(scores, available)
        rest = 1 - explored.sum(axis=1, keepdims=True)
        return np.asarray(explored + rest * Sampler().probabilities(scores, available, tie))


def _inverse_gap(share: float, greed: float, gaps: Floats, count: Any) -> Floats:
    return np.asarray(np.maximum(1 / (count + greed * gaps), FLOOR * share / count))


def gaps_of(scores: ActionValues, available: Flags) -> Floats:
    """How far each action lies behind its row's best. It is infinite for that, and if closed."""
    masked = np.where(available, scores.astype(np.float64), -np.inf)
    gaps = masked.max(axis=1, keepdims=True, initial=np.finfo(np.float32).min) - masked
    gaps[np.arange(len(gaps)), gaps.argmin(axis=1)] = np.inf
    return np.asarray(gaps)


def typical_gaps(scores: ActionValues, available: Flags) -> tuple[float, ...]:
    """The middle of each hundredth of the gaps, or none if they tell no row from another."""
    gaps = gaps_of(scores, available)
    if not len(gaps := gaps[np.isfinite(gaps)]) or not np.ptp(scores, axis=0).any():
        return ()
    return tuple(float(f"{x:.6g}") for x in np.quantile(gaps, np.arange(0.005, 1, 0.01)))


def top(scores: ActionValues, available: Flags, size: int) -> SlatePlaces:
    """The best places of each row, in order; the earlier of two that tie comes first."""
    rows, left = np.arange(len(scores)), np.where(available, scores, -np.inf)
    slates = np.empty((len(scores), size), np.intp)
    for place in range(size):
        best = left.argmax(axis=1)
        slates[:, place] = np.where(left[rows, best] == -np.inf, -1, best)
        left[rows, best] = -np.inf
    return slates


def sample_index(
    probabilities: NDArray[np.float64], random: np.random.Generator
) -> NDArray[np.intp]:
    """One index for each row, and never one whose probability is 0."""
    totals = probabilities.cumsum(axis=1)
    marks = random.random((len(totals), 1)) * totals[:, -1:]
    chosen: NDArray[np.intp] = (totals > marks).argmax(axis=1)
    return chosen

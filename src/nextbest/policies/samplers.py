"""Samplers turn scores into the probabilities with which actions are served."""

from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from nextbest.settings import Settings

USUAL_EPSILON = 0.1


class Sampler(Settings):
    name: Literal["greedy", "epsilon", "softmax", "top-k"] = "greedy"
    epsilon: float | None = Field(None, ge=0, le=1)  # the share of decisions made at random
    temperature: float = Field(1.0, gt=0)  # of softmax, in the units of the scores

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

    def probabilities(
        self, scores: NDArray[np.floating], available: NDArray[np.bool_]
    ) -> NDArray[np.float64]:
        """One row for each decision. A row with nothing available is all zeros."""
        masked = np.where(available, scores.astype(np.float64), -np.inf)
        if self.name == "softmax":
            best = masked.max(axis=1, keepdims=True, initial=np.finfo(np.float32).min)
            chances = np.exp((masked - best) / self.temperature)
            chances /= np.maximum(chances.sum(axis=1, keepdims=True), 1)
        else:
            chances = np.zeros(scores.shape)
            chances[np.arange(len(scores)), masked.argmax(axis=1)] = available.any(axis=1)
        if share := self.random_share:
            uniform = available / np.maximum(available.sum(axis=1, keepdims=True), 1)
            chances = (1 - share) * chances + share * uniform
        return np.asarray(chances)


def draw(probabilities: NDArray[np.float64], random: np.random.Generator) -> NDArray[np.intp]:
    """One index for each row, and never one whose probability is 0."""
    totals = probabilities.cumsum(axis=1)
    marks = random.random((len(totals), 1)) * totals[:, -1:]
    chosen: NDArray[np.intp] = (totals > marks).argmax(axis=1)
    return chosen

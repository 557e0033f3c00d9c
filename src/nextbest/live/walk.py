"""The training episodes. Each has its own seed, so its actions are enough to find the way back."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nextbest.actions.amounts import Amounts
from nextbest.live.environment import Environment, Observation, Reaction
from nextbest.progress import note


@dataclass
class Trail:
    """How far a run has come, as JSON."""

    steps: int = 0
    episodes: int = 0  # finished
    actions: list[Any] = field(default_factory=list)  # of the open episode
    earned: float = 0.0
    chosen: Any = None  # an action that the environment has not answered yet
    values: list[Any] = field(default_factory=list)  # the newest observation
    recent: list[float] = field(default_factory=list)  # returns since the last report


class Walk:
    """Actions are an agent's: an index, or amounts between -1 and 1."""

    def __init__(self, environment: Environment, first_seed: int, trail: Trail) -> None:
        self.environment, self._first_seed, self.trail = environment, first_seed, trail
        self.observation: Observation | None = None  # None between episodes
        actions = environment.actions
        if isinstance(actions, Amounts):
            low, half = np.array(actions.low), np.subtract(actions.high, actions.low) / 2
            self._in_units: Any = lambda amounts: low + half * (np.asarray(amounts, float) + 1)
            self._everything = None
        else:
            self._in_units = actions.labels.__getitem__
            self._everything = np.ones(len(actions.labels), bool)

    def available(self, observation: Observation) -> Any:
        return self._everything if observation.mask is None else observation.mask

    def begin(self) -> Observation:
        """Start an episode, or come back to where a checkpoint left it."""
        trail = self.trail
        observation, ended = self.environment.reset(self._first_seed + trail.episodes), False
        for action in trail.actions:
            if not ended:
                observation, _, _, ended = self.environment.step(self._in_units(action))
        if (trail.actions or trail.chosen is not None) and (
            ended or observation.values != trail.values
        ):
            note(f"{self.environment.name} does not repeat itself, so a new episode starts.")
            trail.actions, trail.earned, trail.chosen = [], 0.0, None
            return self.begin()
        self.observation, trail.values = observation, observation.values
        return observation

    def choose(self, action: Any) -> None:
        self.trail.chosen = action.tolist() if self._everything is None else int(action)

    def take(self) -> Reaction:
        return self.environment.step(self._in_units(self.trail.chosen))

    def count(self, outcome: Reaction) -> None:
        trail = self.trail
        trail.steps += 1
        trail.earned += outcome.reward
        trail.actions.append(trail.chosen)
        self.observation, trail.values, trail.chosen = (
            outcome.observation,
            outcome.observation.values,
            None,
        )
        if outcome.last:
            trail.recent.append(trail.earned)
            trail.episodes += 1
            self.observation, trail.actions, trail.earned = None, [], 0.0

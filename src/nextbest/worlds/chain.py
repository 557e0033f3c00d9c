"""Walks along a row of positions: the chain of Lagoudakis and Parr (2003), and a lock."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
import polars as pl
from gymnasium.spaces import Discrete
from numpy.typing import NDArray

COLUMNS: dict[str, Any] = {
    "episode": "walk",
    "action": "move",
    "reward": "reward",
    "propensity": "chance",
    "truncated": "all",
}
SUCCESS = 0.9  # otherwise a move goes the other way
LOGGED_STEPS = 25

Step = tuple[int, float, bool, bool, dict[str, Any]]


class Chain(gymnasium.Env[Any, Any]):
    """Positions count from 1. Move 0 is left and 1 is right. Each step from a paid one earns 1."""

    def __init__(self, length: int = 20, paid: Sequence[int] = (1, 20)) -> None:
        self.length = length
        self.rewards = np.isin(np.arange(1, length + 1), paid).astype(float)
        self.metadata = {"render_modes": [], "observation_names": ["position"]}
        self.observation_space = Discrete(length, start=1)
        self.action_space = Discrete(2)
        self.position = 1

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self.position = int(self.np_random.integers(1, self.length + 1))
        return self.position, {}

    def step(self, action: int) -> Step:
        reward = float(self.rewards[self.position - 1])
        self.position = int(self.moved(self.position, action, self.np_random))
        return self.position, reward, False, False, {}

    def moved(self, position: Any, move: Any, random: np.random.Generator) -> Any:
        right = (move == 1) == (random.random(np.shape(position)) < SUCCESS)
        return np.clip(position + 2 * right - 1, 1, self.length)

    def true_values(self, gamma: float) -> NDArray[np.float64]:
        """The optimal Q of each position and move, for a gamma below 1, by value iteration."""
        values = np.zeros((self.length, 2))
        for _ in range(int(np.log(1e-13) / np.log(max(gamma, 0.1))) + 1):
            walled = np.pad(values.max(axis=1), 1, mode="edge")
            beside = np.stack([walled[:-2], walled[2:]], axis=1)
            following = SUCCESS * beside + (1 - SUCCESS) * beside[:, ::-1]
            values = self.rewards[:, None] + gamma * following
        return values


class Lock(gymnasium.Env[Any, Any]):
    """One action at each position leads on, and the other back to the start.

    The right action at the last position opens the lock, which pays 1 and ends the episode.
    """

    def __init__(self, length: int = 20, combination_seed: int = 0) -> None:
        self.combination = np.random.default_rng(combination_seed).integers(2, size=length)
        self.metadata = {"render_modes": [], "observation_names": ["position"]}
        self.observation_space = Discrete(length, start=1)
        self.action_space = Discrete(2)
        self.position = 1

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self.position = 1
        return self.position, {}

    def step(self, action: int) -> Step:
        right = bool(action == self.combination[self.position - 1])
        opened = right and self.position == len(self.combination)
        self.position = self.position + 1 if right and not opened else 1
        return self.position, float(opened), opened, False, {}


def simulate(episodes: int, seed: int = 0) -> pl.DataFrame:
    """Random walks on the chain of 20. None ends; each is cut off."""
    chain, random = Chain(), np.random.default_rng(seed)
    moves = random.integers(2, size=(episodes, LOGGED_STEPS))
    visited = [random.integers(1, chain.length + 1, episodes)]
    for move in moves.T[:-1]:
        visited.append(chain.moved(visited[-1], move, random))
    positions = np.stack(visited, axis=1).ravel()
    return pl.DataFrame(
        {
            "walk": np.repeat(np.arange(1, episodes + 1), LOGGED_STEPS),
            "position": positions,
            "move": moves.ravel(),
            "chance": 0.5,
            "reward": chain.rewards[positions - 1],
        }
    )

"""A pendulum on a cart, to be kept upright by noisy pushes (Lagoudakis and Parr, 2003)."""

from typing import Any

import gymnasium
import numpy as np
import polars as pl
from gymnasium.spaces import Box, Discrete
from numpy.typing import NDArray

from nextbest.arrays import Floats

COLUMNS: dict[str, Any] = {
    "episode": "trial",
    "action": "push",
    "reward": "reward",
    "propensity": "chance",
}
GRAVITY, MASS, CART_MASS, LENGTH, SECONDS = 9.8, 2.0, 8.0, 0.5, 0.1
FORCES = np.array([-50.0, 0.0, 50.0])  # of pushes 0, 1 and 2
NOISE = 10.0
START = 0.2  # the largest angle and speed at the start


def _change(state: Floats, force: Floats) -> Floats:
    """A state holds the angle and the speed, on its last axis."""
    angle, speed = state.T
    share = 1 / (MASS + CART_MASS)
    swing = share * MASS * LENGTH * speed**2 * np.sin(2 * angle) / 2
    torque = GRAVITY * np.sin(angle) - swing - share * np.cos(angle) * force
    inertia = 4 * LENGTH / 3 - share * MASS * LENGTH * np.cos(angle) ** 2
    return np.array([speed, torque / inertia]).T


def pushed(state: Floats, push: Any, random: np.random.Generator) -> Floats:
    """One fourth-order Runge-Kutta step."""
    force = FORCES[push] + random.uniform(-NOISE, NOISE, np.shape(push))
    first = _change(state, force)
    second = _change(state + SECONDS / 2 * first, force)
    third = _change(state + SECONDS / 2 * second, force)
    fourth = _change(state + SECONDS * third, force)
    return np.asarray(state + SECONDS / 6 * (first + 2 * second + 2 * third + fourth))


def fallen(state: Floats) -> NDArray[np.bool_]:
    return np.abs(state[..., 0]) > np.pi / 2


class Pendulum(gymnasium.Env[Floats, Any]):
    """Passing the horizontal pays -1 and ends the episode. Every other step pays 0."""

    def __init__(self) -> None:
        self.metadata = {"render_modes": [], "observation_names": ["angle", "speed"]}
        bounds = np.array([np.pi, 15.0])  # beyond where a fall ends
        self.observation_space = Box(-bounds, bounds, dtype=np.float64)
        self.action_space = Discrete(len(FORCES))
        self.state = np.zeros(2)

    def reset(
        self, *, seed: int | None = None, options: Any = None
    ) -> tuple[Floats, dict[str, Any]]:
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-START, START, 2)
        return self.state.copy(), {}

    def step(self, action: int) -> tuple[Floats, float, bool, bool, dict[str, Any]]:
        self.state = pushed(self.state, action, self.np_random)
        fell = bool(fallen(self.state))
        return self.state.copy(), -1.0 if fell else 0.0, fell, False, {}


def simulate(episodes: int, seed: int = 0) -> pl.DataFrame:
    """Random pushes, until the pendulum falls."""
    random = np.random.default_rng(seed)
    trial, state = np.arange(1, episodes + 1), random.uniform(-START, START, (episodes, 2))
    steps = []
    while len(trial):
        push = random.integers(len(FORCES), size=len(trial))
        following = pushed(state, push, random)
        fell = fallen(following)
        seen = {"trial": trial, "angle": state[:, 0], "speed": state[:, 1]}
        done = {"push": push, "chance": 1 / len(FORCES), "reward": np.where(fell, -1.0, 0.0)}
        steps.append(pl.DataFrame(seen | done))
        trial, state = trial[~fell], following[~fell]
    return pl.concat(steps).sort("trial", maintain_order=True)

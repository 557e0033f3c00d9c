"""The samples and bases that the LSPI benchmarks share."""

import numpy as np

from nextbest.lspi import Polynomial, Radial, Samples
from nextbest.worlds import pendulum

CHAIN_BASIS = Polynomial(1, 20, degree=4)
PENDULUM_BASIS = Radial([-np.pi / 4, -1], [np.pi / 4, 1], count=3, width=1)


def chain_samples(chain, count, seed):
    random = np.random.default_rng(seed)
    position, move = random.integers(1, chain.length + 1, count), random.integers(2, size=count)
    following = chain.moved(position, move, random)
    return Samples(position, move, chain.rewards[position - 1], 0.9, following)


def pendulum_samples(episodes, seed):
    rows = pendulum.simulate(episodes, seed)
    state, reward = rows["angle", "speed"].to_numpy(order="c"), rows["reward"].to_numpy()
    return Samples(state, rows["push"], reward, 0.95 * (reward == 0), np.roll(state, -1, axis=0))


def square_samples(count, actions, seed=0):
    """Noisy steps in the unit square, whose far corner pays 1."""
    random = np.random.default_rng(seed)
    state, action = random.random((count, 2)), random.integers(actions, size=count)
    following = random.normal(state, 0.005)
    following += 0.02 * np.array([[1, 0], [0, 1], [-1, 0], [0, -1], [0, 0]])[action]
    following.clip(0, 1, out=following)
    return Samples(state, action, state.min(axis=1) > 0.9, 0.95, following)


def towards_the_corner(basis, actions):
    """Weights whose greedy policy steps along whichever side is shorter."""
    states = np.random.default_rng(1).random((100_000, 2))
    return (basis(states).T @ np.eye(actions)[states.argmin(axis=1)]).T

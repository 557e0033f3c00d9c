"""The tasks of Lagoudakis and Parr (2003) and a combination lock, on which LSPI is checked."""

import tempfile

import gymnasium
import numpy as np
import polars as pl

import nextbest
from nextbest.lspi import Polynomial, Radial, Samples
from nextbest.worlds import chain, pendulum

CHAIN_BASIS = Polynomial(1, 20, degree=4)
PENDULUM_BASIS = Radial([-np.pi / 4, -1], [np.pi / 4, 1], count=3, width=1)
LOCK_STEPS = 5000


def chain_samples(world, count, seed):
    random = np.random.default_rng(seed)
    position, move = random.integers(1, world.length + 1, count), random.integers(2, size=count)
    following = world.moved(position, move, random)
    return Samples(position, move, world.rewards[position - 1], 0.9, following)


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


def exact_chain_samples(world):
    """Every outcome of every move, weighted by its chance. States count from 0."""
    state, move, went = np.indices((world.length, 2, 2)).reshape(3, -1)
    following = np.clip(state + 2 * went - 1, 0, world.length - 1)
    chance = np.where(went == move, chain.SUCCESS, 1 - chain.SUCCESS)
    return Samples(state, move, world.rewards[state], 0.9, following, weight=chance)


def right_positions(world, model):
    """Where the model's move is optimal. In a tie, both are."""
    values, positions = world.true_values(0.9), np.arange(world.length)
    return values[positions, model.act(positions + 1)] > values.max(axis=1) - 1e-4


def balanced(pushes, trials, steps=3000):
    """The steps that each trial lasts. `pushes` takes states, and the trials that they are in."""
    random = np.random.default_rng(12345)
    states = random.uniform(-pendulum.START, pendulum.START, (trials, 2))
    standing, lasted = np.arange(trials), np.zeros(trials)
    for _ in range(steps):
        states = pendulum.pushed(states, pushes(states, standing), random)
        upright = ~pendulum.fallen(states)
        states, standing = states[upright], standing[upright]
        lasted[standing] += 1
        if not len(standing):
            break
    return lasted


def pushes_of(policy):
    def pushes(states, _):
        rows = pl.DataFrame(states, ["angle", "speed"], orient="row")
        return policy.outputs(rows)["scores"].argmax(axis=1)

    return pushes


class Over(BaseException):
    """Stops a run, as Ctrl-C would."""


class Watched(gymnasium.Wrapper):
    steps = 0

    def step(self, action):
        self.steps += 1
        outcome = super().step(action)
        if outcome[1] or self.steps == LOCK_STEPS:
            raise Over(self.steps if outcome[1] else None)
        return outcome


def first_opening(explore, seed):
    """The step at which `online` opens a new lock, warm-up included, or None."""
    env = Watched(gymnasium.wrappers.TimeLimit(chain.Lock(combination_seed=seed), 200))
    given = {"learner": {"name": "lspi", "explore": explore}, "live": {"evaluate_every": 10**6}}
    with tempfile.TemporaryDirectory() as folder:
        try:
            nextbest.online(env, folder, steps=LOCK_STEPS, seed=seed, **given)
        except Over as over:
            return over.args[0]
    raise AssertionError("the run ended early")

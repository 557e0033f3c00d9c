"""How well LSPI learns: python -m benchmarks.lspi_quality [--seeds N] [--runs N]"""

import argparse
import tempfile
from statistics import median

import gymnasium
import numpy as np
import polars as pl

import nextbest
from benchmarks import lspi_tasks as tasks
from benchmarks.common import print_table
from nextbest.learners.lspi.learner import LSPI
from nextbest.lspi import OneHot, Radial, Samples, fit
from nextbest.training.dataset import prepare
from nextbest.training.fit import to_policy
from nextbest.training.task import Task
from nextbest.worlds import chain, lending, pendulum

LOCK_STEPS = 5000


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


def by_default(world, episodes, seed):
    data = prepare(nextbest.read_log(world.simulate(episodes, seed), **world.COLUMNS), 0.99)
    return to_policy(LSPI().fit(Task(data)), data)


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


def chains(seeds):
    four, twenty, fifty = chain.Chain(4, (2, 3)), chain.Chain(), chain.Chain(50, (10, 41))
    values = fit(exact_chain_samples(four), OneHot(4), 2, damping=0).values(range(4))
    yield "chain of 4: largest error in Q", f"{np.abs(values - four.true_values(0.9)).max():.0e}"
    models = (fit(tasks.chain_samples(twenty, 5000, s), tasks.CHAIN_BASIS, 2) for s in seeds)
    optimal = sum(right_positions(twenty, model).all() for model in models)
    yield "chain of 20: optimal policies", f"{optimal} of {len(seeds)}"
    bumps = Radial(1, 50, count=10, width=4)
    models = (fit(tasks.chain_samples(fifty, 10_000, seed), bumps, 2) for seed in seeds)
    wrong = median(int((~right_positions(fifty, model)).sum()) for model in models)
    yield f"chain of 50: positions wrong, median of {len(seeds)}", wrong


def pendulums(seeds, runs):
    def spread(lasted):
        return f"{np.mean(lasted):,.0f} ± {np.std(lasted) / len(lasted) ** 0.5:,.0f}"

    basis = tasks.PENDULUM_BASIS
    weights = np.array([fit(tasks.pendulum_samples(1000, s), basis, 3).weights for s in seeds])

    def pushes(states, trials):
        return np.einsum("taf,tf->ta", weights[trials // 10], basis(states)).argmax(axis=1)

    lasted = balanced(pushes, 10 * len(seeds)).reshape(-1, 10).mean(axis=1)
    yield f"pendulum, the paper's basis: steps of 3,000, {len(seeds)} logs", spread(lasted)
    lasted = [balanced(pushes_of(by_default(pendulum, 700, seed)), 10).mean() for seed in runs]
    yield f"pendulum, the learner's defaults, 700 episodes: {len(runs)} logs", spread(lasted)


def locks(runs):
    for explore in ("rmax", "epsilon"):
        opened = [step for seed in runs if (step := first_opening(explore, seed))]
        span = f", at steps {min(opened):,} to {max(opened):,}" if opened else ""
        yield f"lock opened in 5,000 steps, {explore}", f"{len(opened)} of {len(runs)}{span}"


def loans(runs):
    gains = [lending.gain(lending.rule_of(by_default(lending, 3500, seed))) for seed in runs]
    yield f"lending, 3,500 episodes: gain, mean of {len(runs)}", f"{np.mean(gains):.2f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=50, help="for the paper's experiments")
    parser.add_argument("--runs", type=int, default=10, help="for those with the whole learner")
    given = parser.parse_args()
    seeds, runs = range(given.seeds), range(given.runs)
    rows = [*chains(seeds), *pendulums(seeds, runs), *locks(runs), *loans(runs)]
    print_table(["measure", "result"], rows)

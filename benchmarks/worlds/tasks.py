"""Gymnasium's tasks as logs of a good rule, with a share of `random` actions.

Values are plain returns, and `train` is left to choose its discount.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import gymnasium
import numpy as np
import polars as pl
from scipy import sparse

from benchmarks.worlds import ROLES, World, frame
from benchmarks.worlds.outside import ENDLESS, Tabular

TRIALS, TRIAL_SEED = 30, 10**9
# Each grid's name in Gymnasium, the steps at which it is cut off, and the sizes of a state's parts.
GRIDS = {
    "taxi": ("Taxi-v4", 200, (5, 5, 5, 4)),
    "lake": ("FrozenLake8x8-v1", 200, (8, 8)),
    "cliff": ("CliffWalkingSlippery-v1", 200, (4, 12)),
}
# The same, and a rule that does the task well from the columns of an observation.
CONTROLS = {
    "pole": ("CartPole-v1", 200, lambda x: 1 * (x.T @ [0.02, 0.1, 1, 0.3] > 0)),
    "car": ("MountainCar-v0", 200, lambda x: 2 * (x[1] > 0)),
    "acrobot": ("Acrobot-v1", 200, lambda x: 2 * (x[5] > x[4])),
}


@dataclass(frozen=True)
class Grid(Tabular):
    """A task whose transitions Gymnasium states, so values are exact."""

    name: str
    random: float
    gamma, settings = 1.0, {"gamma": None}

    @property
    def horizon(self):
        return GRIDS[self.name][1]

    @property
    def columns(self):
        return Tabular.columns | {"max_steps": self.horizon}

    @cached_property
    def task(self):
        return gymnasium.make(GRIDS[self.name][0]).unwrapped

    @property
    def start(self):
        return self.task.initial_state_distrib

    @cached_property
    def features(self):
        return frame(np.transpose(np.unravel_index(range(len(self.start)), GRIDS[self.name][2])))

    @cached_property
    def moves(self):
        """Rows of a pair, a chance, the next state or an ending, and a reward."""
        states, actions = len(self.start), self.task.action_space.n
        return np.array(
            [
                (state * actions + action, chance, states if ends else after, reward)
                for state, options in self.task.P.items()
                for action, moves in options.items()
                for chance, after, reward, ends in moves
            ]
        ).T

    def action_values(self, rule, steps=None, discount=1.0):
        (pair, chance, after, reward), values = self.moves, np.zeros(len(self.start) + 1)
        sums = sparse.csr_array((chance, (pair.astype(int), np.arange(len(pair)))))
        for _ in range(steps or self.horizon):
            q = (sums @ (reward + discount * values[after.astype(int)])).reshape(
                len(self.start), -1
            )
            values[:-1] = q.max(axis=1) if rule is None else (rule * q).sum(axis=1)
        return q

    @cached_property
    def optimum(self):
        """Under a faint discount, without which dawdling would tie with getting on."""
        q = self.action_values(None, ENDLESS, 0.995)
        return np.eye(q.shape[1])[q.argmax(axis=1)]

    @cached_property
    def usual(self):
        return (1 - self.random) * self.optimum + self.random / self.optimum.shape[1]

    def log(self, seed, size):
        env = gymnasium.make(GRIDS[self.name][0], max_episode_steps=self.horizon)
        states, rows = played(env, self.optimum.argmax(axis=1).take, self.random, seed, size)
        return self.features[states].hstack(rows.rename({"episode": "patient"}))


@dataclass(frozen=True)
class Control(World):
    """A task with a smooth state. `best` is the good rule's value, so a gain may pass 1."""

    name: str
    random: float
    gamma, settings = 1.0, {"gamma": None}
    columns: ClassVar = ROLES | {"episode": "episode", "propensity": "chance", "max_steps": 200}

    def env(self):
        return gymnasium.make(CONTROLS[self.name][0], max_episode_steps=CONTROLS[self.name][1])

    def played(self, random, seed, size):
        return played(self.env(), CONTROLS[self.name][2], random, seed, size)

    def log(self, seed, size):
        states, rows = self.played(self.random, seed, size)
        return frame(states).hstack(rows)

    def value(self, policy):
        envs, total = [self.env() for _ in range(TRIALS)], 0.0
        going = {env: env.reset(seed=TRIAL_SEED + at)[0] for at, env in enumerate(envs)}
        while going:
            # A good policy meets other states than the old rule did.
            actions = policy.predict(frame(np.array([*going.values()])), drifting="*")["action"]
            steps = {env: env.step(action) for env, action in zip(going, actions, strict=True)}
            total += sum(step[1] for step in steps.values())
            going = {env: step[0] for env, step in steps.items() if not any(step[2:4])}
        return total / TRIALS

    @cached_property
    def old(self):
        return self.played(self.random, TRIAL_SEED, 3 * TRIALS)[1]["reward"].sum() / (3 * TRIALS)

    @cached_property
    def best(self):
        return self.played(0, TRIAL_SEED, TRIALS)[1]["reward"].sum() / TRIALS


def played(env, rule, share, seed, episodes):
    """The states, and the other columns, of the rule with this share of random actions."""
    random, count, states, rows = np.random.default_rng(seed), int(env.action_space.n), [], []
    for episode in range(episodes):
        state, over = env.reset(seed=int(random.integers(2**31)))[0], False
        while not over:
            usual = int(rule(state))
            action = int(random.integers(count)) if random.random() < share else usual
            states.append(state)
            state, reward, ended, cut_off, _ = env.step(action)
            chance = share / count + (1 - share) * (action == usual)
            rows.append((episode, action, float(chance), float(reward)))
            over = ended or cut_off
    names = ["episode", "action", "chance", "reward"]
    return np.array(states), pl.DataFrame(rows, names, orient="row")

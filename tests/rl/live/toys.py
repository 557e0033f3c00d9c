"""Environments small enough to solve by hand."""

import os

import gymnasium
import numpy as np
from gymnasium import spaces


class Corridor(gymnasium.Env):
    """Rooms 1 to 3. Action 6 goes on, and pays `prize` out of the last; 5 stays; 7 pays 50 prizes.

    Action 7 is never allowed. FAULT="step 51" in the process's environment breaks that step.
    """

    observation_space = spaces.Discrete(3, start=1)
    action_space = spaces.Discrete(3, start=5)

    def __init__(self, prize=1.0):
        self.prize, self.steps, self.taken = prize, 0, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.room, self.age = int(self.np_random.integers(1, 3)), 0
        return self.room, {"action_mask": np.array([1, 1, 0], np.int8)}

    def step(self, action):
        self.steps, self.age = self.steps + 1, self.age + 1
        self.taken.append(action)
        if os.environ.get("FAULT") == f"step {self.steps}":
            raise RuntimeError("the belt snapped")
        ended = action == 6 and self.room == 3
        self.room = min(3, self.room + (action == 6))
        reward = self.prize * (50 if action == 7 else ended)
        if os.environ.get("FAULT") == f"nan {self.steps}":
            reward = float("nan")
        return self.room, reward, ended, self.age == 8, {"action_mask": np.array([1, 1, 0])}


class Pension(Corridor):
    """Pays 1 for ever, in pieces of two steps. The first `wait` steps pay nothing."""

    def __init__(self, prize=1.0, wait=0):
        super().__init__(prize)
        self.wait = wait

    def step(self, action):
        self.steps, self.age = self.steps + 1, self.age + 1
        return self.room, self.prize * (self.steps > self.wait), False, self.age == 2, {}


class Dial(gymnasium.Env):
    """One decision between 10 and 30, best at 25."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Box(10, 30, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return np.zeros(1), -((action[0] - 25) ** 2), True, False, {}


class Scripted(gymnasium.Env):
    """Gives the same answer to every step."""

    def __init__(self, observations=None, actions=None, seen=(0.0, 0.0), reward=1.0, **info):
        self.observation_space = spaces.Box(-1, 1, (2,)) if observations is None else observations
        self.action_space = actions or spaces.Discrete(2)
        self.answer = seen, reward, False, False, info

    def reset(self, *, seed=None, options=None):
        return np.zeros(2), {}

    def step(self, action):
        return self.answer

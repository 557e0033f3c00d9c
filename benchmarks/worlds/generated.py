"""Worlds drawn from a seed, whose optimal values are known exactly.

A customer has fixed traits, a level of interest that actions move, and a memory of the last three
contacts, which tire. Given the traits, that is a small Markov process, solved by backward
induction. A policy is scored by its exact regret at each decision of a panel of episodes.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.special import expit, softmax

from benchmarks.worlds import Rule, World, share

GAMMA = 0.99
TRAITS, LEVELS, MEMORIES = 5, 5, 8  # a memory has a bit for each of the last three decisions
CONTACTS = np.array([bin(memory).count("1") for memory in range(MEMORIES)])
SHAPES = "linear", "smooth", "sharp", "joint"
PANEL = 12_000  # decisions


class Customers(NamedTuple):
    traits: np.ndarray  # [customer, trait], standard normal
    label: np.ndarray
    useless: np.ndarray


@dataclass(frozen=True)
class Generated(World):
    seed: int
    horizon: int
    actions: int  # the first is to do nothing, and the others are contacts
    shape: str  # of what actions do
    late: bool  # whether all the reward comes at the end
    noise: float
    tails: str  # "normal", "heavy" or "rare"
    baseline: float  # the size of what no action changes
    useless: int  # columns
    skewed: bool
    labels: int
    rule: str  # "uniform", "leaning" or "script"
    straying: float  # the share of a script's decisions that are random
    propensities: bool
    leaving: float  # the chance that an episode ends early, at the lowest level
    tiring: float  # what each recent contact takes from the next
    hidden: bool = False  # whether the log lacks the column of recent contacts

    @classmethod
    def draw(cls, seed, one_step=False, **fixed):
        random = np.random.default_rng([seed, one_step])

        def pick(*options):
            return options[random.integers(len(options))]

        horizon = 1 if one_step else pick(2, 3, 4, 6, 6, 12, 12, 30)
        world = cls(
            seed=seed,
            horizon=horizon,
            actions=pick(2, 2, 3, 4, 6),
            shape=SHAPES[seed % len(SHAPES)],
            late=not one_step and pick(False, False, True),
            noise=pick(0.5, 1.0, 2.0),
            tails=pick("normal", "normal", "heavy", "rare" if one_step else "normal"),
            baseline=pick(0.3, 1.0, 3.0),
            useless=pick(0, 4, 10, 24),
            skewed=pick(False, True),
            labels=pick(1, 4, 12),
            rule=pick("uniform", "leaning", "script"),
            straying=pick(0.1, 0.25, 0.5),
            propensities=pick(True, True, False),
            leaving=pick(0.0, 0.2, 0.4) if horizon < 30 else 0.25,
            tiring=pick(0.0, 0.2, 0.4),
        )
        return replace(world, **fixed)

    @property
    def columns(self):
        roles = {"action": "action", "reward": "reward"}
        roles |= {"episode": "id"} if self.horizon > 1 else {"ignore": "id"}
        return roles | ({"propensity": "chance"} if self.propensities else {})

    def customers(self, count, random):
        traits, useless = (random.normal(size=(count, n)) for n in (TRAITS, self.useless))
        return Customers(traits, random.integers(self.labels, size=count), useless)

    def curve(self, people, purpose, shape):
        """A function of a few traits and the label, with a spread of about 1."""
        random = np.random.default_rng([self.seed, *purpose])
        a, b, c = (people.traits * random.choice([-1, 1], TRAITS)).T[random.permutation(TRAITS)[:3]]
        cut, joint = random.uniform(-0.7, 0.7, 3), random.integers(3)
        found = {
            "linear": 0.8 * a + 0.5 * b + 0.3 * c,
            "smooth": np.sin(1.5 * a + cut[0]) + 0.8 * np.tanh(b + c) + 0.3 * (b**2 - 1),
            "sharp": 1.6 * (a > cut[0]) + 2 * ((b > cut[1]) & (c > cut[2])) - 1.3,
            "joint": [
                np.sign((a - cut[0]) * (b - cut[1])),
                np.tanh(a + b) * c * 1.3,
                2 * (a**2 + (b - cut[1]) ** 2 + c**2 < 2.5) - 1.0,
            ][joint],
        }[shape]
        return found + (self.labels > 1) * random.normal(0, 0.4, self.labels)[people.label]

    def effects(self, people, purpose):
        """[customer, action]. Contacts have a part in common."""
        common = self.curve(people, (purpose, 0), self.shape)
        own = [self.curve(people, (purpose, each), self.shape) for each in range(1, self.actions)]
        levels = np.random.default_rng([self.seed, purpose]).normal(0, 0.3, self.actions - 1)
        mixed = (
            own[0][:, None] if self.actions == 2 else 0.6 * common[:, None] + 0.8 * np.array(own).T
        )
        return np.pad(mixed + levels, ((0, 0), (1, 0)))

    def dynamics(self, people):
        """The mean reward at the middle level, and the chance to rise: [who, memory, action]."""
        contact = np.arange(self.actions) > 0
        tired = self.tiring * (CONTACTS[:, None] - 1) * contact * (self.horizon > 1)
        base = sum(self.curve(people, (1, at), shape) for at, shape in enumerate(SHAPES)) / 2
        reward = (
            self.baseline * base[:, None, None] + 0.4 * self.effects(people, 2)[:, None] - tired
        )
        if self.tails == "rare":
            reward = expit(reward - 2.5)
        return reward, expit(0.8 * self.effects(people, 3)[:, None] - 2 * tired)

    def paid(self, reward, level, last):
        """The mean reward, given the level that the decision led to."""
        worth = (level - LEVELS // 2) * (self.horizon > 1)
        if self.late:
            return last * (reward + 2 + worth)
        return reward + (self.horizon > 1) * (0.5 + 0.25 * worth)

    def staying(self, level, step):
        return (step < self.horizon - 1) * (1 - self.leaving * (1 - level / (LEVELS - 1)) ** 2)

    def optimal_values(self, people):
        """Q of each step, as [customer, level, memory, action]."""
        reward, rise = (each[:, None].astype(np.float32) for each in self.dynamics(people))
        memory = (2 * np.arange(MEMORIES)[:, None] + (np.arange(self.actions) > 0)) % MEMORIES
        value, steps = np.zeros((len(reward), LEVELS, MEMORIES), np.float32), []
        for step in reversed(range(self.horizon)):
            q = 0
            for move, chance in ((1, rise), (-1, 1 - rise)):
                after = np.clip(np.arange(LEVELS) + move, 0, LEVELS - 1)
                level = after[:, None, None]
                stay = self.staying(level, step)
                later = GAMMA * stay * value[:, after][:, :, memory]
                q = q + chance * (self.paid(reward, level, 1 - stay) + later)
            steps.append(q.astype(np.float32))
            value = q.max(axis=-1)
        return steps[::-1]

    def old_rule(self, people, level):
        uniform = np.full((len(level), self.actions), 1 / self.actions)
        if self.rule == "uniform":
            return uniform
        random = np.random.default_rng([self.seed, 4])
        seen = np.column_stack([people.traits[:, :3], (level - 2) / 1.5])
        liking = seen @ random.normal(0, 0.5, (4, self.actions))
        if self.rule == "leaning":
            return softmax(liking, axis=1)
        script = np.eye(self.actions)[
            (np.sign(seen) @ random.normal(size=(4, self.actions))).argmax(1)
        ]
        return (1 - self.straying) * script + self.straying * uniform

    def table(self, people, step, level, memory, random):
        traits = np.exp(people.traits * [1.5, 0, 1, 0, 0]) if self.skewed else people.traits
        traits = np.where(np.arange(TRAITS) % 2 | (np.arange(TRAITS) > 2), people.traits, traits)
        useless = people.useless.copy()
        useless[:, ::2] = random.normal(size=useless[:, ::2].shape)  # half change at every step
        columns = {f"x{at}": each for at, each in enumerate(np.hstack([traits, useless]).T)}
        if self.labels > 1:
            columns["group"] = np.char.add("g", people.label.astype(str))
        if self.horizon > 1:
            columns |= {"month": np.full(len(level), step), "interest": level}
            columns |= {} if self.hidden else {"contacts": CONTACTS[memory]}
        return pl.DataFrame({"id": np.arange(len(level)), **columns})

    def play(self, people, seed, choose=None):
        """Each step's rows, and the states behind them. Two rules meet the same luck.

        `choose` takes the rows so far, of which the last have no action yet, and answers those.
        """
        random, everyone = np.random.default_rng([self.seed, seed]), np.arange(len(people.label))
        reward, rise = self.dynamics(people)
        level = random.integers(1, LEVELS - 1, len(everyone))
        memory, alive, past = np.zeros_like(level), np.ones(len(level), bool), []
        for step in range(self.horizon):
            rows = self.table(people, step, level, memory, random).filter(alive)
            chances, dice = self.old_rule(people, level), random.random((4, len(level)))
            action = (chances.cumsum(axis=1) > dice[0, :, None] * (1 - 1e-9)).argmax(axis=1)
            chance = chances[everyone, action]
            if choose:
                action[alive], chance[alive] = choose(past, rows)
            after = np.clip(
                level + np.where(dice[1] < rise[everyone, memory, action], 1, -1), 0, LEVELS - 1
            )
            stays = dice[2] < self.staying(after, step)
            mean = self.paid(reward[everyone, memory, action], after, ~stays)
            noise = {"heavy": random.standard_t(3, len(level)) / 3**0.5}.get(self.tails)
            noise = random.normal(size=len(level)) if noise is None else noise
            drawn = mean + self.noise * noise * (~stays | (not self.late))
            drawn = 1.0 * (dice[3] < mean) if self.tails == "rare" else drawn
            past.append(
                rows.with_columns(action=action[alive], chance=chance[alive], reward=drawn[alive])
            )
            yield past[-1], (everyone[alive], level[alive], memory[alive], action[alive])
            level, memory, alive = after, (2 * memory + (action > 0)) % MEMORIES, alive & stays
            if not alive.any():
                return

    def simulate(self, episodes, seed=0, policy=None):
        """A log of the old rule, or of a policy."""
        people = self.customers(episodes, np.random.default_rng([self.seed, seed, 1]))
        steps = self.play(people, seed, policy and chooser(policy))
        rows = pl.concat(rows for rows, _ in steps).sort("id", maintain_order=True)
        return rows if self.propensities else rows.drop("chance")

    @cached_property
    def panel(self):
        count = int(np.clip(PANEL // self.horizon, 600, 4000))
        people = self.customers(count, np.random.default_rng([self.seed, 5]))
        return people, self.optimal_values(people)

    def regret(self, choose=None):
        """What a rule loses in an episode, beside the optimum."""
        (people, values), lost = self.panel, 0.0
        for step, (_, (who, level, memory, action)) in enumerate(self.play(people, 10**6, choose)):
            q = values[step][who, level, memory]
            lost += GAMMA**step * float((q.max(axis=1) - q[np.arange(len(q)), action]).sum())
        return lost / len(people.label)

    def log(self, seed, size):
        """The seed that drew the world gives its first log."""
        return self.simulate(size, abs(seed - self.seed))

    def value(self, policy):
        return self.best - self.regret(chooser(policy))

    @cached_property
    def best(self):
        return float(self.panel[1][0][:, 1 : LEVELS - 1, 0].max(axis=-1).mean())

    @cached_property
    def old(self):
        return self.best - self.regret()

    def figures(self, policy, value):
        found = super().figures(policy, value)
        name = "gain"
        if self.horizon == 1:
            single = min(self.regret(lambda *_, a=action: (a, 1)) for action in range(self.actions))
            found[name := "gain over one action"] = share(value, self.best - single, self.best)
        return found | {f"{name}, {self.shape} effects": found[name]}


def by_trait(_):
    """A fixed policy to judge: the first contact for half of the customers."""
    return Rule(lambda rows: (rows["x1"] > 0).cast(pl.Int64))


def chooser(policy):
    def choose(past, rows):
        remembered = past if getattr(getattr(policy, "manifest", None), "history", None) else []
        rows = rows.with_columns(action=pl.lit(None, pl.Int64), reward=pl.lit(None, pl.Float64))
        answers = policy.predict(pl.concat([*remembered, rows], how="diagonal")).tail(len(rows))
        return answers["action"].to_numpy(), answers["probability"].to_numpy()

    return choose

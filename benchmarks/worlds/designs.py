"""Worlds that strain the verdict: by how their logs were made, or by what their rows hide."""

import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
import polars as pl
from scipy.special import expit, ndtri, softmax

from benchmarks.worlds import ROLES, OneStep, Panel, Rule, World, always, chances, drawn, picks
from benchmarks.worlds.generated import Generated

PANEL = 8_000


class Designed(OneStep):
    """One step of a generated world, whose customers a `design` turns into a log.

    In a third of the worlds, no action does anything. `fixed` are fields of `Generated`.
    """

    def __init__(self, design, seed, **fixed):
        self.design, self.stream = design, zlib.crc32(f"{design.__name__}{fixed}".encode())
        usual = {"tails": "normal", "useless": seed % 5}
        self.world = Generated.draw(seed, one_step=True, **usual | fixed)
        self.effect = self._start(seed)[0]
        self.columns = ROLES | DESIGN_COLUMNS.get(design, {})
        self.columns |= {"propensity": "chance"} if self.world.propensities else {}

    def _start(self, seed):
        random = np.random.default_rng([seed, self.stream])
        return random.choice([0, 0.4, 1.0]), random

    def customers(self, count, random):
        people, level = self.world.customers(count, random), np.full(count, 2)
        means = self.world.dynamics(people)[0][:, 0]
        means = means[:, :1] + self.effect * (means - means[:, :1])
        rows = self.world.table(people, 0, level, level, random).drop("id")
        return Panel(rows, means, self.world.old_rule(people, level))

    def log(self, seed, size):
        random = self._start(seed)[1]
        rows = self.design(self.world, self.customers(size, random), random)
        return rows if self.world.propensities else rows.drop("chance")

    @cached_property
    def panel(self):
        found = self.customers(PANEL, np.random.default_rng([self.world.seed, self.stream, 1]))
        return found._replace(usual=ramp(found.usual, 0.65)) if self.design is ramped else found


def logged(world, people, random, usual, action=None, added=0.0):
    action = drawn(usual, random) if action is None else action
    taken, count = (np.arange(len(action)), action), len(action)
    reward = people.means[taken] + added + world.noise * random.normal(size=count)
    if world.tails == "rare":
        reward = (random.random(count) < people.means[taken]).astype(float)
    return people.rows.with_columns(action=action, chance=usual[taken], reward=reward)


def plain(world, people, random):
    return logged(world, people, random, people.usual)


def ramp(usual, kept):
    """The old rule for a `kept` share of decisions, and no contact for the rest."""
    return kept * usual + (1 - kept) * np.eye(usual.shape[1])[0]


def ramped(world, people, random):
    """The contacts are ramped up while the reward drifts."""
    day, slope = random.integers(0, 28, len(people.rows)), random.normal(0, 2)
    usual = ramp(people.usual, np.where(day < 14, 0.3, 1.0)[:, None])
    return logged(world, people, random, usual, added=slope * day / 28).with_columns(day=day)


def by_store(world, people, random):
    """One action a store. Stores differ in size, in what they earn, and in what actions do."""
    count = random.choice([40, 80, 200])
    store = random.choice(count, len(people.rows), p=softmax(random.normal(0, 0.5, count)))
    action = random.integers(world.actions, size=count)
    added = random.normal(0, 0.5, count) + random.normal(0, 0.2, count) * (action > 0)
    rows = logged(world, people, random, people.usual, action[store], added[store])
    return rows.with_columns(store=store)


def thinned(world, people, random):
    """Rows that earned little are kept by chance, and weighted up."""
    rows = logged(world, people, random, people.usual)
    weight = np.where(rows["reward"] > rows["reward"].quantile(0.85), 1, random.choice([3, 8]))
    return rows.with_columns(weight=weight).filter(random.random(len(rows)) * weight < 1)


def skewed(world, people, random):
    """Few buy, and what they spend is log-normal."""
    rows, spread = logged(world, people, random, people.usual), random.choice([1.0, 1.5])
    spend = random.lognormal(-(spread**2) / 2, spread, len(rows))
    return rows.with_columns(reward=rows["reward"] * spend)


DESIGN_COLUMNS = {
    ramped: {"time": "day"},
    by_store: {"unit": "store"},
    thinned: {"weight": "weight"},
}


class ShortEpisodes(Generated):
    @classmethod
    def of(cls, seed):
        return cls.draw(seed, horizon=(2, 3, 4, 6)[seed // 4 % 4], useless=seed % 5, straying=0.5)

    def log(self, seed, size):
        return self.simulate(size, seed)


class Doses(World):
    """A dose whose best level follows a trait. The peak is flat, round or sharp."""

    def __init__(self, seed):
        (self.height, self.width, self.lean), _ = self._start(seed)
        self.columns = ROLES | {"continuous": True} | ({"propensity": 1.0} if seed % 2 else {})
        fresh = np.random.default_rng([seed, 3]).normal(size=(PANEL, 2))
        self.panel, self.x = pl.DataFrame(fresh, schema=["x", "z"]), fresh[:, 0]
        self.old = float(self.mean(self.x, np.linspace(0.005, 0.995, 100)[:, None]).mean())
        self.best = float(0.5 * self.x.mean() + self.height)

    @staticmethod
    def _start(seed):
        random = np.random.default_rng([seed, 2])
        shape = random.choice([0, 1, 1]), random.choice([0.06, 0.15, 0.3]), random.uniform(0, 0.15)
        return shape, random

    def mean(self, x, dose):
        off = (dose - 0.4 - self.lean * np.tanh(x)) / self.width
        return 0.5 * x + self.height * np.exp(-0.5 * off**2)

    def log(self, seed, size):
        random = self._start(seed)[1]
        x, dose = random.normal(size=size), random.random(size)
        rows = pl.DataFrame({"x": x, "z": random.normal(size=size), "action": dose})
        return rows.with_columns(reward=self.mean(x, dose) + random.normal(0, 0.5, size))

    def value(self, policy):
        return float(self.mean(self.x, picks(policy, self.panel)).mean())

    def good(self):
        return Rule(lambda rows: np.full(len(rows), 0.4))


@dataclass(frozen=True)
class Shoppers(OneStep):
    """About one shopper in fifty buys, and what they spend is log-normal."""

    columns: ClassVar = ROLES | {"propensity": "chance"}
    spread: float = 1.5

    @staticmethod
    def buying(rows):
        interest = rows["interest"].to_numpy()
        return expit(-4.2 + np.column_stack([0 * interest, 0.8 * interest, 0.3 - 0.5 * interest]))

    def shoppers(self, count, random):
        """With each one's median basket, and the old rule's chances."""
        rows = pl.DataFrame(random.normal(size=(count, 4)), schema=["interest", "wealth", "x", "y"])
        interest, wealth = rows["interest"].to_numpy(), rows["wealth"].to_numpy()
        usual = softmax(np.column_stack([0 * wealth, 0.5 * wealth, -0.3 * interest]), axis=1)
        return rows, 30 * np.exp(0.3 * wealth), usual

    def log(self, seed, size):
        random = np.random.default_rng(seed)
        rows, basket, usual = self.shoppers(size, random)
        taken = np.arange(size), drawn(usual, random)
        bought = random.random(size) < self.buying(rows)[taken]
        spend = bought * basket * random.lognormal(0, self.spread, size)
        return rows.with_columns(action=taken[1], chance=usual[taken], reward=spend)

    @cached_property
    def panel(self):
        rows, basket, usual = self.shoppers(100_000, np.random.default_rng([0, 2]))
        return Panel(rows, self.buying(rows) * basket[:, None] * np.exp(self.spread**2 / 2), usual)

    def good(self):
        return Rule(lambda rows: self.buying(rows).argmax(axis=1))


@dataclass(frozen=True)
class Subscribers(World):
    """Up to six monthly offers. Contact pays now, but tires people, and they leave.

    The optimum is not known, so `best` is the value of a good rule.
    """

    OFFERS: ClassVar = ("none", "email", "call", "discount", "upgrade")
    TIRING: ClassVar = np.array([0, 0.5, 1.0, 0.2, 0.7])
    columns: ClassVar = ROLES | {"episode": "subscriber", "propensity": "chance"}
    hidden: bool = False  # whether the log lacks how tired each one is

    @staticmethod
    def gains(rows):
        keen, thrift = rows["keen"].to_numpy(), rows["thrift"].to_numpy()
        each = [0 * keen, 2 + keen, 3 - 3 * keen, 5 * thrift - 1, 6 * keen - 2 * thrift - 1]
        return np.column_stack(each)

    def months(self, count, random, policy=None):
        """Each month's rows, and their mean rewards. Two policies meet the same luck."""
        thrift, keen = random.normal(size=(2, count))
        tired, alive = np.zeros(count), np.ones(count, bool)
        for month in range(6):
            seen = {"subscriber": np.arange(count), "month": month, "keen": keen, "thrift": thrift}
            seen |= {} if self.hidden else {"tired": tired}
            rows = pl.DataFrame(
                seen | dict(zip("wxyz", random.normal(size=(4, count)), strict=True))
            )
            gains = self.gains(rows)
            usual = chances(policy, rows, self.OFFERS) if policy else softmax(0.08 * gains, axis=1)
            taken = np.arange(count), (offer := drawn(usual, random))
            mean = 15 + 3 * keen - 3 * tired + gains[taken]
            paid = mean + random.normal(0, 6, count)
            done = {"action": pl.Series(self.OFFERS)[offer], "chance": usual[taken], "reward": paid}
            yield rows.with_columns(**done).filter(alive), mean[alive]
            tired = 0.6 * tired + self.TIRING[offer]
            keen = 0.7 * keen + 0.3 * (offer == 3) + random.normal(0, 0.7, count)
            alive = alive & (random.random(count) > expit(-2.6 + 0.6 * tired - 0.5 * keen))

    def log(self, seed, size):
        return pl.concat(rows for rows, _ in self.months(size, np.random.default_rng(seed)))

    def value(self, policy):
        months = self.months(count := 50_000, np.random.default_rng([0, 2]), policy)
        return float(sum(self.gamma**n * mean.sum() for n, (_, mean) in enumerate(months)) / count)

    @cached_property
    def old(self):
        return self.value(None)

    @cached_property
    def best(self):
        return self.value(self.good())

    def good(self):
        def choose(rows):
            later = (5 - rows["month"].to_numpy())[:, None] * 1.2 * self.TIRING
            return pl.Series(self.OFFERS)[(self.gains(rows) - later).argmax(axis=1)]

        return Rule(choose)


class FewStates(World):
    """A Markov process with unit noise, an old rule and a policy, all drawn from a seed.

    With a `lag`, action 1 also takes that much from the next reward, which no state shows.
    """

    STATES, ACTIONS = 4, 3
    columns: ClassVar = ROLES | {"episode": "id", "propensity": "chance"}

    def __init__(self, seed, steps, lag=0.0):
        random, self.steps, self.lag = np.random.default_rng([seed, steps]), steps, lag
        shape = self.STATES, self.ACTIONS
        self.moves = random.dirichlet(np.ones(self.STATES), shape)
        self.rewards = random.normal(size=shape)
        self.usual = softmax(random.normal(0, 0.5, shape), axis=1)
        self.pick = random.integers(self.ACTIONS, size=self.STATES)
        self.old, self.best = (float(self.values(each)[0].mean()) for each in (self.usual, None))

    def log(self, seed, size):
        random, frames, owed = np.random.default_rng(seed), [], 0
        state = random.integers(self.STATES, size=size)
        for _ in range(self.steps):
            action = drawn(self.usual[state], random)
            rows = {"id": np.arange(size), "state": state, "action": action}
            rows["chance"] = self.usual[state, action]
            rows["reward"] = self.rewards[state, action] - owed + random.normal(size=size)
            frames.append(pl.DataFrame(rows))
            state, owed = drawn(self.moves[state, action], random), self.lag * (action == 1)
        return pl.concat(frames).sort("id", maintain_order=True)

    def values(self, rule):
        """V before each step, and after the last. Without a rule, that of the optimum."""
        found = [np.zeros(self.STATES)]
        for later in range(self.steps):
            owed = self.lag * (np.arange(self.ACTIONS) == 1) * (later > 0)
            q = self.rewards + self.gamma * (self.moves @ found[0] - owed)
            found.insert(0, q.max(axis=1) if rule is None else (rule * q).sum(axis=1))
        return found

    def _chances(self, policy):
        return chances(policy, pl.DataFrame({"state": range(self.STATES)}), range(self.ACTIONS))

    def value(self, policy):
        return float(self.values(self._chances(policy))[0].mean())

    def good(self):
        return Rule(lambda rows: self.pick[rows["state"]])

    def least_error(self, policy, size):
        """From the variance of the efficient influence function, step by step."""
        if self.lag:
            return None
        rule, gamma = self._chances(policy), self.gamma
        new, old = self.values(rule), self.values(self.usual)
        met = reached = np.full(self.STATES, 1 / self.STATES)
        variance = np.var(new[0] - old[0])
        for step in range(self.steps):
            taken, wanted = met[:, None] * self.usual, reached[:, None] * rule
            ratio = wanted / taken
            following = gamma * (ratio[..., None] * new[step + 1] - old[step + 1])
            spread = (self.moves * following**2).sum(2) - (self.moves * following).sum(2) ** 2
            chosen = self.rewards + gamma * self.moves @ old[step + 1] - old[step][:, None]
            variance += (
                gamma ** (2 * step) * (taken * ((ratio - 1) ** 2 + spread + chosen**2)).sum()
            )
            met, reached = (np.einsum("sa,san", each, self.moves) for each in (taken, wanted))
        return float(variance / size) ** 0.5


def confounded(odds, seed, count):
    """The action does nothing. What is hidden moves its odds just as far as it may, and with the
    reward's noise, so the true lift of 0 lies at the lower end of the sharp bound."""
    random = np.random.default_rng(seed)
    x, noise = random.normal(size=(2, count))
    spread, level = np.where(x > 0, 2.0, 1.0), 1 / (1 + odds)
    # Among the rows that were acted on, the noise is normal. Among the others it is tilted.
    acted = random.random(count) < 0.5
    low = random.random(count) < odds * level
    tilted = ndtri(np.where(low, *random.uniform([0, level], [level, 1], (count, 2)).T))
    reward = x + spread * np.where(acted, noise, tilted)
    sharp = 0.5 * 1.5 * (odds - 1 / odds) * np.exp(-(ndtri(level) ** 2) / 2) / (2 * np.pi) ** 0.5
    return pl.DataFrame({"x": x, "action": acted, "reward": reward}), sharp


class Dip(World):
    """A dose's reward is a hill, with a narrow dip at the top that a wide window smooths over."""

    columns: ClassVar = ROLES | {"continuous": True, "propensity": 1.0}

    def __init__(self, seed):
        self.depth, doses = (0.2, 0.45)[seed % 2], np.linspace(0, 1, 2001)
        self.old, self.best = float(self.mean(doses).mean()), float(self.mean(doses).max())

    def mean(self, dose):
        return 1 - 4 * (dose - 0.5) ** 2 - self.depth * np.exp(-0.5 * ((dose - 0.5) / 0.025) ** 2)

    def log(self, seed, size):
        dose = (random := np.random.default_rng(seed)).random(size)
        return pl.DataFrame(
            {"action": dose, "reward": self.mean(dose) + random.normal(0, 0.5, size)}
        )

    def value(self, policy):
        return float(self.mean(picks(policy, pl.DataFrame({"x": [0]}))).mean())

    def good(self):
        return always(0.5)


@dataclass(frozen=True)
class Forgotten(World):
    """Three steps. The first row's sign is gone from the second, whose reward depends on it."""

    columns: ClassVar = ROLES | {"episode": "id", "propensity": 0.5}
    effect: float = -0.15  # of acting as the sign says
    gamma, old, best = 1.0, 0.0, 0.15

    def log(self, seed, size):
        random = np.random.default_rng(seed)
        offer, sign = random.random((size, 3)) < 0.5, random.choice([-1.0, 1.0], size)
        x, reward = np.column_stack([sign, np.zeros((size, 2))]), random.normal(0, 1, (size, 3))
        reward[:, 1] += self.effect * np.where(offer[:, 0], sign, -sign)
        cells = {"x": x.ravel(), "action": offer.ravel().astype(int), "reward": reward.ravel()}
        return pl.DataFrame({"id": np.repeat(np.arange(size), 3), **cells})

    def value(self, policy):
        offer = picks(policy, pl.DataFrame({"x": [-1.0, 1.0]}))
        return float(self.effect * np.where(offer, [-1, 1], [1, -1]).mean())

    def good(self):
        return Rule(lambda rows: (rows["x"].to_numpy() >= 0).astype(int))


@dataclass(frozen=True)
class Gap(OneStep):
    """The action gains a little, but loses much in the 1.5% of rows where it was never tried."""

    columns: ClassVar = ROLES | {"propensity": "chance"}

    @staticmethod
    def at(x):
        """The action's chance, and its effect."""
        return np.where(x > 2.17, 0, 0.5), np.where(x > 2.17, -3, 0.09)

    @cached_property
    def panel(self):
        x = ndtri((np.arange(PANEL) + 0.5) / PANEL)
        chance, effect = self.at(x)
        means, usual = np.column_stack([0 * x, effect]), np.column_stack([1 - chance, chance])
        return Panel(pl.DataFrame({"x": x}), means, usual)

    def log(self, seed, size):
        x = (random := np.random.default_rng(seed)).normal(size=size)
        chance, effect = self.at(x)
        taken = random.random(size) < chance
        rows = {"x": x, "action": taken.astype(int), "chance": np.where(taken, chance, 1 - chance)}
        return pl.DataFrame(rows | {"reward": effect * taken + random.normal(size=size)})

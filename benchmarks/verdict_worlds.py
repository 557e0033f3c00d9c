"""Families of logs for the verdict, each drawn from a seed, with the true lift of any policy.

A family gives a `Case`. Its truth is exact on a panel of fresh customers, which is large enough to
leave an error far below any interval.
"""

import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.special import softmax

from benchmarks.generated import World, chooser
from nextbest.policies.samplers import sample_index
from nextbest.worlds import slates as slate_world

PANEL = 8_000
ROLES = {"action": "action", "reward": "reward"}


class Case(NamedTuple):
    rows: pl.DataFrame
    columns: dict
    lift: Callable  # of a Policy, over the old rule


class Customers(NamedTuple):
    """One step of a generated world."""

    rows: pl.DataFrame
    means: np.ndarray  # [customer, action]
    usual: np.ndarray  # the old rule's probabilities


def customers(world, count, effect, random):
    """What actions do is scaled by `effect`."""
    people = world.customers(count, random)
    level = np.full(count, 2)
    means = world.dynamics(people)[0][:, 0]
    means = means[:, :1] + effect * (means - means[:, :1])
    rows = world.table(people, 0, level, level, random).drop("id")
    return Customers(rows, means, world.old_rule(people, level))


def one_step(seed, size, design, **fixed):
    """`design` turns customers into a log. In a third of the worlds, no action does anything."""
    random = np.random.default_rng([seed, zlib.crc32(f"{design.__name__}{fixed}".encode())])
    world = World.draw(seed, one_step=True, **{"tails": "normal", "useless": seed % 5} | fixed)
    effect = random.choice([0, 0.4, 1.0])
    rows, columns, usual = design(world, customers(world, size, effect, random), random)
    panel = customers(world, PANEL, effect, random)

    def lift(policy):
        chosen = panel.means[np.arange(PANEL), policy.predict(panel.rows)["action"].to_numpy()]
        return float(np.mean(chosen - (usual(panel) * panel.means).sum(axis=1)))

    if not world.propensities:
        return Case(rows.drop("chance"), ROLES | columns, lift)
    return Case(rows, ROLES | columns | {"propensity": "chance"}, lift)


def logged(world, people, random, chances, action=None, added=0.0):
    action = sample_index(chances, random) if action is None else action
    taken, count = (np.arange(len(action)), action), len(action)
    reward = people.means[taken] + added + world.noise * random.normal(size=count)
    if world.tails == "rare":
        reward = (random.random(count) < people.means[taken]).astype(float)
    return people.rows.with_columns(action=action, chance=chances[taken], reward=reward)


def plain(world, people, random):
    return logged(world, people, random, people.usual), {}, lambda panel: panel.usual


def ramped(world, people, random):
    """The contacts are ramped up while the reward drifts."""
    day, slope = random.integers(0, 28, len(people.rows)), random.normal(0, 2)
    early = np.append(1, np.zeros(world.actions - 1))
    kept = np.where(day < 14, 0.3, 1.0)[:, None]
    chances = kept * people.usual + (1 - kept) * early
    rows = logged(world, people, random, chances, added=slope * day / 28).with_columns(day=day)
    return rows, {"time": "day"}, lambda panel: 0.65 * panel.usual + 0.35 * early


def by_store(world, people, random):
    """One action a store. Stores differ in size, in what they earn, and in what actions do."""
    count = random.choice([40, 80, 200])
    store = random.choice(count, len(people.rows), p=softmax(random.normal(0, 0.5, count)))
    action = random.integers(world.actions, size=count)
    added = random.normal(0, 0.5, count) + random.normal(0, 0.2, count) * (action > 0)
    rows = logged(world, people, random, people.usual, action[store], added[store])
    return rows.with_columns(store=store), {"unit": "store"}, lambda panel: panel.usual


def thinned(world, people, random):
    """Rows that earned little are kept by chance, and weighted up."""
    rows = logged(world, people, random, people.usual)
    weight = np.where(rows["reward"] > rows["reward"].quantile(0.85), 1, random.choice([3, 8]))
    rows = rows.with_columns(weight=weight).filter(random.random(len(rows)) * weight < 1)
    return rows, {"weight": "weight"}, lambda panel: panel.usual


def skewed(world, people, random):
    """Few buy, and what they spend is log-normal."""
    rows, spread = logged(world, people, random, people.usual), random.choice([1.0, 1.5])
    spend = random.lognormal(-(spread**2) / 2, spread, len(rows))
    return rows.with_columns(reward=rows["reward"] * spend), {}, lambda panel: panel.usual


def episodes(seed, size):
    world = World.draw(seed, horizon=(2, 3, 4, 6)[seed // 4 % 4], useless=seed % 5, straying=0.5)
    rows = world.simulate(size // 2, seed)
    return Case(rows, world.columns, lambda policy: world.regret() - world.regret(chooser(policy)))


def amounts(seed, size):
    """A dose whose best level follows a trait. The peak is flat, round or sharp."""
    random = np.random.default_rng([seed, 2])
    height, width = random.choice([0, 1, 1]), random.choice([0.06, 0.15, 0.3])
    lean = random.uniform(0, 0.15)

    def mean(x, dose):
        return 0.5 * x + height * np.exp(-0.5 * ((dose - 0.4 - lean * np.tanh(x)) / width) ** 2)

    x, dose = random.normal(size=size), random.random(size)
    rows = {"x": x, "z": random.normal(size=size), "action": dose}
    rows["reward"] = mean(x, dose) + random.normal(0, 0.5, size)
    panel = pl.DataFrame(random.normal(size=(PANEL, 2)), schema=["x", "z"])
    fresh, doses = panel["x"].to_numpy(), np.linspace(0.005, 0.995, 100)[:, None]

    def lift(policy):
        chosen = policy.predict(panel)["action"].to_numpy()
        return float(mean(fresh, chosen).mean() - mean(fresh, doses).mean())

    logs_density = {"propensity": 1.0} if seed % 2 else {}
    return Case(pl.DataFrame(rows), ROLES | {"continuous": True} | logs_density, lift)


def slates(seed, size):
    rule = (slate_world.logging_rule, slate_world.random_rule)[seed % 2]

    def lift(policy):
        return slate_world.true_value(slate_world.rule_of(policy)) - slate_world.true_value(rule)

    return Case(slate_world.simulate(size // 2, seed, rule), slate_world.COLUMNS, lift)


FAMILIES = {
    "plain": lambda seed, size: one_step(seed, size, plain, straying=0.5),
    "trends": lambda seed, size: one_step(seed, size, ramped, rule="uniform"),
    "units": lambda seed, size: one_step(seed, size, by_store, rule="uniform", actions=2),
    "weights": lambda seed, size: one_step(seed, 3 * size, thinned, straying=0.5),
    "tails": lambda seed, size: one_step(seed, size, skewed, tails="rare", straying=0.5),
    "overlap": lambda seed, size: one_step(seed, size, plain, rule="script", straying=0.15),
    "episodes": episodes,
    "amounts": amounts,
    "slates": slates,
}

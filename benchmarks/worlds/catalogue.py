"""Worlds of items that no log showed, and of sparse ids. The old rule chooses at random."""

from typing import ClassVar

import numpy as np
import polars as pl
from scipy.special import expit

from benchmarks.worlds import ROLES, OneStep, Panel, World, picks

GENRES = np.array(["drama", "comedy", "crime", "news", "sport", "music"])
TRAITS, OFFERED, NEW_ITEMS, PANEL = 4, 10, 300, 4000


def described(count, random, prefix):
    """Traits and a genre that matter, a price or budget, and two columns that do not."""
    numbers = {f"{prefix}{n}": random.normal(size=count) for n in range(TRAITS + 2)}
    money = random.lognormal(3, 0.5, count).round(2)
    return pl.DataFrame(
        {**numbers, f"{prefix}_genre": random.choice(GENRES, count), f"{prefix}_money": money}
    )


def match(users, items):
    return sum(users[f"u{n}"] * items[f"i{n}"] for n in range(TRAITS)).to_numpy() / TRAITS**0.5


def ratings(users, items, random):
    mean = match(users, items)
    return mean, mean + random.normal(size=len(mean))


def clicks(users, items, random):
    same = (users["u_genre"] == items["i_genre"]).to_numpy()
    dear = np.log((items["i_money"] / users["u_money"]).to_numpy())
    mean = expit(-2.5 + 0.7 * match(users, items) + 1.2 * same - 0.6 * dear)
    return mean, (random.random(len(mean)) < mean) * 1.0


def sales(users, items, random):
    distance = sum((users[f"u{n}"] - items[f"i{n}"]) ** 2 for n in range(2)).to_numpy()
    price = items["i_money"].to_numpy()
    bought = np.exp(-distance / 2) * expit(3 - 3 * price / users["u_money"].to_numpy())
    return bought * price, (random.random(len(price)) < bought) * price


def offers(rows, items, random):
    """Different items for each row."""
    return np.argsort(random.random((rows, items)), axis=1)[:, :OFFERED]


class NewItems(World):
    """The log offers only the first `logged` items, and a policy chooses among the others.

    `outcome` gives the mean and the drawn reward of users for items.
    """

    def __init__(self, outcome, logged, seed):
        self.outcome, self.logged, random = outcome, logged, np.random.default_rng([seed, 1])
        self.items = described(logged + NEW_ITEMS, random, "i").with_row_index("item")
        self.columns = {"action": "item", "reward": "reward", "available": "offered"}
        self.columns |= {"propensity": 1 / OFFERED, "action_features": self.items}
        users, self.offered = (
            described(PANEL, random, "u"),
            logged + offers(PANEL, NEW_ITEMS, random),
        )
        self.rows = users.with_columns(offered=pl.Series(self.offered).arr.to_list())
        each = (outcome(users, self.items[column], random)[0] for column in self.offered.T)
        self.means = np.column_stack(list(each))
        self.old, self.best = float(self.means.mean()), float(self.means.max(axis=1).mean())

    def log(self, seed, size):
        random = np.random.default_rng(seed)
        users, offered = described(size, random, "u"), offers(size, self.logged, random)
        return users.with_columns(
            item=offered[:, 0],
            offered=pl.Series(np.sort(offered)).arr.to_list(),
            reward=self.outcome(users, self.items[offered[:, 0]], random)[1],
        )

    def value(self, policy):
        return float(self.means[self.offered == picks(policy, self.rows)[:, None]].mean())


class SparseIds(OneStep):
    """Each id leans towards one of three actions. A few ids are common, and most are rare.

    The `kind` of their column is "label", "list" or "map".
    """

    columns: ClassVar = ROLES | {"propensity": 1 / 3}

    def __init__(self, kind, seed, distinct=2000):
        self.kind, random = kind, np.random.default_rng([seed, 1])
        self.leanings = random.normal(size=(distinct, 3))
        self.panel = self.people(PANEL, random)

    def people(self, count, random):
        popularity = 1 / (20 + np.arange(len(self.leanings)))
        shape = count, 1 if self.kind == "label" else 6
        ids = random.choice(len(popularity), shape, p=popularity / popularity.sum())
        scores = random.uniform(-1, 2, shape) if self.kind == "map" else np.ones(shape)
        means = (self.leanings[ids] * scores[..., None]).sum(axis=1) / shape[1] ** 0.5
        cells = pl.DataFrame({"key": ids.ravel(), "value": scores.ravel()})
        cells = cells.with_columns(key="id" + pl.col("key").cast(pl.String))
        seen = cells.to_struct() if self.kind == "map" else cells["key"]
        seen = seen if self.kind == "label" else seen.reshape(shape).arr.to_list()
        rows = pl.DataFrame({"seen": seen, "age": random.normal(size=count)})
        return Panel(rows, means, np.full(3, 1 / 3))

    def log(self, seed, size):
        random = np.random.default_rng(seed)
        people, action = self.people(size, random), random.integers(3, size=size)
        reward = people.means[np.arange(size), action] + random.normal(size=size) / 2
        return people.rows.with_columns(action=action, reward=reward)

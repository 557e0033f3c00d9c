"""How well policies choose among items that they never saw, and from sparse ids.

The gain is 0 for choosing at random and 1 for the best choice, on fresh rows.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl
from scipy.special import expit

import nextbest
from benchmarks.common import print_table

GENRES = np.array(["drama", "comedy", "crime", "news", "sport", "music"])
TRAITS, OFFERED, FRESH_ROWS = 4, 10, 4000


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


def share_of_gain(means, chosen):
    own, usual = means[np.arange(len(means)), chosen].mean(), means.mean()
    return (own - usual) / (means.max(axis=1).mean() - usual)


def new_items(world, logged, rows, seed, **settings):
    """Train where only the first `logged` items were on offer; choose among 300 others."""
    random = np.random.default_rng(seed)
    items = described(logged + 300, random, "i").with_row_index("item")
    users, offered = described(rows, random, "u"), offers(rows, logged, random)
    table = users.with_columns(
        item=offered[:, 0],
        offered=pl.Series(np.sort(offered)).arr.to_list(),
        reward=world(users, items[offered[:, 0]], random)[1],
    )
    columns = {
        "action": "item",
        "reward": "reward",
        "available": "offered",
        "propensity": 1 / OFFERED,
    }
    run = trained(nextbest.read_log(table, action_features=items, **columns), seed, **settings)
    users, offered = described(FRESH_ROWS, random, "u"), logged + offers(FRESH_ROWS, 300, random)
    chosen = run.policy.predict(users.with_columns(offered=pl.Series(offered).arr.to_list()))
    means = np.column_stack([world(users, items[column], random)[0] for column in offered.T])
    return share_of_gain(means, (offered == chosen["action"].to_numpy()[:, None]).argmax(axis=1))


def sparse_ids(kind, distinct, rows, seed, **settings):
    """Each id leans towards one of three actions. A few ids are common, and most are rare."""
    random = np.random.default_rng(seed)
    leanings = random.normal(size=(distinct, 3))
    popularity = 1 / np.arange(20, distinct + 20)

    def people(count):
        ids = random.choice(
            distinct, (count, 1 if kind == "label" else 6), p=popularity / popularity.sum()
        )
        scores = random.uniform(-1, 2, ids.shape) if kind == "map" else np.ones(ids.shape)
        means = (leanings[ids] * scores[..., None]).sum(axis=1) / ids.shape[1] ** 0.5
        cells = pl.DataFrame({"key": ids.ravel(), "value": scores.ravel()})
        cells = cells.with_columns(key="id" + pl.col("key").cast(pl.String))
        seen = cells.to_struct() if kind == "map" else cells["key"]
        seen = seen if kind == "label" else seen.reshape(ids.shape).arr.to_list()
        return pl.DataFrame({"seen": seen, "age": random.normal(size=count)}), means

    (table, means), action = people(rows), random.integers(3, size=rows)
    reward = means[np.arange(rows), action] + random.normal(size=rows) / 2
    table = table.with_columns(action=action, reward=reward)
    log = nextbest.read_log(table, action="action", reward="reward", propensity=1 / 3)
    table, means = people(FRESH_ROWS)
    chosen = trained(log, seed, **{"learner": "dqn"} | settings).policy.predict(table)
    return share_of_gain(means, chosen["action"].to_numpy())


def trained(log, seed, **settings):
    with tempfile.TemporaryDirectory() as folder:
        return nextbest.train(log, Path(folder) / "run", seed=seed, **settings)


CASES = {
    "new items: noisy ratings, 200 items logged": (new_items, ratings, 200),
    "new items: noisy ratings, 40 items logged": (new_items, ratings, 40),
    "new items: clicks, 200 items logged": (new_items, clicks, 200),
    "new items: sales, 200 items logged": (new_items, sales, 200),
    "a label with 2,000 values": (sparse_ids, "label", 2000),
    "lists from 2,000 ids": (sparse_ids, "list", 2000),
    "maps from 2,000 ids": (sparse_ids, "map", 2000),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=40_000)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()

    def row(name, case, *arguments):
        started = time.process_time()
        gains = [case(*arguments, options.rows, seed) for seed in range(options.seeds)]
        seconds = (time.process_time() - started) / options.seeds
        return name, f"{np.mean(gains):.2f}", f"{min(gains):.2f}", f"{seconds:.0f}"

    header = ("world", "mean gain", "lowest", "CPU seconds a run")
    print_table(header, (row(name, *case) for name, case in CASES.items()))


if __name__ == "__main__":
    main()

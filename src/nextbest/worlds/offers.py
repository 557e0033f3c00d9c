"""A shop sent each customer an e-mail, a voucher or nothing, at random, and noted the profit.

An e-mail works on those who ordered lately. A voucher wins back those who have lapsed, unless they
are members. Each offer puts the others off, so no single one suits everybody.
"""

from typing import Any

import numpy as np
import polars as pl

from nextbest.arrays import Floats

COLUMNS: dict[str, Any] = {"action": "offer", "reward": "profit", "propensity": "1/3"}
OFFERS = ("none", "email", "voucher")
ORDER = 40.0  # the mean profit on an order


def chances(rows: pl.DataFrame) -> Floats:
    """[row, offer]: of an order."""
    days, member = rows["days_since_order"].to_numpy(), rows["member"].to_numpy()
    usual = 0.2 + 0.1 * member
    email = np.where(days < 60, 0.2, -0.05)
    voucher = np.where((days > 120) & ~member, 0.25, -0.08)
    return np.column_stack([usual, usual + email, usual + voucher])


def simulate(episodes: int, seed: int = 0) -> pl.DataFrame:
    random = np.random.default_rng(seed)
    rows = pl.DataFrame(
        {
            "customer": [f"C{number:05}" for number in random.permutation(episodes)],
            "age": random.integers(18, 80, episodes),  # this and the region change nothing
            "region": random.choice(["north", "south", "east", "west"], episodes),
            "member": random.random(episodes) < 0.3,
            "days_since_order": random.integers(1, 200, episodes),
        }
    )
    offer = random.integers(len(OFFERS), size=episodes)
    ordered = random.random(episodes) < chances(rows)[np.arange(episodes), offer]
    profit = ordered * random.gamma(16, ORDER / 16, episodes)
    return rows.with_columns(offer=pl.Series(np.array(OFFERS)[offer]), profit=profit.round(2))

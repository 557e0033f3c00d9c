"""Each customer is quoted one price, and buys or does not.

The old rule quotes more to those who earn more, and they also buy more, so in the raw log a higher
price seems to pay. It overdoes that, and it overlooks the segment and the rival's price.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import polars as pl
from scipy.special import expit, wrightomega
from scipy.stats import truncnorm

from nextbest.arrays import Floats
from nextbest.policy.policy import Policy

COLUMNS: dict[str, Any] = {
    "action": "price",
    "reward": "profit",
    "propensity": "density",
    "continuous": True,
}
COST = 15.0
JITTER, REACH = 8.0, 2.5  # the old rule's deviation, and how many of them it may go
SEGMENTS = {"student": -7.0, "family": 0.0, "business": 8.0}  # what each adds to a fair price
PANEL = 20_000  # customers that true values are averaged over

Rule = Callable[[pl.DataFrame], Floats]  # a price for each customer


def customers(count: int, random: np.random.Generator) -> pl.DataFrame:
    return pl.DataFrame(
        {
            "income": np.round(np.exp(10.5 + 0.4 * np.clip(random.normal(size=count), -3, 3)), -2),
            "segment": random.choice(list(SEGMENTS), count, p=[0.25, 0.45, 0.3]),
            "rival_price": np.round(random.uniform(35, 65, count), 2),
            "years": random.poisson(3, count),
            "visits": random.poisson(4, count),  # this and the device change nothing
            "device": random.choice(["phone", "laptop", "tablet"], count),
        }
    )


def _wealth(rows: pl.DataFrame) -> Floats:
    return np.asarray((np.log(rows["income"].to_numpy()) - 10.5) / 0.4)


def _demand(rows: pl.DataFrame) -> tuple[Floats, Floats]:
    """The price at which half would buy, and how gently demand falls around it."""
    segment = rows["segment"].replace_strict(SEGMENTS).to_numpy()
    fair = 55 + 7 * _wealth(rows) + segment + 0.4 * (rows["rival_price"].to_numpy() - 50)
    return fair, 4 + 0.4 * np.minimum(rows["years"].to_numpy(), 5)


def buying(rows: pl.DataFrame, prices: Floats) -> Floats:
    fair, ease = _demand(rows)
    return np.asarray(expit((fair - prices) / ease))


def usual_prices(rows: pl.DataFrame) -> Floats:
    """The old rule, before its random part."""
    return 52 + 8 * _wealth(rows)


def best_prices(rows: pl.DataFrame) -> Floats:
    """Where the slope of (price - cost) times logistic demand is zero."""
    fair, ease = _demand(rows)
    return np.asarray(COST + ease * (1 + wrightomega((fair - COST) / ease - 1)))


def simulate(episodes: int, seed: int = 0) -> pl.DataFrame:
    random = np.random.default_rng(seed)
    rows = customers(episodes, random)
    rule = truncnorm(-REACH, REACH, usual_prices(rows), JITTER)
    prices = rule.rvs(episodes, random_state=random)
    bought = random.random(episodes) < buying(rows, prices)
    return rows.with_columns(
        price=prices.round(2),
        density=rule.pdf(prices),
        profit=np.where(bought, prices.round(2) - COST, 0).round(2),
    )


@cache
def panel() -> pl.DataFrame:
    return customers(PANEL, np.random.default_rng([0, 1]))  # a stream that no log uses


def rule_of(policy: Policy) -> Rule:
    """A policy as it is served. A random one draws a price for each customer."""
    return lambda rows: policy.predict(rows)["action"].to_numpy()


def true_value(rule: Rule) -> float:
    """The mean profit from a customer."""
    prices = rule(panel())
    return float(np.mean((prices - COST) * buying(panel(), prices)))


@cache
def logged_value() -> float:
    """Of the old rule, by quadrature over its random part."""
    nodes, weights = np.polynomial.legendre.leggauss(24)
    prices = usual_prices(panel()) + JITTER * REACH * nodes[:, None]
    profits = ((prices - COST) * buying(panel(), prices)).mean(axis=1)
    return float(np.average(profits, weights=weights * np.exp(-0.5 * (REACH * nodes) ** 2)))


def gain(rule: Rule) -> float:
    """0 for the old rule, and 1 for the optimum."""
    return (true_value(rule) - logged_value()) / (true_value(best_prices) - logged_value())

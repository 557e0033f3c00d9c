"""One-step worlds for amounts, besides the built-in one. Each is hard in a way of its own."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy import stats
from scipy.special import expit

from nextbest.worlds import pricing


@dataclass(frozen=True)
class World:
    """Each function takes x, whose rows are the features, and perhaps prices."""

    old_rule: Callable  # a SciPy distribution of the price
    worth: Callable  # the mean reward
    noise: float | None = None  # a deviation; without it, a sale pays the price or nothing
    features: int = 4

    def customers(self, count, random):
        x = random.uniform(-1.7, 1.7, (count, self.features))
        return pl.DataFrame(x, schema=[f"x{index}" for index in range(self.features)])

    def simulate(self, count, seed):
        random = np.random.default_rng(seed)
        rows = self.customers(count, random)
        x = rows.to_numpy().T
        price = self.old_rule(x).rvs(count, random_state=random)
        profit = self.worth(x, price)
        if self.noise is None:
            profit = price * (random.random(count) < profit / price)
        else:
            profit = profit + self.noise * random.normal(size=count)
        return rows.with_columns(price=price, density=self.old_rule(x).pdf(price), profit=profit)

    def truth(self):
        """A panel, the mean reward of prices on it, and those of the old rule and the optimum.

        The optimum keeps to where the old rule puts all but a thousandth at each end.
        """
        panel = self.customers(20_000, np.random.default_rng([0, 1]))
        x = panel.to_numpy().T
        logged = self.worth(x, self.old_rule(x).ppf((np.arange(200)[:, None] + 0.5) / 200))
        grid = np.linspace(*self.old_rule(x).ppf([[0.001], [0.999]]), 200)
        best = self.worth(x, grid).max(axis=0)
        return panel, lambda prices: self.worth(x, prices).mean(), logged.mean(), best.mean()


class BuiltIn:
    simulate = staticmethod(pricing.simulate)

    def truth(self):
        def value(prices):
            return pricing.true_value(lambda _: prices)

        return (
            pricing.panel(),
            value,
            pricing.logged_value(),
            pricing.true_value(pricing.best_prices),
        )


WORLDS = {
    "pricing": BuiltIn(),
    # The old rule leans the wrong way, and demand falls gently.
    "gentle demand": World(
        lambda x: stats.truncnorm(-2.5, 2.5, 24 + 3 * x[0], 6),
        lambda x, price: price * expit((22 - 3 * x[0] + 5 * x[1] - price) / 4),
    ),
    # The old rule's noise is small beside its dependence on the customer.
    "narrow noise": World(
        lambda x: stats.norm(60 + 15 * x[0] + 8 * np.sin(2 * x[1]), 2),
        lambda x, p: 20 * x[0] - (p - 61 - 15 * x[0] - 8 * np.sin(2 * x[1]) - 1.2 * x[2]) ** 2 / 3,
        noise=4,
    ),
    "linear demand, 20 columns": World(
        lambda x: stats.uniform(8 + 3 * x[0], 30),
        lambda x, price: price * np.clip(1 - price / (38 + 8 * x[0] + 8 * x[1]), 0, 1),
        features=20,
    ),
    # The best price lies beyond the band that was tried, and there is little noise to hide bias.
    "optimum at the edge": World(
        lambda x: stats.uniform(15 + 4 * x[0], 8),
        lambda x, price: 5 * x[0] - (price - 19 - 4 * x[0] - 9 * np.sign(x[1])) ** 2 / 10,
        noise=0.5,
    ),
    "steep demand": World(
        lambda x: stats.truncnorm(-2.5, 2.5, 30 + 4 * x[0], 6),
        lambda x, price: price * expit(32 + 4 * x[0] + 3 * x[1] * x[2] - price),
    ),
}

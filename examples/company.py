"""A made-up company with four tables, for the guide to campaigns.

    python company.py start              writes the tables, as of 2025-01-06
    python company.py week LIST DAY      adds the week that follows a list which went out on DAY

An e-mail works on those who visited in the last 30 days. A voucher works on those who have not
ordered for 60 days, unless they are members. Last year, the rule was a voucher for each member.
"""

import sys
from dataclasses import dataclass
from datetime import datetime, timedelta

import numpy as np
import polars as pl

START, WEEK = datetime(2025, 1, 6), timedelta(days=7)
OFFERS = ("email", "none", "voucher")
COSTS = np.array([0.2, 0, 2])
TABLES = ("customers", "orders", "visits", "offers")


@dataclass
class Company:
    customers: pl.DataFrame
    orders: pl.DataFrame
    visits: pl.DataFrame
    offers: pl.DataFrame
    changed: bool = False  # whether vouchers have come to work on members instead

    @classmethod
    def founded(cls, size=4000, seed=0):
        """With half a year of orders and visits, and the last four weeks of the old rule."""
        random = np.random.default_rng(seed)
        customers = pl.DataFrame(
            {
                "customer": [f"C{number:06}" for number in range(size)],
                "age": random.integers(18, 80, size),
                "member": random.random(size) < 0.25,
                "region": random.choice(["north", "south", "east", "west"], size),
            }
        )
        visits = pl.DataFrame(schema={"customer": pl.String, "visited_at": pl.Datetime("us")})
        orders = visits.rename({"visited_at": "ordered_at"}).with_columns(amount=0.0)
        company, sent = cls(customers, orders, visits, pl.DataFrame()), []
        for weeks_ago in range(26, 0, -1):
            day = START - weeks_ago * WEEK
            company.live_through(day, company.old_rule, random)
            sent.append(customers.select("customer", sent_at=day, offer=company.old_rule))
        company.offers = pl.concat(sent[-4:])
        return company

    @property
    def old_rule(self):
        return pl.Series(np.where(self.customers["member"], "voucher", "none"))

    def chances(self, day):
        """[customer, offer]: of an order in the week after that day."""
        age, member = (self.customers[name].to_numpy() for name in ("age", "member"))
        visited = self._lately(self.visits, "visited_at", day, 30)
        lapsed = ~self._lately(self.orders, "ordered_at", day, 60)
        usual = 0.06 + 0.08 * member + 0.04 * (age > 45)
        keen = member if self.changed else lapsed & ~member
        email = 0.08 * visited - 0.02
        return usual[:, None] + np.column_stack([email, 0 * usual, 0.16 * keen + 0.01])

    @property
    def basket(self):
        return 30 + self.customers["age"].to_numpy() * 0.4

    def earned(self, day):
        """[customer, offer]: the mean sales, less the cost."""
        return self.chances(day) * self.basket[:, None] - COSTS

    def live_through(self, day, offers, random):
        """Add a week's orders and visits. `offers` has one for each customer, in order."""
        size = len(self.customers)
        chance = self.chances(day)[np.arange(size), np.searchsorted(OFFERS, offers.to_numpy())]

        def events(name, happen, **more):
            seconds = random.integers(1, WEEK.total_seconds(), size)
            times = pl.lit(day) + pl.duration(seconds=pl.Series(seconds))
            return self.customers.select("customer", times.alias(name), **more).filter(happen)

        amount = pl.Series((self.basket * random.lognormal(-0.03, 0.25, size)).round(2))
        self.orders = self.orders.vstack(
            events("ordered_at", random.random(size) < chance, amount=amount)
        )
        self.visits = self.visits.vstack(events("visited_at", random.random(size) < 0.12))

    def _lately(self, events, time, day, days):
        recent = events.filter(pl.col(time).is_between(day - timedelta(days), day, closed="left"))
        return self.customers["customer"].is_in(recent["customer"].implode()).to_numpy()


def main(command, listed=None, day=None):
    if command == "start":
        company = Company.founded()
    else:
        company = Company(*(pl.read_csv(f"{name}.csv", try_parse_dates=True) for name in TABLES))
        offers = company.customers.join(pl.read_csv(listed), "customer", maintain_order="left")
        day = datetime.fromisoformat(day)
        company.live_through(day, offers["action"], np.random.default_rng(day.toordinal()))
    for name in TABLES:
        getattr(company, name).write_csv(f"{name}.csv", datetime_format="%Y-%m-%d %H:%M:%S")


if __name__ == "__main__":
    main(*sys.argv[1:])

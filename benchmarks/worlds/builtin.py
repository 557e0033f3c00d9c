"""The worlds that come with nextbest, for `simulate` and the demo."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
import polars as pl

from benchmarks.worlds import Rule, World, chances, picks
from nextbest.worlds import lending, pricing, slates


@dataclass(frozen=True)
class Lending(World):
    propensities: bool = True
    cut_off: bool = False  # whether the log loses every second applicant after the first funder
    people: int = 3000  # that values are averaged over

    @property
    def columns(self):
        found = lending.COLUMNS | ({"terminal": "ended"} if self.cut_off else {})
        return found if self.propensities else found | {"propensity": None, "ignore": "chance"}

    def log(self, seed, size):
        rows = lending.simulate(size, seed)
        if self.cut_off:
            lost = pl.col("applicant") % 2 == 0
            ended = pl.col("round") == pl.col("round").max().over("applicant")
            rows = rows.with_columns(ended=ended & ~lost).filter(~lost | (pl.col("round") == 1))
        return rows

    def earned(self, rule):
        """A log that is cut off shows half of its applicants' first decisions alone."""
        people = lending.applicants(self.people, np.random.default_rng([0, 1]))
        gammas = (self.gamma, 0.0) if self.cut_off else (self.gamma,)
        return float(np.mean([lending.true_value(rule, gamma, people) for gamma in gammas]))

    def value(self, policy):
        def rule(rows, available):
            names = (
                pl.when(pl.Series(each)).then(pl.lit(funder))
                for funder, each in zip(lending.FUNDERS, available.T, strict=True)
            )
            listed = pl.concat_str(names, separator="|", ignore_nulls=True)
            return chances(policy, rows.with_columns(open_funders=listed), lending.FUNDERS)

        return self.earned(rule)

    @cached_property
    def old(self):
        return self.earned(lending.logging_rule)

    @cached_property
    def best(self):
        return self.earned(None)

    def good(self):
        def choose(rows):
            accept, margin = lending.acceptance(rows), lending.margins(rows)
            # A refusal is not the end, unless the applicant leaves.
            later = (1 - accept) * (1 - lending.leaving(rows)) * 0.65 * margin[:, 1:2]
            listed = [rows["open_funders"].str.contains(name) for name in lending.FUNDERS]
            worth = np.where(np.column_stack(listed), accept * margin + later, -np.inf)
            return pl.Series(lending.FUNDERS)[worth.argmax(axis=1)]

        return Rule(choose)


@dataclass(frozen=True)
class Pricing(World):
    columns: ClassVar = pricing.COLUMNS

    def log(self, seed, size):
        return pricing.simulate(size, seed)

    def value(self, policy):
        return pricing.true_value(lambda rows: picks(policy, rows))

    @cached_property
    def old(self):
        return pricing.logged_value()

    @cached_property
    def best(self):
        return pricing.true_value(pricing.best_prices)

    def good(self):
        return Rule(lambda rows: (pricing.best_prices(rows) + pricing.usual_prices(rows)) / 2)


@dataclass(frozen=True)
class Slates(World):
    """Its exact values need the chance of every slate, so it takes nextbest's policies alone."""

    columns: ClassVar = slates.COLUMNS
    uniform: bool = False  # or else the old rule leans to what is clicked

    @property
    def rule(self):
        return slates.random_rule if self.uniform else slates.logging_rule

    def log(self, seed, size):
        return slates.simulate(size, seed, self.rule)

    def value(self, policy):
        return slates.true_value(slates.rule_of(policy))

    @cached_property
    def old(self):
        return slates.true_value(self.rule)

    @cached_property
    def best(self):
        return slates.true_value(None)

    def figures(self, policy, value):
        by_clicks = super().figures(policy, slates.true_value(slates.click_rule))["gain"]
        return super().figures(policy, value) | {"gain of ranking by clicks": by_clicks}

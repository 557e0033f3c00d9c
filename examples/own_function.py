"""Judge a rule that is written as a plain function, on a simulated log of loans."""

import polars as pl

import nextbest
from nextbest.worlds import lending

log = nextbest.read_log(lending.simulate(3000), **lending.COLUMNS)


def cedar_for_businesses(rows):
    """Probabilities. Those of funders that are closed in a row go to the open ones."""
    cedar = pl.when(pl.col("purpose") == "business").then(0.96).otherwise(0.04)
    others = dict.fromkeys(["atlas", "birch", "delta", "north"], (1 - cedar) / 4)
    return rows.select(cedar=cedar, **others)


evaluation = nextbest.evaluate(log, cedar_for_businesses)
print(evaluation.verdict, evaluation.reason)

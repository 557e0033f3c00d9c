"""Lending, where funders take only so many applications a day, and some loans default.

A funder that is full is closed until the next day, and an application may be declined at any point.
The funders that pay most also charge most, so chasing the margin raises defaults.
"""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

import numpy as np
import polars as pl
from scipy.special import expit, softmax

from nextbest.arrays import Flags, Floats
from nextbest.policy.samplers import sample_index
from nextbest.worlds import lending
from nextbest.worlds.lending import FUNDERS, Rule

ACTIONS = (*FUNDERS, "decline")
COLUMNS: dict[str, Any] = lending.COLUMNS | {"metrics": "accepted,defaulted"}
APPLICANTS_A_DAY = 200
CAPS = {"atlas": 40, "birch": 50}  # applications a day
RISK = np.array([1.2, 0.6, 0.4, 0.0, -0.5])  # what each funder's terms add to the log odds


def defaulting(rows: pl.DataFrame) -> Floats:
    """The chance that a loan from each funder is not repaid."""
    score = (rows["score"].to_numpy()[:, None] - 650) / 80
    return np.asarray(expit(RISK - 2.7 - 0.7 * score))


def logging_rule(rows: pl.DataFrame, available: Flags) -> Floats:
    """Favours whoever is likely to accept, seldom declines, and is somewhat random."""
    appeal = np.pad(1.2 * lending.acceptance(rows), ((0, 0), (0, 1)), constant_values=-0.5)
    return np.asarray(softmax(np.where(available, appeal, -np.inf), axis=1))


def rule_of(policy: Any) -> Rule:
    return lending.rule_of(policy, ACTIONS)


def simulate(
    episodes: int, seed: int = 0, rule: Rule = logging_rule, caps: Mapping[str, int] = CAPS
) -> pl.DataFrame:
    """Each pass keeps a day's applicants up to the one who fills a funder, which then closes."""
    random = np.random.default_rng(seed)
    people = lending.applicants(episodes, random).with_row_index("applicant", offset=1)
    people = people.with_columns(day=(pl.col("applicant") - 1) // APPLICANTS_A_DAY)
    left = np.tile([caps.get(name, np.inf) for name in FUNDERS], (episodes, 1))  # by day
    passes = []
    while len(people):
        rows = _apply(people, left > 0, rule, random)
        sent = rows["funder"].to_numpy()[:, None] == FUNDERS
        so_far = pl.DataFrame(sent).select(pl.all().cum_sum().over(rows["day"])).to_numpy()
        fills = (sent & (so_far == left[rows["day"]])).any(axis=1)
        ends = rows.filter(fills).group_by("day").agg(last=pl.min("applicant"))
        stop = pl.col("day").replace_strict(ends["day"], ends["last"], default=episodes)
        kept = rows.select(pl.col("applicant") <= stop).to_series()
        np.subtract.at(left, rows["day"].filter(kept).to_numpy(), sent[kept.to_numpy()])
        passes.append(rows.filter(kept))
        people = people.filter(pl.col("applicant") > stop)
    seconds = (pl.col("applicant") - 1) * (86_400 // APPLICANTS_A_DAY) + 60 * pl.col("round")
    sent_at = pl.lit(datetime(2025, 1, 1)) + pl.duration(seconds=seconds)
    log = pl.concat(passes).sort("applicant", "round")
    return log.select("applicant", sent_at.alias("sent_at"), pl.exclude("applicant", "day"))


def _apply(
    people: pl.DataFrame, opened: Flags, rule: Rule, random: np.random.Generator
) -> pl.DataFrame:
    """Every applicant's rounds, while the funders that are `opened` on each day stay so."""
    refused, rounds = np.zeros((len(people), len(FUNDERS)), bool), []
    while len(people):
        rows = lending.at_round(people, refused)
        funders = lending.eligible(people) & opened[people["day"]] & ~refused
        available = np.column_stack([funders, np.ones(len(rows), bool)])
        chances = rule(rows, available)
        action = sample_index(chances, random)
        sent = action < len(FUNDERS)
        picked = np.arange(len(rows)), action * sent
        accepts, defaults, leaves = random.random((3, len(rows)))
        accepted = sent & (accepts < lending.acceptance(rows)[picked])
        rounds.append(
            rows.with_columns(
                open_funders=lending.listed(available, ACTIONS),
                funder=pl.Series(ACTIONS)[action],
                chance=chances[picked[0], action],
                margin=accepted * lending.margins(rows)[picked],
                accepted=accepted.astype(int),
                defaulted=(accepted & (defaults < defaulting(rows)[picked])).astype(int),
            )
        )
        refused[picked] = True
        patient = leaves >= lending.leaving(rows)[picked]
        going = sent & ~accepted & patient & (funders.sum(axis=1) > 1)
        people, refused = people.filter(going), refused[going]
    return pl.concat(rounds).sort("applicant", "round")

"""The worlds of the calibration benchmark.

Each log carries three columns of choices: a good policy, the logging rule drawn afresh, and the
logging rule with a share of poor choices. True values are exact, except that a world which
averages over people or paths does so on enough of them to leave an error far below any interval.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import polars as pl
from scipy.special import expit, softmax

from benchmarks import sepsis
from nextbest.policies.samplers import sample_index
from nextbest.worlds import lending

POLICIES = ("good", "same", "worse")
POOR_SHARE = 0.1


@dataclass(frozen=True)
class World:
    episodes: int
    columns: dict
    gamma: float
    simulate: Callable  # (episodes, seed) -> a log with a column for each of POLICIES
    value: Callable  # the true value of one of POLICIES

    def lift(self, policy):
        return self.value(policy) - self.value("same")


def mixed(policy, usual, good, poor):
    """The chances of one of POLICIES, from the logging rule's and two columns of picks."""
    single = np.eye(usual.shape[1])
    if policy == "good":
        return single[good]
    return usual if policy == "same" else (1 - POOR_SHARE) * usual + POOR_SHARE * single[poor]


def with_choices(rows, labels, chances, seed):
    random = np.random.default_rng([seed, 7])
    return rows.with_columns(
        pl.Series(labels)[sample_index(chances(policy), random)].alias(policy)
        for policy in POLICIES
    )


# Lending


def lending_rule(policy, rows, available):
    accept, margin = lending.acceptance(rows), lending.margins(rows)
    # A refusal is not the end, unless the applicant leaves.
    worth = accept * margin + (1 - accept) * (1 - lending.leaving(rows)) * 0.65 * margin[:, 1:2]
    good = np.where(available, worth, -np.inf).argmax(axis=1)
    poor = np.where(available, worth, np.inf).argmin(axis=1)
    return mixed(policy, lending.logging_rule(rows, available), good, poor)


def lending_log(episodes, seed, cut=False):
    rows = lending.simulate(episodes, seed)
    if cut:  # the log loses sight of every second applicant after the first funder
        lost = pl.col("applicant") % 2 == 0
        ended = pl.col("round") == pl.col("round").max().over("applicant")
        rows = rows.with_columns(ended=ended & ~lost).filter(~lost | (pl.col("round") == 1))
    listed = [rows["open_funders"].str.contains(name).to_numpy() for name in lending.FUNDERS]
    chances = partial(lending_rule, rows=rows, available=np.column_stack(listed))
    return with_choices(rows, lending.FUNDERS, chances, seed)


@cache
def lending_value(policy, gamma=0.99, cut=False):
    if cut:
        return (lending_value(policy) + lending_value(policy, 0.0)) / 2
    people = lending.applicants(40_000, np.random.default_rng([0, 2]))
    return lending.true_value(partial(lending_rule, policy), gamma, people)


# One step, and a purchase in about one row of fifty, whose size is log-normal.


def shoppers(count, random):
    rows = pl.DataFrame(random.normal(size=(count, 4)), schema=["interest", "wealth", "x", "y"])
    interest, wealth = rows["interest"].to_numpy(), rows["wealth"].to_numpy()
    buys = expit(-4.2 + np.column_stack([0 * interest, 0.8 * interest, 0.3 - 0.5 * interest]))
    usual = softmax(np.column_stack([0 * wealth, 0.5 * wealth, -0.3 * interest]), axis=1)
    chances = partial(mixed, usual=usual, good=buys.argmax(axis=1), poor=buys.argmin(axis=1))
    return rows, buys, 30 * np.exp(0.3 * wealth), chances


def rare_log(episodes, seed):
    random = np.random.default_rng(seed)
    rows, buys, size, chances = shoppers(episodes, random)
    taken = np.arange(episodes), sample_index(chances("same"), random)
    spend = (random.random(episodes) < buys[taken]) * size * random.lognormal(0, 1.5, episodes)
    rows = rows.with_columns(mail=taken[1], chance=chances("same")[taken], spend=spend)
    return with_choices(rows, range(3), chances, seed)


@cache
def rare_value(policy):
    _, buys, size, chances = shoppers(400_000, np.random.default_rng([0, 2]))
    return float(((chances(policy) * buys).sum(axis=1) * size).mean() * np.exp(1.5**2 / 2))


# ICU-Sepsis


@cache
def sepsis_rule(policy):
    usual = sepsis.clinicians()
    worth = sepsis.action_values(usual)
    good = np.where(usual >= 0.05, worth, -np.inf).argmax(axis=1)
    return mixed(policy, usual, good, np.where(usual >= 0.05, worth, np.inf).argmin(axis=1))


def sepsis_log(episodes, seed):
    rows = sepsis.simulate(episodes, seed, with_state=True)
    states = rows["state"].to_numpy()
    rows = with_choices(rows, range(sepsis.ACTIONS), lambda p: sepsis_rule(p)[states], seed)
    return rows.drop("state")


@cache
def sepsis_value(policy):
    return sepsis.true_value(sepsis_rule(policy))


# Up to six monthly offers to a subscriber. Contact pays now, but tires people, and they leave.

OFFERS = ("none", "email", "call", "discount", "upgrade")
TIRING = np.array([0, 0.5, 1.0, 0.2, 0.7])


def subscribers(count, policy, random):
    """One frame for each month."""
    who, thrift = np.arange(count), random.normal(size=count)
    keen, tired = random.normal(size=count), np.zeros(count)
    for month in range(6):
        n = len(who)
        gains = [0 * keen, 2 + keen, 3 - 3 * keen, 5 * thrift - 1, 6 * keen - 2 * thrift - 1]
        gains = np.column_stack(gains)
        net = gains - (5 - month) * 1.2 * TIRING
        usual = softmax(0.08 * gains, axis=1)
        chances = partial(mixed, usual=usual, good=net.argmax(axis=1), poor=net.argmin(axis=1))
        taken = np.arange(n), sample_index(chances(policy), random)
        paid = 15 + 3 * keen - 3 * tired + gains[taken] + random.normal(0, 6, n)
        seen = {"subscriber": who, "month": month, "keen": keen, "thrift": thrift, "tired": tired}
        done = {"offer": pl.Series(OFFERS)[taken[1]], "chance": usual[taken], "paid": paid}
        yield pl.DataFrame(seen | done), chances
        tired = 0.6 * tired + TIRING[taken[1]]
        keen = 0.7 * keen + 0.3 * (taken[1] == 3) + random.normal(0, 0.7, n)
        stays = random.random(n) > expit(-2.6 + 0.6 * tired - 0.5 * keen)
        who, thrift, keen, tired = who[stays], thrift[stays], keen[stays], tired[stays]


def offers_log(episodes, seed, hide=False):
    random = np.random.default_rng(seed)
    months = enumerate(subscribers(episodes, "same", random))
    rows = pl.concat(with_choices(m, OFFERS, c, 6 * seed + n) for n, (m, c) in months)
    rows = rows.hstack(pl.DataFrame(random.normal(size=(len(rows), 4)), schema=list("wxyz")))
    return rows.drop("tired") if hide else rows


@cache
def offers_value(policy):
    months = subscribers(count := 400_000, policy, np.random.default_rng([0, 2]))
    return sum(0.99**n * rows["paid"].sum() for n, (rows, _) in enumerate(months)) / count


OFFER_COLUMNS = {"episode": "subscriber", "action": "offer", "reward": "paid"}
OFFER_COLUMNS |= {"propensity": "chance"}
RARE_COLUMNS = {"action": "mail", "reward": "spend", "propensity": "chance"}
WORLDS = {
    "lending": World(5000, lending.COLUMNS, 0.99, lending_log, lending_value),
    "rare": World(5000, RARE_COLUMNS, 0.99, rare_log, rare_value),
    "sepsis": World(1000, sepsis.COLUMNS, 1.0, sepsis_log, sepsis_value),
    "cut-off": World(
        2000,
        lending.COLUMNS | {"terminal": "ended"},
        0.99,
        partial(lending_log, cut=True),
        partial(lending_value, cut=True),
    ),
    "hidden": World(1000, OFFER_COLUMNS, 0.99, partial(offers_log, hide=True), offers_value),
    "estimated": World(
        2000,
        lending.COLUMNS | {"propensity": None, "ignore": "chance"},
        0.99,
        lending_log,
        lending_value,
    ),
    "offers": World(5000, OFFER_COLUMNS, 0.99, offers_log, offers_value),
}

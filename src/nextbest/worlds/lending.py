"""A loan application goes to one funder after another, until one accepts or the applicant leaves.

Funders that pay more accept fewer, one answers slowly, and applicants lose patience. The order
matters: the surest funder is best kept for last, unless the applicant is likely to leave.
"""

from collections.abc import Callable, Sequence
from datetime import datetime
from functools import cache
from itertools import combinations
from typing import Any

import numpy as np
import polars as pl
from scipy.special import expit, softmax

from nextbest.arrays import Flags, Floats
from nextbest.errors import InputError
from nextbest.policy.choices import ChoicePolicy
from nextbest.policy.samplers import sample_index

FUNDERS = ("atlas", "birch", "cedar", "delta", "north")
PURPOSES = ("car", "home", "business", "study")
CITIES = ("Porto", "Lisbon", "Braga", "Faro", "Coimbra")
COLUMNS: dict[str, Any] = {
    "episode": "applicant",
    "time": "sent_at",
    "action": "funder",
    "reward": "margin",
    "available": "open_funders",
    "propensity": "chance",
    "lists": "refused",
}
MARGINS = np.array([150.0, 115.0, 100.0, 80.0, 55.0])
LEAVING = np.array([0.06, 0.04, 0.35, 0.05, 0.03])  # after a refusal by each funder
PANEL = 3000  # applicants that true values are averaged over

# The chance of each funder, from rows as the log has them and the funders that are open.
Rule = Callable[[pl.DataFrame, Flags], Floats]


def applicants(count: int, random: np.random.Generator) -> pl.DataFrame:
    income = np.round(random.lognormal(10.3, 0.45, count), -2)
    return pl.DataFrame(
        {
            "amount": np.round(random.lognormal(8.3, 0.7, count), -1),
            "income": pl.Series(np.where(random.random(count) < 0.15, np.nan, income)).fill_nan(
                None
            ),
            "score": np.clip(random.normal(650, 80, count), 300, 850).round(),
            "purpose": random.choice(PURPOSES, count, p=[0.35, 0.3, 0.2, 0.15]),
            "city": random.choice(CITIES, count),
            "homeowner": random.random(count) < 0.4,
            "visits": random.poisson(3, count),  # this and the device change nothing
            "device": random.choice(["phone", "laptop", "tablet"], count),
        }
    )


def eligible(rows: pl.DataFrame) -> Flags:
    everyone = pl.col("amount") > 0
    rules = (pl.col("score") >= 560, pl.col("city") != "Faro", everyone, pl.col("amount") < 12_000)
    return rows.select(**dict(zip(FUNDERS, (*rules, everyone), strict=True))).to_numpy()


def acceptance(rows: pl.DataFrame) -> Floats:
    score = (rows["score"].to_numpy() - 650) / 80
    size = (np.log(rows["amount"].to_numpy()) - 8.3) / 0.7
    income = (np.log(rows["income"].to_numpy()) - 10.3) / 0.45
    stated, purpose = np.nan_to_num(income), rows["purpose"].to_numpy()
    odds = [
        -1.9 + 1.6 * score - 0.3 * size,
        -1.6 + 1.3 * stated - 1.5 * np.isnan(income) + 1.2 * rows["homeowner"].to_numpy(),
        -1.5 + 2.6 * (purpose == "business") + 0.6 * size,
        -0.9 + 1.3 * (purpose == "car") - 0.9 * size + 0.3 * score,
        1.0 + 0.4 * score,
    ]
    return np.asarray(expit(np.stack(odds, axis=1)))


def margins(rows: pl.DataFrame) -> Floats:
    return np.asarray(np.round(MARGINS * (rows["amount"].to_numpy()[:, None] / 4000) ** 0.25, 2))


def leaving(rows: pl.DataFrame) -> Floats:
    """Someone who is buying a car will not wait."""
    return np.asarray(LEAVING + 0.25 * (rows["purpose"] == "car").to_numpy()[:, None])


def logging_rule(rows: pl.DataFrame, available: Flags) -> Floats:
    """Favours whoever is likely to accept, and is somewhat random."""
    return np.asarray(softmax(np.where(available, 1.2 * acceptance(rows), -np.inf), axis=1))


def myopic_rule(rows: pl.DataFrame, available: Flags) -> Floats:
    """The best that a policy can do by looking one step ahead."""
    q = np.where(available, acceptance(rows) * margins(rows), -np.inf)
    return np.asarray(np.eye(len(FUNDERS))[q.argmax(axis=1)])


def rule_of(policy: Any, actions: Sequence[str] = FUNDERS) -> Rule:
    """A policy as it is served. It never picks a funder that its log lacked."""
    assert isinstance(policy, ChoicePolicy)
    if policy.manifest.history and policy.manifest.history.recalls:
        raise InputError(
            "This world keeps no history, as its rows list who refused. Train without --history."
        )
    places = [actions.index(str(label)) for label in policy.labels]

    def rule(rows: pl.DataFrame, available: Flags) -> Floats:
        chances = np.zeros(available.shape)
        chances[:, places] = policy.probabilities(policy.typed(rows), available[:, places])
        return chances

    return rule


def at_round(people: pl.DataFrame, refused: Flags) -> pl.DataFrame:
    return people.with_columns(round=pl.Series(refused.sum(axis=1) + 1), refused=listed(refused))


def listed(mask: Flags, actions: Sequence[str] = FUNDERS) -> pl.Expr:
    names = (pl.when(pl.Series(mask[:, i])).then(pl.lit(name)) for i, name in enumerate(actions))
    return pl.concat_str(names, separator="|", ignore_nulls=True)


def simulate(episodes: int, seed: int = 0, rule: Rule = logging_rule) -> pl.DataFrame:
    random = np.random.default_rng(seed)
    people = applicants(episodes, random).with_row_index("applicant", offset=1)
    refused, rounds = np.zeros((episodes, len(FUNDERS)), bool), []
    while len(people):
        rows, available = at_round(people, refused), eligible(people) & ~refused
        chances = rule(rows, available)
        picked = np.arange(len(rows)), sample_index(chances, random)
        accepted = random.random(len(rows)) < acceptance(rows)[picked]
        rounds.append(
            rows.with_columns(
                open_funders=listed(available),
                funder=pl.Series(FUNDERS)[picked[1]],
                chance=chances[picked],
                margin=accepted * margins(rows)[picked],
            )
        )
        refused[picked] = True
        patient = random.random(len(rows)) >= leaving(rows)[picked]
        going = ~accepted & patient & (available.sum(axis=1) > 1)
        people, refused = people.filter(going), refused[going]
    wait = pl.duration(minutes=7 * pl.col("applicant"), hours=5 * pl.col("round"))
    log = pl.concat(rounds).with_columns(sent_at=pl.lit(datetime(2025, 1, 1)) + wait)
    return log.select("applicant", "sent_at", pl.exclude("applicant", "sent_at")).sort(
        "applicant", "round"
    )


@cache
def _panel() -> pl.DataFrame:
    return applicants(PANEL, np.random.default_rng([0, 1]))  # a stream that no log uses


def true_value(rule: Rule | None, gamma: float = 0.99, people: pl.DataFrame | None = None) -> float:
    """A rule's mean return, by exact recursion over who has refused. None is the optimum."""
    people = _panel() if people is None else people
    accept, margin, stay = acceptance(people), margins(people), 1 - leaving(people)
    funders, allowed = range(len(FUNDERS)), eligible(people)
    values = {frozenset(funders): np.zeros(len(people))}
    for count in reversed(funders):
        for gone in map(frozenset, combinations(funders, count)):
            refused = np.broadcast_to([funder in gone for funder in funders], allowed.shape)
            after = np.stack([values.get(gone | {f}, np.zeros(len(people))) for f in funders], 1)
            q = accept * margin + (1 - accept) * stay * gamma * after
            available = allowed & ~refused
            value = np.where(available, q, 0).max(axis=1)
            if rule is not None and (going := available.any(axis=1)).any():
                rows = at_round(people, refused).filter(going)
                value[going] = (rule(rows, available[going]) * q[going]).sum(axis=1)
            values[gone] = value
    return float(values[frozenset()].mean())


def gain(rule: Rule, gamma: float = 0.99) -> float:
    """0 for the logging rule, and 1 for the optimum."""
    logged = true_value(logging_rule, gamma)
    return (true_value(rule, gamma) - logged) / (true_value(None, gamma) - logged)

"""The warnings, each with its column and the flag that mends it."""

import re
import shlex

import numpy as np
import polars as pl

from nextbest import memory
from nextbest.diagnostics.evidence import Evidence, Feature
from nextbest.diagnostics.exploration import deciding_columns
from nextbest.diagnostics.leaks import follows_action, shows_action, shows_reward
from nextbest.errors import listing
from nextbest.logs.log import Diagnosis, Log
from nextbest.tables.layout import ACTION, EPISODE, ROW

MOST_ROWS = 60_000  # enough to see a leak that touches one row in a hundred
FEWEST_DECISIONS = 30
ID_NAME = re.compile(r"(^|[\W_])(?i:id|uuid|guid|key|no|number|index)$|[a-z](Id|ID)$")
EXPLORE = "Log some decisions made at random: `nextbest serve` does with --explore 0.1."


def diagnosis(log: Log) -> Diagnosis:
    """From a sample of bounded size, so this takes about a second on any log."""
    names = [name for name, kind in log.features.items() if kind not in ("list", "map")]
    rows = log.sample(min(MOST_ROWS, max(300, memory.SMALL_SAMPLE // (len(log.features) + 10))))
    rows = rows.filter(pl.col(ACTION).is_not_null()).head(2 * MOST_ROWS)
    if len(rows) < FEWEST_DECISIONS:
        return Diagnosis()
    labelled = rows.schema[ACTION].is_integer()
    features = [each for name in names if (each := Feature(rows[name])).distinct > 1]
    evidence = Evidence(rows, features, log.size.longest > 1, labelled)
    found = {each.name: said for each in features if (said := _accusation(each, evidence, log))}
    return Diagnosis((*found.values(), *_never_varied(evidence, set(found), log)))


def _accusation(feature: Feature, evidence: Evidence, log: Log) -> str:
    name, ignore = f'"{feature.name}"', f"--ignore {shlex.quote(feature.name)}"
    afterwards = f"If it was recorded after the decision, leave it out with {ignore}."
    if log.features[feature.name] != "date" and (unit := _identifies(feature, evidence)):
        return (
            f"{name} looks like an id: each {unit} has a value of its own, which says nothing "
            f"about new ones. Leave it out with {ignore}."
        )
    if shows_action(feature, evidence):
        otherwise = " If the old rule went by it alone, that rule never varied."
        return f"{name} gives away the action. {afterwards}" + otherwise * (
            evidence.propensity is None
        )
    # A process with one column has no other state to go by.
    if evidence.sequential and len(evidence.features) == 1:
        return ""
    if how := shows_reward(feature, evidence):
        return f"{name} gives away the reward: {how}. {afterwards}"
    if follows_action(feature, evidence):
        return (
            f"{name} gives away part of the reward: it differs by action in a way that the "
            f"propensities cannot explain. {afterwards} Otherwise check --propensity."
        )
    return ""


def _identifies(feature: Feature, evidence: Evidence) -> str:
    """What the column only tells apart, if anything: each row, or each episode."""
    rows = evidence.rows
    starts = rows[EPISODE].is_first_distinct().to_numpy()
    steady = evidence.sequential and not np.diff(feature.codes)[~starts[1:]].any()
    kept = starts if steady else np.ones(len(rows), bool)
    cells = feature.cells.filter(kept).gather(rows[ROW].filter(kept).arg_sort()).drop_nulls()
    if len(cells) < FEWEST_DECISIONS or cells.n_unique() < (1 if feature.ordered else 0.95) * len(
        cells
    ):
        return ""
    if feature.ordered:
        numbers = cells.to_numpy()
        if (numbers % 1).any():
            return ""
        # Whole numbers this close together would not all differ by chance.
        crowded = len(numbers) ** 2 > 80 * np.ptp(np.quantile(numbers, [0.25, 0.75]))
        counting = (np.diff(numbers) > 0).all()
        if not (crowded or counting or ID_NAME.search(feature.name)):
            return ""
    return "episode" if steady else "row"


def _never_varied(evidence: Evidence, accused: set[str], log: Log) -> list[str]:
    action, propensity, free = log.columns.action, evidence.propensity, evidence.free
    loss = "so the log cannot show what another action would have earned."
    if evidence.rows[ACTION].n_unique() == 1:
        return [f'The logging rule never varied: "{action}" is always the same, {loss} {EXPLORE}']
    if not evidence.labelled or not free.any():
        return []
    if propensity is not None and (propensity[free] > 0.999).mean() > 0.95:
        given = log.columns.propensity
        where = f'"{given}"' if isinstance(given, str) else "--propensity"
        return [f"The logging rule never varied: {where} is 1 nearly throughout, {loss} {EXPLORE}"]
    if propensity is not None and propensity[free].mean() > 0.9:
        return []  # it seldom strayed, but its propensities say that it did
    if not (columns := deciding_columns(evidence, accused, log.columns.available or "")):
        return []
    return [
        f'The logging rule seems never to have varied: "{action}" follows from {listing(columns)} '
        f"in nearly every row, {loss} {EXPLORE} Or, if a column was recorded after the decision, "
        "leave it out with --ignore."
    ]

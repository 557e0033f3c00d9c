"""Whether the old rule or the reward changed over the log's period."""

import numpy as np

from nextbest.actions.choices import Choices
from nextbest.arrays import Floats, Indices
from nextbest.diagnostics.evidence import Evidence, codes_of
from nextbest.errors import Finding
from nextbest.logs.log import Log
from nextbest.tables.layout import STEP, TIME

PERIODS = 4
SURE = 5.0  # standard errors
LEAST_SHIFT = 0.15  # standard deviations of a row
MOST_COMPARED = 8  # actions


def drifts(evidence: Evidence, log: Log) -> list[Finding]:
    """By episodes' first rows, since later ones also differ by how long an episode has run."""
    first = (evidence.rows[STEP] == 0).to_numpy()
    if not log.columns.time or not first.any():
        return []
    times = codes_of(evidence.rows[TIME].filter(first))
    period = np.searchsorted(np.quantile(times, np.arange(1, PERIODS) / PERIODS), times)
    weight, unit, action = evidence.weight[first], evidence.unit[first], evidence.action[first]
    when, found = f'over "{log.columns.time}"', []

    for each in np.argsort(-np.bincount(action))[:MOST_COMPARED]:
        if shift := _shift(1.0 * (action == each), period, weight, unit):
            named = isinstance(log.actions, Choices) and f'"{log.actions.labels[each]}"'
            message = (
                f"The old rule changed {when}: the share of {named or 'some actions'} went from "
                f"{shift[0]:.0%} to {shift[1]:.0%}. The verdict allows for when a row was logged, "
                "and its lift is over the old rule as it was on average."
            )
            found.append(Finding("rule_changed", message, log.columns.time))
            break
    if shift := _shift(log.sign * evidence.reward.cells.to_numpy()[first], period, weight, unit):
        message = (
            f'"{log.columns.reward}" drifted {when}: the mean of an episode\'s first row went from '
            f"{shift[0]:.3g} to {shift[1]:.3g}. The verdict allows for that, and is about the "
            "whole period. To judge on the latest episodes alone, train with --holdout-by time."
        )
        found.append(Finding("reward_drifted", message, log.columns.reward))
    return found


def _shift(
    values: Floats, period: Indices, weight: Floats, unit: Indices
) -> tuple[float, float] | None:
    """The means of the two periods that differ most, the earlier first, if they clearly do."""
    totals = np.bincount(period, weight)
    filled = np.flatnonzero(totals)
    if len(filled) < 2:
        return None
    means = np.bincount(period, weight * values) / np.maximum(totals, 1e-300)
    early, late = sorted(filled[[means[filled].argmin(), means[filled].argmax()]])
    missed = values - np.average(values, weights=weight)
    share = (period == late) / totals[late] - (period == early) / totals[early]
    error = np.linalg.norm(np.bincount(unit, share * weight * missed))
    least = max(SURE * error, LEAST_SHIFT * np.average(missed**2, weights=weight) ** 0.5)
    return (
        (float(means[early]), float(means[late]))
        if abs(means[late] - means[early]) > least > 0
        else None
    )

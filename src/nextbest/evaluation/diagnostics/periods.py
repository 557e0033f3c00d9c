"""When each decision was made, what drifted meanwhile, and whether the actions' effects changed."""

import shlex
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from nextbest.arrays import Flags, Floats, Indices
from nextbest.data.dates import OF_CUSTOMER, dates_decisions, weekdays
from nextbest.data.layout import EPISODE, STEP, TIME
from nextbest.data.log import Log
from nextbest.errors import Finding, counted
from nextbest.evaluation.diagnostics.evidence import (
    FEWEST_ROWS,
    MOST_COMPARED,
    Evidence,
    Feature,
    codes_of,
    count_distinct,
    partialled,
    ranked,
    standardised,
)
from nextbest.evaluation.diagnostics.leaks import is_crowded
from nextbest.significance import CHEAP_FALSE_ALARMS, CUTS, FEWEST_EFFECTIVE, critical_z

PERIODS = 4  # of the log, whose means are compared
LEAST_SHIFT = 0.15  # standard deviations of a row; a smaller drift is not worth a remark
LONGEST_DAYS = 15 * 365  # dates that span more are of births, and not of decisions
MOST_BLANK = 0.05  # of a date's cells; they count as the middle of the log
COUNTER = r"^\D*(\d{1,15})$"  # as in "ORD-00123"

BASELINE_STEPS = 10  # periods in each of which the reward and the old rule have their own level
MOST_MODIFIERS = 6  # features whose bearing on an effect is tested too
TIMELY = 0.3  # the correlation with the time from which a feature is not among them
CUT_RANGE = 7.35  # the 95% point of the likelihood ratio for where a cut lies (Hansen, 2000)
LEAST_CHANGE = 0.25  # of the effects' own size; a smaller change is not worth the older rows


class Clock(NamedTuple):
    """A column that tells when each decision was made, although no flag says so."""

    column: Feature
    value: pl.Expr  # a number from the column's cells
    finding: Finding
    is_sure: bool  # enough to drop rows by
    may_be: bool  # enough to ask about


def find_clock(evidence: Evidence) -> Clock | None:
    """Return the latest of the dates, or else an id that counts up, if the log moves along it.

    Of several, the one wins along which the old rule clearly changed most.
    """
    columns = (*evidence.features, *evidence.context, *evidence.left_out)
    complete = [each for each in columns if not each.cells.has_nulls()]
    dates = [each for each in columns if each.kind == "date" and each.distinct >= PERIODS]
    dates = [each for each in dates if each.cells.null_count() <= MOST_BLANK * len(each.cells)]
    dates = [each for each in dates if np.ptp(each.cells.drop_nulls().to_numpy()) <= LONGEST_DAYS]
    dates.sort(key=lambda x: (bool(OF_CUSTOMER.search(x.name)), -np.nanmean(x.cells.to_numpy())))
    options = [(each, each, pl.col(each.name)) for each in dates]
    for each in (each for each in complete if each.kind != "date"):
        value = pl.col(each.name)
        value = value if each.ordered else value.str.extract(COUNTER).cast(pl.Float64)
        if not each.is_measured and np.bincount(each.codes[evidence.firsts]).max() == 1:
            number = Feature(each.cells.to_frame().select(value).to_series())
            if _counts_up(number, each, evidence):
                options.append((each, number, value))
    if not options:
        return None
    taken = 1.0 * (evidence.action == evidence.common_actions[0])
    moved = [max(number.bearing_on(taken), critical_z()) for _, number, _ in options]
    column, number, value = next(
        option for option, z in zip(options, moved, strict=True) if z >= 0.8 * max(moved)
    )
    is_date = column.kind == "date"
    said = (
        f'"{column.name}" {"is" if is_date else "counts up, and is"} taken for the time of each '
        "decision, so that a trend cannot pass for an effect. Name another with --time, or pass "
        "--overrule time."
    )
    may_be = not OF_CUSTOMER.search(column.name)
    is_sure = is_date and dates_decisions(column.name)
    return Clock(column, value, Finding("time", said, column.name, "decided"), is_sure, may_be)


def _counts_up(number: Feature, column: Feature, evidence: Evidence) -> bool:
    """Whether a column with a value for each unit is a counter along which something changes."""
    if number.cells.has_nulls() or number.is_measured:
        return False
    if column.ordered and not (column.is_named_id or is_crowded(number.cells)):
        return False
    # In a table that was sorted and then numbered, it tells only what that was by.
    keys = (each.codes for each in (evidence.reward, *evidence.features) if each is not column)
    if any(is_sorted_by(each, number) for each in (evidence.action, *keys)):
        return False
    moving = [ranked(evidence.reward.codes)]
    moving += [1.0 * (evidence.action == each) for each in evidence.common_actions]
    moving += [standardised(each) * moving[0] for each in moving[1:]]
    firsts = Feature(number.cells.gather(evidence.firsts))
    clearest = max(firsts.bearing_on(each[evidence.firsts]) for each in moving)
    return clearest > critical_z(len(moving), CHEAP_FALSE_ALARMS)


def is_sorted_by(codes: Indices, number: Feature) -> bool:
    """Whether the rows were sorted by these codes, alone or within blocks, and then numbered."""
    steps = np.diff(codes[np.argsort(number.codes, kind="stable")])
    distinct = count_distinct(codes)
    in_blocks = np.count_nonzero(steps) < distinct <= len(codes) / 2
    return bool(in_blocks or min((steps > 0).sum(), (steps < 0).sum()) < MOST_COMPARED)


def with_clock(log: Log, evidence: Evidence, clock: Clock) -> tuple[Log, Evidence]:
    """Return the log and the evidence with this column as their TIME."""
    name, unread = clock.column.name, clock.column in evidence.left_out
    time = clock.value.cast(pl.Float64).fill_null(strategy="mean").alias(TIME)
    log = log.with_cells({name: clock.column.reading}) if unread else log
    log = log.with_parts(lambda part: part.with_columns(time).drop([name] * unread))
    times = clock.column.cells.to_frame().select(time).to_series()
    evidence = replace(
        evidence,
        rows=evidence.rows.with_columns(times),
        context=[*evidence.context, Feature(times.alias(name))],
        left_out=[each for each in evidence.left_out if each is not clock.column],
    )
    return log.with_findings(clock.finding), evidence


def asked(log: Log, kind: str, sign: str) -> Log:
    """Return the log with the question whether its TIME, which was guessed, is the decision's."""
    said = (
        f'Does "{log.time}" tell when each decision was made? {sign} If so, pass --time '
        f"{shlex.quote(str(log.time))}, and if not, --overrule time."
    )
    return log.with_findings(Finding(kind, said, log.time, "doubt"))


def in_current_period(log: Log, evidence: Evidence, is_sure: bool) -> Log:
    """Return the episodes that began after the last change in what the actions do.

    Where that period is too short, or its outcomes may only be late, the whole log has a doubt.
    So it has if another action is best now, and it is not `is_sure` that TIME is the decision's.
    """
    first = (evidence.rows[STEP] == 0).to_numpy()
    if evidence.propensity is not None:
        first = first & (evidence.propensity < 0.999)  # a sure action shows no effect
    times, current = evidence.rows[TIME].to_numpy(), first
    while (cut := _change(evidence, current)) is not None:  # binary segmentation
        current = current & (times > cut)
    if current is first:
        return log
    alike = first & np.isin(weekday := weekdays(times), weekday[current])
    if alike.sum() < first.sum() and _change(evidence, alike) is None:  # it comes back each week
        return log
    if not is_sure:
        same = _best(evidence, current) == _best(evidence, first)
        return log if same else asked(log, "period", "Another action is best at its latest values.")
    since = times[first & ~current].max()
    began = pl.col(TIME).first().over(EPISODE) if evidence.sequential else pl.col(TIME)
    latest = log.where(began > since)
    count, name = latest.size.episodes, str(log.time)
    said = (
        f'What the actions do changed over "{name}", and has been steady only for the latest '
        f"{counted(count, 'episode')} of {log.size.episodes:,}."
    )
    whole = "To judge the whole log's average, pass --overrule period."
    if count < FEWEST_ROWS:
        said += f" That is too few to judge. Export the log again later. {whole}"
    elif log.columns.reward_wait is None and _thins_out(evidence, first & ~current, current):
        said += (
            " But their rewards vary less, as if some outcomes had not come yet. Say how long "
            f"those take with --reward-wait, which may be 0s. {whole}"
        )
    else:
        said += f" Only those are learned from and judged. {whole}"
        return latest.with_findings(Finding("period", said, name, "decided"))
    return log.with_findings(Finding("period", said, name, "doubt"))


def _change(evidence: Evidence, rows: Flags) -> float | None:
    """Return the last time before a change in the actions' effects within these rows, if any.

    The model is partially linear: r = g(s, t) + sum over actions of (1[a] - mu(a | s, t)) b_a(s).
    The test is the largest standardised CUSUM of the scores of the b_a (Andrews, 1993). Of the
    cuts that the log cannot tell apart, the latest is taken, so that no old row stays.
    """
    at = np.flatnonzero(rows)
    at = at[np.argsort(evidence.rows[TIME].to_numpy()[at], kind="stable")]
    times, count = evidence.rows[TIME].to_numpy()[at], len(at)
    ends = np.flatnonzero(times[1:] != times[:-1])
    ends = ends[(ends >= FEWEST_EFFECTIVE) & (ends < count - FEWEST_EFFECTIVE)]
    taken = np.bincount(evidence.action[at])
    actions = [a for a in np.argsort(-taken)[:MOST_COMPARED] if taken[a] >= FEWEST_EFFECTIVE]
    if not len(ends) or len(actions) < 2:
        return None
    weight = evidence.weight[at] / (1 if evidence.propensity is None else evidence.propensity[at])
    progress, basis = np.searchsorted(times, times) / count, evidence.basis[at]
    steps = np.eye(BASELINE_STEPS)[(progress * BASELINE_STEPS).astype(int)]
    reward = standardised(evidence.reward.cells.to_numpy()[at])
    targets = np.column_stack([reward, evidence.action[at, None] == actions[1:]])
    errors = partialled(targets, np.column_stack([steps, progress, basis]), weight)
    # A measure that follows the time would take the change for its own. A flag that does so only
    # says that other cases arrive now.
    is_timely = np.abs(standardised(progress) @ (basis - basis.mean(axis=0))) >= TIMELY * count
    is_flag = ((basis == basis.min(axis=0)) | (basis == basis.max(axis=0))).all(axis=0)
    basis = basis[:, is_flag | ~is_timely]
    strongest = np.argsort(-np.abs((errors[:, 0] * errors[:, 1] * weight) @ basis))
    modifiers = np.column_stack([np.ones(count), basis[:, strongest[:MOST_MODIFIERS]]])
    design = (errors[:, 1:, None] * modifiers[:, None]).reshape(count, -1)
    residual = partialled(errors[:, :1], design, weight)
    scores = weight[:, None] * design * residual

    information, squares = np.cumsum(weight[:, None] * design**2, 0), np.cumsum(scores**2, 0)
    share = information[ends] / (information[-1] + 1e-300)
    own = squares[ends] * (1 - share) ** 2 + (squares[-1] - squares[ends]) * share**2
    # A short period with few sales seems to have no variance, so it gets at least the log's.
    variance = np.maximum(own, share * (1 - share) * squares[-1]) + 1e-9
    sums = np.cumsum(scores, axis=0)[ends]
    statistic = sums**2 / variance
    cut, which = np.unravel_index(statistic.argmax(), statistic.shape)
    before = share[cut, which]
    terms = scores[:, which] * ((np.arange(count) <= ends[cut]) - before)
    clustered = (np.bincount(evidence.unit[at], terms) ** 2).sum()
    critical = critical_z(2 * CUTS * design.shape[1]) ** 2
    if sums[cut, which] ** 2 <= critical * max(variance[cut, which], clustered):
        return None
    # Both are sums of squares of fitted rewards: that of the change, and that of the effects.
    change = (sums[cut, which] / (before * (1 - before))) ** 2 / information[-1, which]
    if change < LEAST_CHANGE**2 * (weight @ (errors[:, 0] - residual[:, 0]) ** 2):
        return None
    alike = statistic[:, which] >= statistic[cut, which] - CUT_RANGE
    return times[ends[alike][-1]].item()  # type: ignore[no-any-return]


def _best(evidence: Evidence, rows: Flags) -> int:
    """Return the common action that earns most in these rows, by least squares."""
    taken = evidence.action[rows, None] == evidence.common_actions
    taken = taken[:, (tried := taken.any(axis=0))]
    design, reward = (
        np.column_stack([taken, evidence.basis[rows]]),
        evidence.reward.cells.to_numpy(),
    )
    slopes = np.linalg.lstsq(design, reward[rows])[0]
    return int(np.array(evidence.common_actions)[tried][slopes[: taken.shape[1]].argmax()])


def _thins_out(evidence: Evidence, earlier: Flags, later: Flags) -> bool:
    """Whether some action's rewards vary clearly less in the later rows, by Levene's test."""
    reward = evidence.reward.cells.to_numpy()
    critical = critical_z(len(evidence.common_actions), CHEAP_FALSE_ALARMS)
    for action in evidence.common_actions:
        sides = [reward[rows & (evidence.action == action)] for rows in (earlier, later)]
        if min(map(len, sides)) > 1:
            then, now = (np.abs(side - np.median(side)) for side in sides)
            error = (then.var() / len(then) + now.var() / len(now)) ** 0.5
            if then.mean() - now.mean() > max(critical * error, LEAST_CHANGE * then.mean()):
                return True
    return False


def drifts(evidence: Evidence, log: Log) -> list[Finding]:
    """Find changes of the old rule and of the reward over the log's period.

    Only first rows count, since later ones also differ by how long an episode has run.
    """
    first = (evidence.rows[STEP] == 0).to_numpy()
    if not log.columns.time or not first.any():
        return []
    times = codes_of(evidence.rows[TIME].filter(first))
    period = np.searchsorted(np.quantile(times, np.arange(1, PERIODS) / PERIODS), times)
    weight, unit, action = evidence.weight[first], evidence.unit[first], evidence.action[first]
    when, findings = f'over "{log.columns.time}"', []
    actions = np.argsort(-np.bincount(action))[:MOST_COMPARED]
    critical = critical_z((len(actions) + 1) * PERIODS * (PERIODS - 1))

    for each in actions:
        if shift := _shift(1.0 * (action == each), period, weight, unit, critical):
            named = log.actions.is_labelled and f'"{log.actions.by_index(None)[each]}"'
            message = (
                f"The old rule changed {when}: the share of {named or 'some actions'} went from "
                f"{shift[0]:.0%} to {shift[1]:.0%}. The verdict allows for when a row was logged, "
                "and its lift is over the old rule as it was on average."
            )
            findings.append(Finding("rule_changed", message, log.columns.time))
            break
    if shift := _shift(
        log.sign * evidence.reward.cells.to_numpy()[first], period, weight, unit, critical
    ):
        message = (
            f'"{log.columns.reward}" drifted {when}: the mean of an episode\'s first row went from '
            f"{shift[0]:.3g} to {shift[1]:.3g}. Actions are compared within each period, so that "
            "does not pass for an effect."
        )
        findings.append(Finding("reward_drifted", message, log.columns.reward))
    return findings


def _shift(
    values: Floats, period: Indices, weight: Floats, unit: Indices, critical: float
) -> tuple[float, float] | None:
    """Return the means of the two periods that differ most, in order, if they clearly do."""
    totals = np.bincount(period, weight)
    filled = np.flatnonzero(totals)
    if len(filled) < 2:
        return None
    means = np.bincount(period, weight * values) / np.maximum(totals, 1e-300)
    early, late = sorted(filled[[means[filled].argmin(), means[filled].argmax()]])
    missed = values - np.average(values, weights=weight)
    share = (period == late) / totals[late] - (period == early) / totals[early]
    error = np.linalg.norm(np.bincount(unit, share * weight * missed))
    least = max(critical * error, LEAST_SHIFT * np.average(missed**2, weights=weight) ** 0.5)
    return (
        (float(means[early]), float(means[late]))
        if abs(means[late] - means[early]) > least > 0
        else None
    )

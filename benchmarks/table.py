"""One table of all results, with each contender's difference from the first on the same seeds."""

from collections import defaultdict
from dataclasses import replace
from importlib import import_module
from itertools import chain

import numpy as np
from scipy import stats

HEADER = ["case", "figure", "contender", "runs", "mean", "lowest", "highest", "difference"]
ROUNDING = 1e-12
BEST_PEER = "the best peer on each log"


def markdown(header, rows):
    lines = chain([header, ["---"] * len(header)], rows)
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def number(value, sign=""):
    return f"{value:{sign},.0f}" if abs(value) >= 1000 else f"{value:{sign}.3g}"


def standard_error(values):
    return float(np.std(values, ddof=1) / len(values) ** 0.5)


def summary(values):
    """The mean with its standard error, and the means of the lowest and the highest tenth."""
    if all(isinstance(each, bool) for each in values):
        return [f"{sum(values)} of {len(values)}", "", ""]
    if len(values) == 1:
        return [number(values[0]), "", ""]
    ordered, tenth = np.sort(values), -(-len(values) // 10)
    mean = f"{number(ordered.mean())} ± {standard_error(values):.2g}"
    return [mean, number(ordered[:tenth].mean()), number(ordered[-tenth:].mean())]


def difference(own, base):
    """The mean of `own` less `base` over the runs that both have, with its standard error.

    A star marks one that a paired t-test finds at the 5% level. A yes or no is counted instead.
    """
    gaps = np.array([float(own[run]) - float(base[run]) for run in own if run in base])
    if np.allclose(gaps, 0, atol=ROUNDING):
        return "none" if len(gaps) else ""
    if all(isinstance(each, bool) for each in own.values()):
        return f"{np.sum(gaps > 0)} more, {np.sum(gaps < 0)} fewer"
    if len(gaps) == 1:
        return number(gaps[0], "+")
    error = standard_error(gaps)
    clear = abs(gaps.mean()) > stats.t.ppf(0.975, len(gaps) - 1) * error
    return f"{number(gaps.mean(), '+')} ± {error:.2g}" + " *" * bool(clear)


def collect(jobs, full):
    """Figures as [case][figure][contender][run], and then the same over all cases of a runner."""

    def nested():
        return defaultdict(lambda: defaultdict(lambda: defaultdict(dict)))

    cases, pooled = nested(), nested()
    for job in jobs:
        headline = getattr(import_module(f"benchmarks.{job.runner}"), "HEADLINE", ())
        family, run = job.case.basis is not None, (job.name, job.seed)
        for figure, value in (job.result() or {}).items():
            if value is None or (family and not full and figure not in headline):
                continue
            contenders = cases[f"{job.runner} {job.name}"][figure]
            contenders[job.who.label][run] = value
            if family and figure in headline and not job.who.peer:
                pooled[f"{job.runner}, all families"][figure][job.who.label][run] = value
            if job.who.peer and figure.startswith("gain") and len(job.case.peers) > 1:
                best = contenders[BEST_PEER] = contenders.pop(BEST_PEER, {})  # to stay last
                best[run] = max(value, best.get(run, value))
    return cases, pooled


def rows_of(cases, first):
    for case, figures in cases.items():
        for figure, contenders in figures.items():
            for label, values in contenders.items():
                gap = "" if label == first else difference(values, contenders.get(first, {}))
                yield [case, figure, label, len(values), *summary([*values.values()]), gap]
                case = figure = ""


def scoreboard(jobs, full=False, totals=False):
    """`full` adds the families' lesser figures, and `totals` leaves out the single cases."""
    cases, pooled = collect(jobs, full)
    several = len({job.name for job in jobs if job.case.basis}) > 1
    shown = pooled if totals else cases | (pooled if several else {})
    return markdown(HEADER, rows_of(shown, jobs[0].who.label))


def each_run(jobs):
    """A row for each job, with all of its figures."""
    results = [(job, result) for job in jobs if (result := job.result())]
    figures = list(dict.fromkeys(figure for _, result in results for figure in result))

    def cell(value):
        return "" if value is None else value if isinstance(value, bool) else number(value)

    rows = (
        [job.name, job.seed, job.who.label, *(cell(result.get(figure)) for figure in figures)]
        for job, result in results
    )
    return markdown(["case", "seed", "contender", *figures], rows)


def notes(jobs):
    """Which seeds the figures rest on, and what is missing from them."""
    marks = {"report" if job.seed >= job.case.report else "design" for job in jobs}
    yield f"These are {' and '.join(sorted(marks))} seeds."
    own = jobs[0].who
    for who in {job.who for job in jobs}:
        if who != own and replace(who, label=own.label) == own:
            yield f"{who.label} has the same source as {own.label}, so they share their results."
    absent = [job for job in jobs if not job.path.exists()]
    failed = defaultdict(list)
    for job in filter(lambda job: job.failure(), absent):
        failed[f"{job.runner} {job.name}, {job.who.label}"].append(job)
    for what, each in failed.items():
        seeds = ", ".join(str(job.seed) for job in each)
        yield f"Failed: {what}, on seeds {seeds}: {each[0].failure()}"
    if waiting := len(absent) - sum(map(len, failed.values())):
        yield f"{waiting} of {len(jobs)} jobs have yet to run."

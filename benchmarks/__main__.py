"""Measure nextbest, beside an earlier commit, its peers or variants of itself.

Each result is kept as it comes, so the same command goes on where it was stopped.
"""

import argparse
import os
import subprocess
import sys
from dataclasses import replace
from fnmatch import fnmatchcase

from benchmarks import answers, figures, table
from benchmarks.jobs import RUNNERS, Contender, Job, cases_of, run
from benchmarks.processes import cache, snapshot
from benchmarks.variants import VARIANTS

# The quick tier: the runs of each case, for about ten minutes on two cores.
QUICK = {
    "quality": {
        "generated/one-step": 12,
        "generated/steps": 8,
        "generated/late": 3,
        "lending": 3,
        "prices/built-in": 2,
        "limits/one-step": 2,
        "outside/acic": 10,
        "outside/letters": 2,
        "outside/letters-skewed": 2,
        "outside/warfarin": 3,
        "outside/sepsis-10": 3,
        "outside/sepsis-100": 3,
        "outside/icu-sepsis": 2,
    },
    "calibration": {
        "trained/plain": 8,
        "trained/trends": 8,
        "trained/tails": 8,
        "trained/episodes": 6,
        "trained/amounts": 6,
        "fixed/lending": 12,
        "fixed/rare": 12,
        "fixed/hidden": 12,
        "fixed/few-states-6": 12,
        "fixed/sepsis-10": 12,
    },
    "faults": {"kills": 1},
    "speed": {"train/one-step": 2, "train/lending": 2, "decide/network": 2},
}
QUICK_SIZES = {"kills": 4}


def parser():
    found = argparse.ArgumentParser(
        prog="python -m benchmarks", description=__doc__, allow_abbrev=False
    )
    add = found.add_argument
    add("runner", nargs="?", default="quick", choices=["quick", *RUNNERS, "list"])
    add("cases", nargs="*", help="names, or patterns such as 'outside/*'; by default, all")
    add = found.add_argument_group("contenders, beside this checkout").add_argument
    add("--beside", nargs="+", default=[], metavar="COMMIT")
    add("--peers", nargs="*", metavar="PEER", help="these, or those that suit each case")
    add("--learners", nargs="+", default=[], metavar="LEARNER")
    add("--variants", nargs="+", default=[], metavar="PATTERN", help="such as 'blend/*'")
    add = found.add_argument_group("logs").add_argument
    add("--report", action="store_true", help="use the seeds that must guide no design")
    add("--runs", type=int, help="how many seeds of each case")
    add("--seeds", type=int, nargs="+", help="exactly these")
    add("--size", type=int, help="episodes, rows or kills, in place of each case's own")
    add("--judged", action="store_true", help="for quality: train with the verdict, as users do")
    add = found.add_argument_group("running").add_argument
    add("--workers", type=int, default=len(os.sched_getaffinity(0)))
    add("--background", action="store_true", help="return at once; see the results with --show")
    add("--show", action="store_true", help="run nothing, and print what there is so far")
    add("--again", action="store_true", help="forget these jobs' results first")
    add = found.add_argument_group("the table").add_argument
    add("--full", action="store_true", help="every figure")
    add("--totals", action="store_true", help="only the rows over all families")
    add("--each", action="store_true", help="a row for each run")
    add("--publish", action="store_true", help="also record them in docs/figures.md")
    return found


def matching(names, patterns, what):
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            sys.exit(f'No {what} is called "{pattern}". `python -m benchmarks list` names them.')
    return [name for name in names if any(fnmatchcase(name, each) for each in patterns)]


def chosen_cases(asked, variants):
    """Each as its runner, its name, its number of runs and its size."""
    if asked.runner == "quick":
        names = matching([n for tier in QUICK.values() for n in tier], asked.cases or ["*"], "case")
        return [
            (runner, name, runs, QUICK_SIZES.get(name, cases_of(runner)[name].size))
            for runner, tier in QUICK.items()
            for name, runs in tier.items()
            if name in names
        ]
    cases = cases_of(asked.runner)
    suited = [pattern for name in variants for pattern in VARIANTS[name].cases]
    if suited and not asked.cases:
        names = [name for name in cases if any(fnmatchcase(name, each) for each in suited)]
    elif asked.cases:
        names = matching(cases, asked.cases, f"case of {asked.runner}")
    else:
        names = [name for name, case in cases.items() if case.runs]
    return [(asked.runner, name, cases[name].runs or 1, cases[name].size) for name in names]


def plan(asked):
    """The jobs, and a line for each case that is skipped."""
    variants = matching(VARIANTS, asked.variants, "variant")
    here = Contender("this checkout", snapshot())
    commits = [Contender(commit, snapshot(commit)) for commit in asked.beside]
    jobs, skipped = [], []
    for runner, name, runs, size in chosen_cases(asked, variants):
        case, runs = cases_of(runner)[name], asked.runs or runs
        first = case.report if asked.report else 0
        seeds = asked.seeds or range(first, first + runs)
        reason = case.missing()
        if not (asked.report or asked.seeds):
            seeds = seeds[: case.report]
            reason = reason or (not seeds and "it is set aside, and runs only with --report")
        if reason:
            skipped.append(f"Skipped: {runner} {name}, since {reason}.")
            continue
        others = [
            replace(here, label=each, variant=each)
            for each in variants
            if asked.cases or any(fnmatchcase(name, p) for p in VARIANTS[each].cases)
        ]
        if case.basis:
            others += [replace(here, label=each, learner=each) for each in asked.learners]
        if case.peers and asked.peers is not None:
            others += [replace(here, label=each, peer=each) for each in asked.peers or case.peers]
        flags = asked.judged and runner == "quality", asked.peers is not None and runner == "speed"
        jobs += [
            Job(runner, name, seed, asked.size or size, who, *flags)
            for seed in seeds
            for who in (here, *commits, *others)
        ]
    return jobs, skipped


def listing():
    rows = [
        (runner, name, f"{case.size:,}" if case.size else "", case.runs, " ".join(case.needs))
        for runner in RUNNERS
        for name, case in cases_of(runner).items()
    ]
    variants = [(name, each.says, " ".join(each.cases)) for name, each in VARIANTS.items()]
    return "\n\n".join(
        [
            table.markdown(["runner", "case", "size", "runs", "needs"], rows),
            table.markdown(["variant", "what it does", "cases"], variants),
        ]
    )


def main(arguments):
    """Gives the exit status, which is 1 if a job of this checkout failed or an answer differs."""
    asked = parser().parse_intermixed_args(arguments)
    if asked.runner == "list":
        print(listing())
        return 0
    if asked.runner == "answers":
        asked.beside = asked.beside or ["HEAD"]
    jobs, skipped = plan(asked)
    if not jobs:
        print(*skipped or ["No case suits these variants."], sep="\n")
        return 0 if skipped else 1
    if asked.background:
        return in_background([each for each in arguments if each != "--background"])
    if not asked.show:
        for job in jobs if asked.again else ():
            job.path.unlink(missing_ok=True)
        # Every case's first seed comes first, so that a run that is cut short is still even.
        firsts = {(job.runner, job.name): job.seed for job in reversed(jobs)}
        run(sorted(jobs, key=lambda job: job.seed - firsts[job.runner, job.name]), asked.workers)
    if asked.runner == "answers":
        print(answers.comparison(jobs))
    else:
        print(
            table.each_run(jobs) if asked.each else table.scoreboard(jobs, asked.full, asked.totals)
        )
    print("", *table.notes(jobs), *skipped, sep="\n")
    if asked.publish:
        figures.publish(jobs)
    own = (job for job in jobs if job.who.label not in asked.beside)
    failed = any(job.failure() and not job.path.exists() for job in own)
    return int(failed or (asked.runner == "answers" and not answers.are_same(jobs)))


def in_background(arguments):
    with (path := cache("background.log")).open("a") as log:
        started = subprocess.Popen(
            [sys.executable, "-m", "benchmarks", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    print(f"It writes to {path}. Stop it with: kill -- -{started.pid}")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

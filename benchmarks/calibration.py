"""Do intervals hold the true lift, and are verdicts right? The default run takes half an hour."""

import argparse

import numpy as np
import polars as pl

import nextbest
from benchmarks.calibration_worlds import POLICIES, WORLDS
from benchmarks.common import DATA, print_table
from nextbest.evaluation.judge import Judge
from nextbest.evaluation.targets.kinds import chosen

HEADER = [
    "world",
    "episodes",
    "logs",
    "intervals given",
    "hold the truth (good, same, worse)",
    "hold, in all",
    "`better`: good",
    "`better`: same, worse",
    "mean width over DR's",
]


def judge_logs(world, seeds, episodes):
    """For each policy, its evaluation on each log."""
    found = {policy: [] for policy in POLICIES}
    for seed in seeds:
        labels = pl.col(POLICIES).cast(pl.String).cast(pl.Categorical)
        log = nextbest.read_log(
            world.simulate(episodes, seed).with_columns(labels), **world.columns
        )
        judge = Judge(log, world.gamma, hidden=POLICIES)
        for policy in POLICIES:
            found[policy].append(judge.evaluate(chosen(policy, log)))
    return found


def share(flags):
    return f"{sum(flags) / len(flags):.1%}" if flags else "-"


def summary(world, found):
    holds = {
        policy: [
            each.lift.low <= world.lift(policy) <= each.lift.high
            for each in evaluations
            if each.lift.low is not None
        ]
        for policy, evaluations in found.items()
    }
    better = {policy: [each.verdict == "better" for each in found[policy]] for policy in POLICIES}
    pairs = ((each.policy, each.estimates["dr"]) for each in found["good"])
    widths = [(a.high - a.low, b.high - b.low) for a, b in pairs if None not in (a.low, b.low)]
    return [
        share([each.lift.low is not None for policy in POLICIES for each in found[policy]]),
        ", ".join(share(holds[policy]) for policy in POLICIES),
        share([held for policy in POLICIES for held in holds[policy]]),
        share(better["good"]),
        f"{share(better['same'])}, {share(better['worse'])}",
        f"{np.divide(*np.mean(widths, axis=0)):.2f}" if widths else "-",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--worlds", nargs="+", choices=WORLDS, default=list(WORLDS))
    parser.add_argument("--logs", type=int, default=200)
    parser.add_argument("--episodes", type=int, help="instead of each world's own number")
    options = parser.parse_args()

    def rows():
        for name in options.worlds:
            if name != "sepsis" or DATA.is_dir():
                world, episodes = WORLDS[name], options.episodes or WORLDS[name].episodes
                found = judge_logs(world, range(1, 1 + options.logs), episodes)
                yield [name, f"{episodes:,}", options.logs, *summary(world, found)]

    print_table(HEADER, rows())


if __name__ == "__main__":
    main()

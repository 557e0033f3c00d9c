"""On the slate world: the gain of slate-q, and how often intervals hold the true lift."""

import argparse

import numpy as np

import nextbest
from benchmarks.catalogue import trained
from benchmarks.common import print_table
from nextbest.worlds import slates as world

RULES = {"leaning to clicks": world.logging_rule, "uniform": world.random_rule}


def logged(episodes, seed, rule):
    return nextbest.read_log(world.simulate(episodes, seed, rule), **world.COLUMNS)


def holds(estimate, truth):
    return estimate.low is not None and estimate.low <= truth <= estimate.high


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=8000)
    parser.add_argument(
        "--seeds", type=int, default=3, help="policies to train on each kind of log"
    )
    parser.add_argument("--logs", type=int, default=14, help="fresh logs to judge each one on")
    options = parser.parse_args()
    best, by_clicks = world.true_value(None), world.true_value(world.click_rule)
    rows = []
    for name, rule in RULES.items():
        usual, gains, held, errors, widths = world.true_value(rule), [], [], [], []
        for seed in range(options.seeds):
            run = trained(logged(options.episodes, seed, rule), seed)
            lift = world.true_value(world.rule_of(run.policy)) - usual
            gains.append(lift / (best - usual))
            fresh = range(1000 * (seed + 1), 1000 * (seed + 1) + options.logs)
            others = (logged(round(0.3 * options.episodes), other, rule) for other in fresh)
            for found in (run.evaluation, *(nextbest.evaluate(log, run.policy) for log in others)):
                held.append(holds(found.lift, lift))
                errors.append(found.lift.value - lift)
                widths.append((found.lift.high - found.lift.low) / 2 if found.lift.low else np.nan)
        rows.append(
            (
                name,
                f"{np.mean(gains):.2f} (lowest {min(gains):.2f})",
                f"{(by_clicks - usual) / (best - usual):.2f}",
                f"{best - usual:.2f}",
                f"{np.mean(errors):+.2f}",
                f"{np.nanmean(widths):.2f}",
                f"{sum(held)} of {len(held)}",
            )
        )
    header = ("log", "gain", "gain by clicks", "best lift", "bias", "half-width", "intervals held")
    print_table(header, rows)


if __name__ == "__main__":
    main()

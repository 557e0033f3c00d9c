"""Does each hand-set correction earn its place? Each is switched off in turn, on the same logs.

A learner's figure is its gain, from the old rule (0) to the best policy (1). A verdict's figures
are its root-mean-square error, in true lifts, and the share of its intervals that miss the truth.
"""

import argparse
from contextlib import nullcontext
from functools import cache, partial
from tempfile import TemporaryDirectory
from unittest.mock import patch

import jax
import numpy as np

import nextbest
from benchmarks import auto_quality, calibration, calibration_worlds, catalogue, price_worlds
from benchmarks.common import print_table
from nextbest.learners.registry import parse_learner
from nextbest.training.fit import fit, to_policy
from nextbest.training.task import Task
from nextbest.worlds import pricing, slates

CASES = auto_quality.cases(0.99)
training_data = cache(lambda name, seed: auto_quality.training_data(CASES[name], seed))


def learned(learner, name, seeds):
    def gain(seed):
        data = training_data(name, seed)
        fitted = fit(parse_learner({"name": learner}), Task(data, seed))
        return CASES[name].score(to_policy(fitted, data))

    return f"{np.mean([gain(seed) for seed in range(seeds)]):.3g}"


def from_catalogue(name, seeds):
    case, *arguments = catalogue.CASES[name]
    return f"{np.mean([case(*arguments, 20_000, seed, holdout=0) for seed in range(seeds)]):.3g}"


def played(name, seeds):
    def mean_return(seed):
        with TemporaryDirectory() as out:
            return nextbest.online(name, out, learner="sac", steps=8000, seed=seed).mean_return

    return f"{np.mean([mean_return(seed) for seed in range(seeds)]):.3g}"


def errors(lifts, truths, unit):
    missed = [
        x.low is not None and not x.low <= t <= x.high for x, t in zip(lifts, truths, strict=True)
    ]
    error = np.sqrt(np.mean((np.array([x.value for x in lifts]) - truths) ** 2)) / abs(unit)
    return f"{error:.3f}, {np.mean(missed):.0%}"


def judged(name, seeds):
    world = calibration_worlds.WORLDS[name]
    found = calibration.judge_logs(world, range(1, 1 + 10 * seeds), min(world.episodes, 2000))
    lifts = [each.lift for evaluations in found.values() for each in evaluations]
    truths = [world.lift(policy) for policy, evaluations in found.items() for _ in evaluations]
    return errors(lifts, truths, world.lift("good"))


@cache
def price_policy(name):
    world = price_worlds.WORLDS[name]
    panel, value, logged, _ = world.truth()
    log = nextbest.read_log(world.simulate(10_000, 0), **pricing.COLUMNS)
    policy = catalogue.trained(log, 0, holdout=0).policy
    return policy, value(policy.predict(panel)["action"].to_numpy()) - logged


def judged_prices(name, seeds):
    (policy, truth), world = price_policy(name), price_worlds.WORLDS[name]
    tables = (world.simulate(5000, 1 + seed) for seed in range(10 * seeds))
    lifts = [
        nextbest.evaluate(nextbest.read_log(t, **pricing.COLUMNS), policy).lift for t in tables
    ]
    return errors(lifts, [truth] * len(lifts), truth)


@cache
def slate_policy():
    log = nextbest.read_log(slates.simulate(3000, 0), **slates.COLUMNS)
    policy = catalogue.trained(log, 0, holdout=0).policy
    return policy, slates.true_value(slates.rule_of(policy)) - slates.true_value(
        slates.logging_rule
    )


def judged_slates(_, seeds):
    policy, truth = slate_policy()
    tables = (slates.simulate(1000, 1 + seed) for seed in range(5 * seeds))
    lifts = [nextbest.evaluate(nextbest.read_log(t, **slates.COLUMNS), policy).lift for t in tables]
    return errors(lifts, [truth] * len(lifts), truth)


trees, table = partial(learned, "trees"), partial(learned, "table")
STEPS = "lending 5,000", "other: offers", "other: delayed reward, no propensities"
LONG = "other: regular customers", "cartpole"
ONE_STEP = "other: thresholds", "other: smooth effects", "other: 60 noise columns"
NARROW = "other: narrow logging", "other: a rule that never varied"
HIDING = "lending", "hidden", "sepsis"
# What stands in for each correction, how that is measured, and where it is meant to help.
CORRECTIONS = {
    "learners.trees.TRACE": (0.0, trees, (*STEPS, *LONG)),
    "learners.trees.LONG": ((0.5, 0.0), trees, LONG),
    "learners.trees.NOISIER": (np.inf, trees, (*STEPS, *LONG)),
    "learners.trees.common_level": (lambda *_: 0.0, trees, LONG),
    "learners.trees.ROUNDS": ((6, 6), trees, (*STEPS, *LONG)),
    "learners.trees.NEARBY_POWER": (1.0, trees, (*NARROW, *LONG)),
    "learners.trees.UNKNOWN": (0.0, trees, (*NARROW, *LONG)),
    "learners.trees.never_taken": (lambda *_: 0.0, trees, (*NARROW, *LONG)),
    "learners.trees.first_share": (lambda *_: 0.5, trees, (*ONE_STEP, STEPS[0])),
    "learners.linear.MOST_PRODUCTS": (0, trees, (*ONE_STEP, STEPS[0])),
    "models.linear.STRICTNESS": (1.0, trees, (*ONE_STEP, "other: rare rewards")),
    "learners.table.MOST_SHRUNK": (1e9, table, ("sepsis 20,000",)),
    "networks.stem.EMBEDDING_RATE": (1.0, from_catalogue, ("lists from 2,000 ids",)),
    "networks.stem.SHRINKAGE": (0.0, from_catalogue, ("new items: clicks, 200 items logged",)),
    "networks.pairs.LENIENCE": (1.0, from_catalogue, ("new items: clicks, 200 items logged",)),
    "learners.actor_critic.TEMPERATURE_RATE": (1.0, played, ("Pendulum-v1",)),
    "evaluation.nuisances.LEAST_MEMORY": (0.0, judged, HIDING),
    "evaluation.judge.ratio_memory": (lambda *_: 0.4, judged, HIDING),
    "evaluation.nuisances.MOST_OUTLOOK": (0, judged, HIDING),
    "evaluation.nuisances.LEVEL_PRIOR": (1e9, judged, HIDING),
    "evaluation.ladder.SUSPECTED_BIAS": (0, judged, HIDING),
    "evaluation.ladder.SHOWN_BIAS": (0, judged, HIDING[1:]),
    "evaluation.intervals.NEXT_LARGE": ((0, 0), judged, ("rare",)),
    "models.behaviour.choices.FAINT_ROUNDS": (0, judged, ("estimated",)),
    "models.behaviour.choices.ChoiceBehaviour.calibrated": (
        lambda model, *_: model,
        judged,
        ("estimated",),
    ),
    "evaluation.ratios.amounts.RESCALING": ((1, 1), judged_prices, ("pricing", "narrow noise")),
    "evaluation.ratios.slates.odds_scale": (lambda *_: 1.0, judged_slates, ("slates",)),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=[""], help="only corrections with one of these")
    parser.add_argument("--seeds", type=int, default=3, help="times ten for a verdict")
    options = parser.parse_args()

    @cache
    def figure(measure, world, without=None):
        jax.clear_caches()  # or a compiled loop would keep the constant that it was traced with
        with patch(f"nextbest.{without}", CORRECTIONS[without][0]) if without else nullcontext():
            return measure(world, options.seeds)

    rows = (
        (name, world, figure(measure, world), figure(measure, world, name))
        for name, (_, measure, worlds) in CORRECTIONS.items()
        if any(word in name for word in options.words)
        for world in worlds
    )
    print_table(["correction", "world", "with", "without"], rows)


if __name__ == "__main__":
    main()

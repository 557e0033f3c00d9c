"""The families of logs on which quality and calibration are measured. A new one is one entry."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from operator import methodcaller
from tempfile import TemporaryDirectory

import polars as pl

import nextbest
from benchmarks.jobs import FIRST_REPORT_SEED, Case, fingerprint
from benchmarks.processes import ROOT, cache, made_once
from benchmarks.worlds import (
    always,
    catalogue,
    designs,
    good_rules,
    limited,
    mishaps,
    outside,
    papers,
    small,
    strains,
    tasks,
    unseen,
)
from benchmarks.worlds.builtin import Lending, Pricing, Slates
from benchmarks.worlds.generated import Generated, by_trait
from benchmarks.worlds.nurture import Nurture


@dataclass(frozen=True)
class Family:
    # A World, or what draws one from a seed: a class, a function or a partial, but no lambda.
    world: object
    size: int  # episodes in a log
    quality: int = 0  # logs that each runner takes; with 0, it takes some only when asked by name
    calibration: int | None = 0  # None where `old` is not what a verdict compares with
    # From the world, a policy for `evaluate` to judge. Without it, `train` judges its own.
    judged: Callable | None = None
    settings: dict = field(default_factory=dict)  # keywords of `train`
    peers: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()
    report: int = FIRST_REPORT_SEED  # with 0, the family is set aside for reports alone

    def case(self, measure, runs, peers=()):
        basis = self.world, self.judged, self.settings
        return Case(measure, self.size, runs, self.needs, self.report, peers, basis)


def world_of(job):
    world = FAMILIES[job.name].world
    return _drawn(world, job.seed) if callable(world) else world


@lru_cache(maxsize=4)
def _drawn(draw, seed):
    return draw(seed)


def rows_of(job):
    """The job's log. It is made once, so every contender gets the very same rows."""
    name = f"{job.seed}-{job.size}-{fingerprint(FAMILIES[job.name].world)}.parquet"

    def make(path):
        world_of(job).log(job.seed, job.size).write_parquet(path)

    return pl.read_parquet(made_once(cache("logs", job.name, name), make))


def trained(job, folder, **settings):
    """The run of `train` on the job's log, and its policy with seeded draws."""
    world = world_of(job)
    settings |= {"gamma": world.gamma, **world.settings, **FAMILIES[job.name].settings}
    settings |= {"learner": job.who.learner} if job.who.learner else {}
    run = nextbest.train(nextbest.read_log(rows_of(job), **world.columns), folder, **settings)
    return run, nextbest.load(folder, seed=0)


def learned(world):
    """A policy to judge: the default one, from a log of its own."""
    with TemporaryDirectory() as folder:
        log = nextbest.read_log(world.log(10**6, 3000), **world.columns)
        nextbest.train(log, folder, holdout=0)
        return nextbest.load(folder, seed=0)


def first_contact(_):
    return always(1)


def generated(**fixed):
    return partial(Generated.draw, **fixed)


good = methodcaller("good")
ONE_STEP = ("x-learner", "causal-forest", "extra-trees", "lightgbm", "one-action")
MANY_ACTIONS = ("extra-trees", "lightgbm", "one-action")
STEPS = ("fitted-q", "one-action")
SCRIPTED = {"horizon": 12, "rule": "script", "straying": 0.25, "propensities": True, "useless": 4}
MILD_TAIL = strains.EqualMeans("exponential")
SIMULATOR, ICU = ("sepsis_simulator/",), ("icu_sepsis/",)
# Each design of a one-step log, and its rows. Most of those of "weights" are then dropped.
DESIGNS = {
    "plain": (partial(designs.Designed, designs.plain, straying=0.5), 3000),
    "trends": (partial(designs.Designed, designs.ramped, rule="uniform"), 3000),
    "units": (partial(designs.Designed, designs.by_store, rule="uniform", actions=2), 3000),
    "weights": (partial(designs.Designed, designs.thinned, straying=0.5), 9000),
    "tails": (partial(designs.Designed, designs.skewed, tails="rare", straying=0.5), 3000),
    "overlap": (partial(designs.Designed, designs.plain, rule="script", straying=0.15), 3000),
}

FAMILIES = {
    # Drawn from a seed, and solved exactly.
    "generated/one-step": Family(generated(one_step=True), 5000, 24, peers=ONE_STEP, report=200),
    "generated/steps": Family(generated(), 5000, 16, peers=STEPS, report=200),
    "generated/faint": Family(
        generated(one_step=True, baseline=3.0, tails="normal"), 5000, 10, peers=ONE_STEP
    ),
    "generated/joint": Family(
        generated(one_step=True, shape="joint", tails="normal"), 5000, 10, peers=ONE_STEP
    ),
    "generated/late": Family(generated(late=True, **SCRIPTED), 5000, 5, peers=STEPS),
    "generated/hidden": Family(
        generated(late=True, hidden=True, tiring=0.4, **SCRIPTED),
        20_000,
        5,
        settings={"history": True},
    ),
    "nurture/seen": Family(Nurture(), 5000, 5, peers=STEPS),
    "nurture/hidden": Family(Nurture(hidden=True), 20_000, 5, settings={"history": True}),
    "generated/cautious": Family(
        generated(**SCRIPTED), 5000, calibration=5, settings={"cautious": True}, report=300
    ),
    # Each is hard in a way of its own.
    "small/thresholds": Family(small.Steps(), 4000, 5, peers=ONE_STEP),
    "small/smooth": Family(small.Smooth(), 4000, 5, peers=ONE_STEP),
    "small/noise-columns": Family(small.Smooth(width=64), 4000, 5, peers=ONE_STEP),
    "small/rare": Family(small.Rare(), 20_000, 5, peers=ONE_STEP),
    "small/narrow": Family(small.Narrow(), 5000, 5, peers=ONE_STEP),
    "small/never-varied": Family(small.Narrow(straying=0, logged_chances=False), 5000, 5),
    "small/offers": Family(small.Offers(actions=5, horizon=6), 5000, 5, peers=STEPS),
    "small/regulars": Family(small.Regulars(horizon=100), 250, 5, peers=STEPS),
    "small/delayed": Family(small.Delayed(4, 3, 200, logged_chances=False), 600, 5, peers=STEPS),
    "good-rule/thresholds": Family(good_rules.Steps(), 4000, 5, peers=ONE_STEP),
    "good-rule/smooth": Family(good_rules.Smooth(logged_chances=False), 4000, 5, peers=ONE_STEP),
    "good-rule/rare": Family(good_rules.Rare(), 20_000, 5, peers=ONE_STEP),
    "good-rule/offers": Family(good_rules.Offers(actions=5, horizon=6), 5000, 5, peers=STEPS),
    "good-rule/regulars": Family(good_rules.Regulars(horizon=100), 250, 5, peers=STEPS),
    "lending": Family(Lending(), 5000, 5, peers=STEPS),
    **{
        f"rules/depth-{depth}{suffix}": Family(
            partial(small.Tree, depth=depth), size, 4, settings={"learner": "rules"}, report=100
        )
        for depth, size, suffix in [
            (1, 5000, ""),
            (2, 5000, ""),
            (2, 20_000, "-large"),
            (3, 20_000, ""),
        ]
    },
    # Amounts, items and slates.
    "prices/built-in": Family(Pricing(), 10_000, 5, peers=("lightgbm",)),
    "prices/gentle": Family(small.GentleDemand(), 10_000, 5, peers=("lightgbm",)),
    "prices/steep": Family(small.SteepDemand(), 10_000, 5, peers=("lightgbm",)),
    "prices/linear": Family(small.LinearDemand(width=20), 10_000, 5, peers=("lightgbm",)),
    "prices/narrow": Family(small.NarrowPrices(), 10_000, 5, peers=("lightgbm",)),
    "prices/edge": Family(small.EdgePrices(), 10_000, 5, peers=("lightgbm",)),
    "items/ratings": Family(partial(catalogue.NewItems, catalogue.ratings, 200), 40_000, 2),
    "items/few-ratings": Family(partial(catalogue.NewItems, catalogue.ratings, 40), 40_000, 2),
    "items/clicks": Family(partial(catalogue.NewItems, catalogue.clicks, 200), 40_000, 2),
    "items/sales": Family(partial(catalogue.NewItems, catalogue.sales, 200), 40_000, 2),
    **{
        f"ids/{kind}": Family(partial(catalogue.SparseIds, kind), 40_000, 2)
        for kind in ("label", "list", "map")
    },
    "slates/leaning": Family(Slates(), 8000, 2),
    "slates/uniform": Family(Slates(uniform=True), 8000, 2),
    # Under limits, and each again without them.
    **{
        f"limits/{name}{suffix}": Family(
            partial(world, limited=not suffix), size, logs, None, report=200
        )
        for name, world, size, logs in [
            ("one-step", partial(limited.offers, one_step=True), 10_000, 6),
            ("offers", limited.offers, 5000, 3),
            ("lending", limited.funders, 6000, 8),
        ]
        for suffix in ("", "-free")
    },
    # Other people's benchmarks.
    "outside/acic": Family(outside.Acic, 4322, 10, peers=ONE_STEP, needs=("acic2016/",)),
    **{
        f"outside/letters{suffix}": Family(
            partial(outside.Classes, outside.letters, skew=skew),
            14_000,
            5,
            peers=MANY_ACTIONS,
            needs=("letter/",),
        )
        for suffix, skew in [("", 0.0), ("-skewed", 0.8)]
    },
    "outside/warfarin": Family(
        partial(outside.Classes, outside.warfarin), 3800, 5, peers=ONE_STEP, needs=("warfarin/",)
    ),
    **{
        f"outside/sepsis-{percent}": Family(
            outside.SepsisSimulator(percent / 100), 10_000, 5, 40, peers=STEPS, needs=SIMULATOR
        )
        for percent in (10, 30, 100)
    },
    "outside/icu-sepsis": Family(outside.IcuSepsis(), 20_000, 5, peers=STEPS, needs=ICU),
    "outside/cartpole": Family(outside.CartPoleLog(), 101, 1, None, needs=("reagent/",)),
    "outside/cartpole-config": Family(
        outside.CartPoleLog(),
        101,
        calibration=None,
        settings={"config": ROOT / "examples/cartpole_log.toml"},
        needs=("reagent/",),
    ),
    # More of them, from their papers and from Gymnasium. Those of `aside/` guide no design.
    **{
        f"{'aside' if aside else 'papers'}/{name}": Family(
            world, size, 5, peers=peers, report=0 if aside else FIRST_REPORT_SEED
        )
        for name, world, size, peers, aside in [
            ("digits", partial(outside.Classes, papers.digits), 1257, MANY_ACTIONS, False),
            ("waveform", partial(outside.Classes, papers.waveform), 5000, ONE_STEP, True),
            ("led", partial(outside.Classes, papers.led, skew=0.8), 5000, MANY_ACTIONS, True),
            ("setup-a", papers.Setup("A", 0.5), 2000, ONE_STEP, False),
            ("setup-b", papers.Setup("B", 0.8), 2000, ONE_STEP, True),
            ("setup-d", papers.Setup("D", 0.0), 2000, ONE_STEP, True),
            ("dose-wave", papers.WAVE, 500, ("lightgbm",), False),
            ("dose-peak", papers.PEAK, 800, ("lightgbm",), False),
            ("dose-parabola", papers.PARABOLA, 800, ("lightgbm",), True),
        ]
    },
    **{
        f"{'aside' if aside else 'tasks'}/{name}-{rule}": Family(
            world(name, random),
            size,
            5,
            None,
            peers=STEPS,
            report=0 if aside else FIRST_REPORT_SEED,
        )
        for world, name, size, shares, aside in [
            (tasks.Grid, "taxi", 300, (0.9, 0.5, 0.1), False),
            (tasks.Grid, "lake", 1000, (0.9, 0.5, 0.1), False),
            (tasks.Grid, "cliff", 200, (0.9, 0.5, 0.1), True),
            (tasks.Control, "pole", 200, (1.0, 0.8, 0.6), False),
            (tasks.Control, "car", 100, (0.5, 0.3, 0.1), False),
            (tasks.Control, "acrobot", 100, (0.7, 0.4, 0.15), True),
        ]
        for rule, random in zip(("poor", "fair", "good"), shares, strict=True)
    },
    # The verdict of `train`, on the policy that it saves.
    **{
        f"trained/{name}": Family(world, size, calibration=40)
        for name, (world, size) in DESIGNS.items()
    },
    "trained/episodes": Family(designs.ShortEpisodes.of, 1500, calibration=40),
    "trained/amounts": Family(designs.Doses, 3000, calibration=40),
    "trained/slates": Family(Slates(), 1500, calibration=40),
    "trained/no-effect": Family(small.Null(width=4, actions=3), 1500, calibration=40),
    # The verdict of `evaluate`, on a fixed policy.
    **{
        f"fixed/{name}": Family(world, size, 0, 100, first_contact)
        for name, (world, size) in DESIGNS.items()
    },
    "fixed/rare": Family(designs.Shoppers(), 5000, 0, 100, good),
    "fixed/amounts": Family(designs.Doses, 3000, 0, 100, good),
    "fixed/prices": Family(Pricing(), 5000, 0, 100, good),
    "fixed/slates": Family(Slates(), 1000, 0, 100, learned),
    "fixed/generated": Family(designs.ShortEpisodes.of, 1500, 0, 100, by_trait),
    "fixed/lending": Family(Lending(people=20_000), 2000, 0, 100, good),
    "fixed/estimated": Family(Lending(propensities=False, people=20_000), 2000, 0, 100, good),
    "fixed/cut-off": Family(Lending(cut_off=True, people=20_000), 2000, 0, 100, good),
    "fixed/offers": Family(designs.Subscribers(), 2000, 0, 100, good),
    "fixed/hidden": Family(designs.Subscribers(hidden=True), 1000, 0, 100, good),
    **{
        f"fixed/few-states-{steps}": Family(
            partial(designs.FewStates, steps=steps), 4000, 0, 100, good, report=6100
        )
        for steps in (1, 3, 6, 12)
    },
    "fixed/few-states-lag": Family(
        partial(designs.FewStates, steps=4, lag=0.2), 2000, 0, 100, good
    ),
    **{
        f"fixed/sepsis-{percent}": Family(
            outside.SepsisSimulator(percent / 100), 2000, 0, 100, good, needs=SIMULATOR
        )
        for percent in (10, 30, 100)
    },
    "fixed/icu-sepsis": Family(outside.IcuSepsis(), 1000, 0, 100, good, needs=ICU),
    # Where an interval is apt to miss, or to be needlessly wide.
    **{
        f"strains/{name}{suffix}": Family(world, size, 0, 100 if judged else 40, judged)
        for name, strained, clean, size, judged in [
            ("linear", strains.Linear(0.1), strains.Linear(0.1, slopes=0), 3000, first_contact),
            ("plain-test", strains.Linear(0.128, 0), strains.Linear(0.0, 0), 3000, None),
            ("stores", strains.Stores(1000), strains.Stores(20), 4000, None),
            ("parity", strains.Parity(3), strains.Parity(1), 4000, None),
            ("minors", strains.Minors(0.06), strains.Minors(0.0), 3000, None),
            ("lognormal", strains.EqualMeans("lognormal"), MILD_TAIL, 3000, first_contact),
            ("pareto", strains.EqualMeans("pareto"), MILD_TAIL, 3000, first_contact),
            ("limit", strains.Harmful(0.03), strains.Harmful(0.5), 4000, None),
            ("detours", strains.Detours(0.04), strains.Detours(0.5), 3000, first_contact),
            ("teaser", strains.Teaser(12), strains.Teaser(6), 400, good),
        ]
        for suffix, world in (("", strained), ("-clean", clean))
    },
    # Outcomes that the log has not seen.
    **{
        f"mishaps/{name}{'-clean' * clean}": Family(world(clean), size, 0, 100, judged)
        for name, world, size, judged in [
            ("unripe-loans", unseen.Loans, 4000, first_contact),
            ("unripe-nudge", unseen.Nudge, 3000, first_contact),
            ("running-leads", unseen.Leads, 2000, methodcaller("closing")),
            ("blank-by-income", unseen.BlankByIncome, 3000, first_contact),
            ("blank-if-bad-12", unseen.BlankIfBad, 3000, first_contact),
            ("blank-if-bad-30", partial(unseen.BlankIfBad, share=0.3), 3000, first_contact),
            ("censored", unseen.Lifetimes, 3000, first_contact),
            ("counted", unseen.Visitors, 24_000, first_contact),
        ]
        for clean in (False, True)
    },
    # Ordinary logs that mislead, each with a clean twin. A leak misleads only a learned policy.
    **{
        f"mishaps/{name}{suffix}": Family(
            partial(mishaps.Mishap, design, clean=bool(suffix)),
            size,
            calibration=100 if judged else 40,
            judged=judged,
        )
        for name, design, size, judged in [
            ("joined", mishaps.joined, 1500, first_contact),
            ("customers", mishaps.customers, 3600, first_contact),
            ("ramped", mishaps.ramped, 3000, first_contact),
            ("sorted", mishaps.in_order, 3000, first_contact),
            ("bought", mishaps.bought, 3000, None),
            ("days-late", mishaps.late, 3000, None),
            ("left-out", mishaps.risky, 3000, first_contact),
            ("mediated", mishaps.mediated, 3000, first_contact),
            ("faded", mishaps.faded, 3000, first_contact),
            ("faded-trained", mishaps.faded, 3000, None),
            ("lost-rows", mishaps.lost, 3000, first_contact),
        ]
        for suffix in ("", "-clean")
    },
    # Each needs one of the interval's allowances, which ordinary logs do not.
    "traps/dip": Family(designs.Dip, 5000, 0, 100, good),
    "traps/forgotten": Family(designs.Forgotten(), 3000, 0, 100, good),
    "traps/gap": Family(designs.Gap(), 6000, 0, 100, first_contact),
}

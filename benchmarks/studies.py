"""Questions of quality and calibration that one log and one policy do not answer."""

from dataclasses import replace
from functools import partial
from itertools import product
from math import comb

import numpy as np
import pandas as pd
import polars as pl

import nextbest
from benchmarks import campaigns, lifecycles
from benchmarks.jobs import Case
from benchmarks.processes import DATA, ROOT
from benchmarks.worlds import ROLES, control, designs, frame, share
from benchmarks.worlds.generated import Generated
from nextbest import lspi
from nextbest.worlds import chain, pendulum


def gain(world, policy):
    return share(world.value(policy), world.old, world.best)


def history(job, folder):
    """What --history recovers where a column is hidden, and costs where the past is idle."""
    shown = Generated.draw(job.seed, horizon=(6, 12)[job.seed % 2], tiring=0.4, useless=4)
    hidden, idle = replace(shown, hidden=True), replace(shown, hidden=True, tiring=0.0)
    found = {}
    for name, world, recalling in [
        ("with the column", shown, False),
        *(("without it", hidden, each) for each in (False, True)),
        *(("where contacts do not tire", idle, each) for each in (False, True)),
    ]:
        asked = {"history": recalling, "holdout": 0, "overwrite": True}
        run = nextbest.train(world.log(job.seed, job.size), folder, **world.columns, **asked)
        found[f"gain {name}" + ", with --history" * recalling] = gain(world, run.policy)
        if not recalling:
            found[f"warned {name}"] = any("--history" in w for w in run.evaluation.warnings)
    return found


def cautious_rounds(job, folder, rounds=3):
    """A cautious policy is served, and retrained on all that has been logged since."""
    fixed = {"rule": "script", "straying": 0.25, "propensities": True, "useless": 4}
    world, live = Generated.draw(job.seed, horizon=12, **fixed), folder / "live"
    logs = [world.log(job.seed, job.size)]
    run = nextbest.train(logs[0], folder / "run", cautious=True, **world.columns)
    nextbest.promote(run.folder, live, force=True)
    found = {"gain in round 1": gain(world, nextbest.load(live, 0))}
    for done in range(1, rounds):
        more = world.simulate(job.size, done, nextbest.load(live, done))
        logs.append(more.with_columns(pl.col("id") + done * job.size))
        found[f"promoted in round {done + 1}"] = nextbest.retrain(live, pl.concat(logs)).promoted
        found[f"gain in round {done + 1}"] = gain(world, nextbest.load(live, 0))
    return found


def tree_search(job, _):
    """Two levels of rules, as a share of what the best pair of thresholds gains over one action."""
    from harness.trees import exhaustive, noisy_scores, searching

    found = {}
    for noise in (1, 3):
        x, gains = noisy_scores(job.size, 3, job.seed, noise)
        search, single = searching(x, gains), gains.sum(axis=0).max()
        earned = search.value(search.tree(2))
        found[f"share under noise of {noise}"] = share(earned, single, exhaustive(x, gains))
    return found


def explained(learner, rows, columns, seed, folder):
    """A policy and its features. Rewards hold slopes, steps and a product of the first columns."""
    random = np.random.default_rng(seed)
    x, action = random.normal(size=(rows, columns)), random.integers(3, size=rows)
    terms = np.column_stack([x[:, :3], x[:, :3] > random.normal(0, 0.5, 3), x[:, 0] * x[:, 1]])
    reward = (terms @ random.normal(0, 0.7, (7, 3)))[np.arange(rows), action]
    table = frame(x).with_columns(action=action, reward=reward + random.normal(size=rows))
    asked = {"learner": learner, "propensity": 1 / 3, "holdout": 0, "overwrite": True}
    return nextbest.train(table, folder, **ROLES, **asked).policy, x


def shapley(policy, row, behind, sides):
    """By the definition, over every set of columns."""
    width = len(row)
    sets = np.array(list(product([False, True], repeat=width)))
    mixed = frame(np.where(sets[:, None], row, behind).reshape(-1, width))
    scores = policy.predict(mixed, scores=True, drifting="*").select(r"^score\..*$").to_numpy()
    worth = (scores @ sides).reshape(len(sets), -1).mean(axis=1)
    weights = np.array([1 / (width * comb(width - 1, size)) for size in range(width)])
    return [weights[sets[~own].sum(axis=1)] @ (worth[own] - worth[~own]) for own in sets.T]


def reasons(job, folder):
    """Of `size` rows, those whose leading reason is that of exact Shapley values."""
    found = {}
    for learner, columns in product(("auto", "trees", "rules"), (3, 5)):
        (policy, x), same = explained(learner, 3000, columns, job.seed + columns, folder), 0
        for row in x[: job.size]:
            decision = policy.decide(frame(row[None]).row(0, named=True), explain=True)
            said = decision.explanation
            sides = np.array([(a == decision.action) - (a == said["over"]) for a in range(3)])
            leading = np.abs(shapley(policy, row, x[-1500:], sides)).argmax()
            same += said["reasons"][0]["feature"] == f"x{leading}"
        found[f"{learner}, {columns} columns"] = same
    return found


def lspi_chains(job, _):
    four, twenty, fifty = chain.Chain(4, (2, 3)), chain.Chain(), chain.Chain(50, (10, 41))
    exact = lspi.fit(control.exact_chain_samples(four), lspi.OneHot(4), 2, damping=0)
    middle = lspi.fit(control.chain_samples(twenty, 5000, job.seed), control.CHAIN_BASIS, 2)
    bumps = lspi.Radial(1, 50, count=10, width=4)
    long = lspi.fit(control.chain_samples(fifty, 10_000, job.seed), bumps, 2)
    return {
        "4 states: largest error": np.abs(exact.values(range(4)) - four.true_values(0.9)).max(),
        "20 states: optimal": control.right_positions(twenty, middle).all(),
        "50 states: positions wrong": (~control.right_positions(fifty, long)).sum(),
    }


def lspi_pendulum(job, folder):
    """The steps of 3,000 for which it stays up, from `size` logged episodes."""
    model = lspi.fit(control.pendulum_samples(job.size, job.seed), control.PENDULUM_BASIS, 3)
    log = nextbest.read_log(pendulum.simulate(job.size, job.seed), **pendulum.COLUMNS)
    policy = nextbest.train(log, folder, learner="lspi", holdout=0).policy
    return {
        "with the paper's basis": control.balanced(lambda x, _: model.act(x), 10).mean(),
        "with the learner's defaults": control.balanced(control.pushes_of(policy), 10).mean(),
    }


def lspi_lock(job, _):
    steps = {explore: control.first_opening(explore, job.seed) for explore in ("rmax", "epsilon")}
    return {f"opened with {explore}": step is not None for explore, step in steps.items()}


def played(env, settings, job, folder):
    """The mean return of 100 episodes after live learning, for `size` steps if that is given."""
    nextbest.online(env, folder, seed=job.seed, steps=job.size or None, **settings)
    return {"return": nextbest.rollout(folder, env, episodes=100).mean_return}


def half_width(estimate):
    return (estimate.high - estimate.low) / 2


def hidden_bias(odds, job, _):
    rows, sharp = designs.confounded(odds, job.seed, job.size)
    lift = nextbest.evaluate(rows, always=True, hidden_bias=odds, **ROLES).lift
    held = lift.low <= 0 <= lift.high
    return {"held the truth": held, "half-width over the sharp bound": half_width(lift) / sharp}


def trial(read, action, reward, arm, afterwards, *_):
    """One arm of a public trial, with estimated propensities."""
    rows = read()
    took, earned = (rows[action] == arm).to_numpy(), rows[reward].to_numpy()
    variance = sum(earned[side].var(ddof=1) / side.sum() for side in (took, ~took))
    log = nextbest.read_log(rows, action=action, reward=reward, ignore=afterwards)
    own = half_width(nextbest.evaluate(log, always=arm).lift)
    return {"half-width over that of plain means": own / (1.96 * (1 - took.mean()) * variance**0.5)}


def daily_caps(job, folder, applicants=60_000):
    """Does the interval under limits on averages hold what is earned under hard daily caps?"""
    from nextbest.worlds import capped_lending as world

    def earned(**rule):
        rows = world.simulate(applicants, 10**6, **rule)
        return (rows["margin"] * 0.99 ** (rows["round"] - 1)).sum() / applicants

    limit = [f"{name}={cap / world.APPLICANTS_A_DAY}" for name, cap in world.CAPS.items()]
    run = nextbest.train(world.simulate(job.size, job.seed), folder, limit=limit, **world.COLUMNS)
    lift, real = run.evaluation.lift, earned(rule=world.rule_of(run.policy)) - earned()
    ends = {"lower end": lift.low, "upper end": lift.high}
    return {"held the truth": lift.low <= real <= lift.high, "true lift": real, **ends}


REWARDS = {
    "normal": lambda random, size: random.normal(size=size),
    "a click in 100": lambda random, size: 1.0 * (random.random(size) < 0.01),
    "a heavy-tailed sale in 20": lambda random, size: (
        (random.random(size) < 0.05) * random.lognormal(3, 1.2, size)
    ),
}


def equal_arms(job, _):
    """The share of `size` experiments with a false lead, each looked at 50 times."""
    from nextbest.operations.monitoring.arms import difference, moments_of

    def is_false(draw, held):
        rows = {"reward": draw(random, 10_000), "held": random.random(10_000) < held}
        rows |= {"share": held, "look": np.arange(10_000) // 200, "decisions": 1}
        cells = moments_of(pl.DataFrame(rows))
        return any(difference(cells.filter(pl.col("look") <= look)).sign for look in range(50))

    random = np.random.default_rng(job.seed + 1)
    return {
        f"{name}, --share {held}": np.mean([is_false(draw, held) for _ in range(job.size)])
        for name, draw in REWARDS.items()
        for held in (0.1, 0.5)
    }


QUALITY = {
    "history": Case(history, 5000, 2, report=200),
    "cautious-rounds": Case(cautious_rounds, 5000, report=300),
    "rules/search": Case(tree_search, 300, 5, report=100),
    "reasons": Case(reasons, 60, report=200),
    "lspi/chains": Case(lspi_chains, runs=50),
    "lspi/pendulum": Case(lspi_pendulum, 1000, 10),
    "lspi/lock": Case(lspi_lock, runs=10),
    **{
        f"live/{name}": Case(partial(played, "CartPole-v1", {"learner": name}), runs=5)
        for name in ("dqn", "c51", "qr-dqn", "reinforce")
    },
    **{
        f"live/{name}": Case(partial(played, env, {"config": ROOT / "examples" / file}), runs=5)
        for name, env, file in [
            ("acrobot", "Acrobot-v1", "acrobot.toml"),
            ("mountain-car", "MountainCar-v0", "mountain_car.toml"),
        ]
    },
    **{
        f"live/{name}": Case(partial(played, "Pendulum-v1", {"learner": name}), 20_000, 3)
        for name in ("ddpg", "td3", "sac")
    },
}
# How each is read; its action, reward and judged arm; and the columns that came afterwards.
TRIALS = {
    "actg175": (
        partial(pd.read_csv, DATA / "trials/ACTG175.txt", sep=r"\s+"),
        *("arms", "cd420", 1, "pidnum,treat,offtrt,cd496,r,cd820,cens,days"),
    ),
    "nsw": (partial(pd.read_stata, DATA / "trials/nsw_mixtape.dta"), "treat", "re78", 1, "data_id"),
    "hillstrom": (
        partial(pd.read_csv, DATA / "hillstrom/hillstrom.csv.gz"),
        *("segment", "spend", "Mens E-Mail", "visit,conversion"),
    ),
}
CALIBRATION = {
    **{f"hidden-bias/{odds}": Case(partial(hidden_bias, odds), 20_000, 5) for odds in (1.5, 2, 4)},
    **{
        f"trials/{name}": Case(partial(trial, *each), needs=("trials/", "hillstrom/"))
        for name, each in TRIALS.items()
    },
    "daily-caps": Case(daily_caps, 5000, report=200),
    "equal-arms": Case(equal_arms, 200),
    **lifecycles.CASES,
    **campaigns.CALIBRATION,
}

"""Effects for each row, rankings, text and prices in steps."""

from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

import nextbest
from benchmarks import peers
from benchmarks.families import FAMILIES, rows_of, world_of
from benchmarks.jobs import Case
from benchmarks.processes import DATA, clocked, timed
from benchmarks.worlds import ROLES, frame
from benchmarks.worlds.generated import Generated
from benchmarks.worlds.small import Small

PEERS = ("x-learner", "causal-forest", "dr-learner", "linear-dml")
ONE_STEP = (
    *("outside/acic", "generated/one-step", "small/thresholds", "small/smooth"),
    *("small/noise-columns", "small/rare", "small/narrow", "papers/setup-a"),
    *("aside/setup-b", "aside/setup-d"),
)


def fresh(world, count=1000):
    """New rows, and the true mean reward of each action in them."""
    random = np.random.default_rng(10**6)
    if isinstance(world, Small):
        return frame(x := world.start(count, random)), world.means(x)
    if isinstance(world, Generated):
        people, level = world.customers(count, random), np.zeros(count, int)
        return world.table(people, 0, level, level, random), world.dynamics(people)[0][:, 0]
    return world.panel.rows[:count], world.panel.means[:count]


def row_effects(family, job, _):
    """Widths are scaled with hindsight until they hold 90%, so that they can be compared."""
    named = replace(job, name=family)
    world, log = world_of(named), rows_of(named)
    rows, means = fresh(world)
    if job.who.peer:
        coding = peers.Coding(log, world.columns)
        asked = job.who.peer, coding.arrays(log, 1), coding.x(rows)
        found, errors = peers.worker_in("econml").call("benchmarks.peer_effects:effects", *asked)
        half = None if errors is None else 1.96 * errors
    else:
        policy = nextbest.train(log, holdout=0, **world.columns).policy
        answers = policy.predict(rows, effects=True, over=0, drifting="*")
        found, high = (
            answers.select(f"effect.{a}{end}" for a in range(1, means.shape[1])).to_numpy()
            for end in ("", ".high")
        )
        half = high - found
    truth = means[:, 1:] - means[:, :1]
    miss, size = np.abs(found - truth), np.sqrt((truth**2).mean())
    figures = {
        "PEHE": np.sqrt((miss**2).mean()),
        "PEHE over the effects' size": np.sqrt((miss**2).mean()) / size,
    }
    if half is not None:
        scaled = np.quantile(miss / half, 0.9) * half.mean() / size
        figures |= {"held": (miss <= half).mean(), "half-width": half.mean() / size}
        figures["half-width, scaled to hold 90%"] = scaled
    return figures


RANKED = {  # the reward, from the columns and the treatment; and the effect's slope in x0
    "normal": (lambda x, lift, random: x[:, 3] + lift + random.normal(size=len(x)), 0.3),
    "rare": (lambda x, lift, random: 1.0 * (random.random(len(x)) < 0.05 + lift), 0.012),
}


def areas(name, job, _):
    """Two scores that see the effect through equal noise. Without propensities on odd seeds."""
    (earn, slope), random = RANKED[name], np.random.default_rng(job.seed)
    x = random.normal(size=(job.size, 4))
    chance = np.full(job.size, 0.5) if job.seed % 2 == 0 else 0.5 + 0.3 * np.tanh(x[:, 3])
    treated = random.random(job.size) < chance
    rows = frame(x).with_columns(
        action=treated,
        reward=earn(x, treated * slope * (1 + x[:, 0]), random),
        one=x[:, 0] + x[:, 1],
        other=x[:, 0] + x[:, 2],
    )
    flags = {"against_always": False, "propensity": None if job.seed % 2 else 0.5}
    found = nextbest.evaluate(rows, score="one,other", **flags, **ROLES).rankings["one"]
    # For a normal score with correlation r to x0, E[x0 (F - 1/2)] is r / (2 sqrt(pi)).
    truth = slope * 0.5**0.5 / (2 * np.pi**0.5)
    return {
        "held the truth": found.area.low <= truth <= found.area.high,
        "false lead": bool(found.over["other"].sign),
    }


def notes(job, _):
    """One word of a note says who is about to leave. The others follow Zipf's law."""
    random, words = np.random.default_rng(job.seed), np.char.add("w", np.arange(3000).astype(str))
    chances = 1 / np.arange(1, 3001)

    def customers(count):
        said = random.choice(words, (count, 14), p=chances / chances.sum()).astype(object)
        leaving = random.random(count) < (0.05, 0.2)[job.seed % 2]
        said[leaving, random.integers(14)] = "Cancel,"
        texts = pl.Series([" ".join(each) for each in said])
        return frame(random.normal(size=(count, 3))).with_columns(note=texts, leaving=leaving)

    log, rows, action = customers(job.size), customers(4000), random.integers(2, size=job.size)

    def effect(rows):
        return (3 * rows["leaving"].cast(float) - 0.5 + 0.2 * rows["x0"]).to_numpy()

    log = log.with_columns(
        action=action, reward=action * effect(log) + random.normal(size=job.size)
    )

    def gain(without):
        policy = nextbest.train(log.drop(without), holdout=0, propensity=0.5, **ROLES).policy
        earned = (policy.predict(rows)["action"].to_numpy() * effect(rows)).mean()
        return earned - max(effect(rows).mean(), 0)

    return {"gain over one action, as a share of the flag's": gain("leaving") / gain("note")}


KNOWN_BEFORE = "wave,risk,dormancy,itcscore,appscore,lastterm,lastamount,trcount,female,age"


def steps(job, _):
    """Karlan and Zinman's loan offers, with rates as they come and in steps of 0.25."""
    path, found = DATA / "karlan_zinman/offers.csv.gz", {}
    roles = {"action": "offer4", "reward": "grossinterest", "features": KNOWN_BEFORE}
    for name, step in (("free", None), ("in steps", 0.25)):
        run = nextbest.train(path, continuous=True, step=step, seed=job.seed, **roles)
        rates = run.policy.predict(path)["action"]
        found |= {f"{name}: {end}": x for end, x in vars(run.evaluation.lift).items()}
        found[f"{name}: rates"] = rates.n_unique()
    return found | {"only steps are served": (rates % 0.25 == 0).all()}


def predicting(job, folder):
    """`size` rows of 20 columns, among three actions."""
    random = np.random.default_rng(0)
    x, action = random.normal(size=(job.size, 20)), random.integers(3, size=job.size)
    earned = np.sin(x[np.arange(job.size), action]) + random.normal(size=job.size)
    frame(x).write_parquet(path := folder / "rows.parquet")
    log = frame(x).with_columns(action=action, reward=earned).head(20_000)
    policy, found = nextbest.train(log, folder / "run", holdout=0, **ROLES).policy, {}
    for name, run in {
        "the command, to CSV": lambda on: (
            timed(
                "predict", folder / "run", path, "--out", folder / f"{on}.csv", *["--effects"] * on
            ).seconds
        ),
        "Python": lambda on: clocked(partial(policy.predict, path, effects=on))[1],
    }.items():
        found[f"{name}: with effects, over without"] = run(True) / run(False)
    return found


QUALITY = {
    **{
        f"effects/{name.partition('/')[2]}": Case(
            partial(row_effects, name),
            FAMILIES[name].size,
            10 if name in ONE_STEP[:2] else 3,
            FAMILIES[name].needs,
            peers=PEERS,
        )
        for name in ONE_STEP
    },
    "notes": Case(notes, 5000, 10),
    "rates-in-steps": Case(steps, needs=("karlan_zinman/",)),
}
CALIBRATION = {
    "areas/normal": Case(partial(areas, "normal"), 2000, 200),
    "areas/rare": Case(partial(areas, "rare"), 8000, 100),
}
SPEED = {"predict/effects": Case(predicting, 10**6)}

"""How well limits are learned, kept and judged, and what they cost in time.

python -m benchmarks.limits gain one-step|offers|lending FIRST_SEED LOGS [EPISODES]
python -m benchmarks.limits caps FIRST_SEED LOGS [EPISODES]
python -m benchmarks.limits time
python -m benchmarks.limits allocate
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

import nextbest
from benchmarks.limited_worlds import funders, offers
from nextbest.worlds import capped_lending

PLAYED = 60_000  # applicants, so that the lift that is earned is known to about 0.3


def trained(log, **settings):
    with tempfile.TemporaryDirectory() as folder:
        return nextbest.train(log, folder, **settings)


def gain(family, first, logs, episodes=10_000):
    """From the best rule that ignores the features (0) to the optimum (1), with limits and not."""
    world, found = family == "lending" and funders(), []
    for seed in range(first, first + logs):
        if family != "lending":
            world = offers(seed, family == "one-step")
        log, (best, prices) = world.simulate(episodes, seed), world.optimum
        policies = [
            trained(log, holdout=0, **world.flags, **more).policy
            for more in ({}, {"limits": world.limits})
        ]
        free, limited = map(world.of_policy, policies)
        shares = [
            (earned[0] - world.blind(kept)) / (most - world.blind(kept))
            for earned, most, kept in ((free, world.free[0], False), (limited, best, True))
        ]
        used = world.shares_used(policies[1])
        found.append([*shares, used.max(), used[prices > 1e-6].min(initial=1)])
        print(seed, np.round(shares, 2), "use", used.round(3), "binds", prices > 1e-6, flush=True)
    free, limited, most, least = np.transpose(found)
    print(f"gain without limits {free.mean():.2f}, and with them {limited.mean():.2f}")
    print(f"at most 5% over in {(most <= 1.05).sum()} of {logs} logs")
    print(f"every limit that binds is 90% used in {(least >= 0.9).sum()} of {logs}")


def caps(first, logs, episodes=5_000):
    """Does the interval hold what is earned when the daily caps are enforced?"""

    def earned(**rule):
        rows = capped_lending.simulate(PLAYED, 10**6, **rule)
        return (rows["margin"] * 0.99 ** (rows["round"] - 1)).sum() / PLAYED

    a_day, old, held = capped_lending.APPLICANTS_A_DAY, earned(), 0
    limit = [f"{name}={cap / a_day}" for name, cap in capped_lending.CAPS.items()]
    for seed in range(first, first + logs):
        log = capped_lending.simulate(episodes, seed)
        run = trained(log, limit=limit, **capped_lending.COLUMNS)
        lift, real = run.evaluation.lift, earned(rule=capped_lending.rule_of(run.policy)) - old
        held += lift.low <= real <= lift.high
        said = f"{lift.value:.1f} ({lift.low:.1f} to {lift.high:.1f})"
        print(seed, run.evaluation.verdict, said, f"earned {real:.1f}", flush=True)
    print(f"held in {held} of {logs} logs")


def cpu(work):
    started = time.process_time()
    return work(), time.process_time() - started


def deciding(policy, rows):
    """Microseconds for each."""
    return cpu(lambda: list(map(policy.decide, rows)))[1] / len(rows) * 1e6


def times():
    """CPU time with limits, over that without."""
    trained(offers(1, True).simulate(500, 0), **offers(1, True).flags)  # imports
    for name, world in (("one step", offers(1, True)), ("lending", funders(10))):
        log, seconds, policies = world.simulate(5_000, 0), [], []
        for more in ({}, {"limits": world.limits}):
            run, taken = cpu(lambda: trained(log, **world.flags, **more))  # noqa: B023
            seconds.append(taken)
            policies.append(run.policy)
        rows = log.head(50).to_dicts()  # short turns, so that both meet the same machine
        free, limited = np.min([[deciding(each, rows) for each in policies] for _ in range(40)], 0)
        print(f"{name}: train {seconds[0]:.1f} s, then {seconds[1]:.1f} s", end="; ")
        print(f"decide {free:.0f} us, then {limited:.0f} us", flush=True)


def allocate(rows=1_000_000):
    """The whole command, beside the linear programme's bound, which any prices give by duality."""
    from nextbest.policies.market import Market

    random, costs = np.random.default_rng(0), np.arange(10) * 0.13
    table = pl.DataFrame(random.normal(size=(rows, 5)), list("abcde"))
    action = random.integers(10, size=20_000)
    effects = table[:20_000].to_numpy() @ random.normal(size=(5, 10)) + 0.3 * np.arange(10)
    log = table[:20_000].with_columns(offer=action, paid=effects[np.arange(20_000), action])
    terms = {"costs": dict(enumerate(costs)), "budget": 0.5, "limit": ["7|8|9=0.2", "2=0.03"]}
    with tempfile.TemporaryDirectory() as name:
        run, source, out = (Path(name) / each for each in ("run", "in.parquet", "out.parquet"))
        policy = nextbest.train(log, run, action="offer", reward="paid", holdout=0, **terms).policy
        table.write_parquet(source)
        command = ["-m", "nextbest", "predict", run, source, "--allocate", "--scores", "--out", out]
        started = time.monotonic()
        subprocess.run([sys.executable, *command], check=True)
        wall, used = time.monotonic() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
        answers = pl.read_parquet(out)
    scores, chosen = answers.select("^score.*$").to_numpy().astype(float), answers["action"]
    uses, rooms = policy.ledger.known, rows * policy.ledger.rooms
    market = Market(scores, np.ones(scores.shape, bool), uses, rooms, np.ones(rows))
    bound = market.priced(prices := market.sample().solve()).max(axis=1).sum() + prices @ rooms
    print(f"{wall:.1f} s, {used.ru_utime + used.ru_stime:.1f} CPU s, {used.ru_maxrss / 1e3:.0f} MB")
    print(f"{1 - scores[np.arange(rows), chosen].sum() / bound:.1e} below the bound")
    print("left of each limit:", rooms - uses[0][:, chosen].sum(axis=1))


if __name__ == "__main__":
    job, *given = sys.argv[1:]
    jobs = {"gain": gain, "caps": caps, "time": times, "allocate": allocate}
    jobs[job](*(int(each) if each.isdigit() else each for each in given))

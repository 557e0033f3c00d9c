"""The default policy on generated worlds, beside a release, single learners and EconML.

Seeds below 100 guided the design. Gains are exact: 0 is the old rule, or with one step the best
single action, and 1 is the optimum. What the release and EconML reach is kept in `.peers/`.
"""

import argparse
import json
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

import nextbest
from benchmarks.common import PEER_HOME, RELEASE, ROOT, measure, peer, print_table, release
from benchmarks.generated import World


def trained(world, episodes, **settings):
    """The gain, and the CPU seconds of `train`."""
    log = nextbest.read_log(world.simulate(episodes), **world.columns)
    with TemporaryDirectory() as folder:
        started = time.process_time()
        policy = nextbest.train(log, Path(folder) / "run", **settings).policy
        seconds = time.process_time() - started
        return world.gain(policy), seconds


def released(world, episodes):
    arguments = (
        "--first",
        world.seed,
        "--episodes",
        episodes,
        *["--one-step"] * (world.horizon == 1),
    )
    module = "-m", "benchmarks.generated_quality", "--alone"
    return {RELEASE: measure(*module, *arguments, checkout=release(RELEASE)).result}


def econml(world, episodes):
    log, panels = world.simulate(episodes), []
    world.regret(lambda _, rows: (panels.append(rows) or 0, 1))
    table = pl.concat([log.select(panels[0].columns), *panels]).drop("id")
    x = table.to_dummies(pl.selectors.string()).to_numpy()
    with TemporaryDirectory() as folder:
        path = Path(folder) / "log.npz"
        np.savez(path, x[:episodes], log["action"], log["reward"], x[episodes:])
        found = measure(ROOT / "benchmarks/generated_econml.py", path, python=peer("econml")).result
    return {
        name: (1 - world.regret(lambda *_, a=actions: (a, 1)) / world.usual_regret, seconds)
        for name, (actions, seconds) in found.items()
    }


def kept(rival, world, episodes):
    steps = "one" if world.horizon == 1 else "several"
    path = PEER_HOME / "generated" / f"{rival.__name__}-{steps}-{world.seed}-{episodes}.json"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(rival(world, episodes)))
    return json.loads(path.read_text())


def summary(results, shapes):
    for name in results[0]:
        gains, seconds = np.array([each[name] for each in results]).T
        figures = [gains.mean(), np.sort(gains)[: -(-len(gains) // 10)].mean()]
        figures += [gains[shapes == shape].mean() for shape in np.unique(shapes)]
        yield name, *(f"{each:.2f}" for each in figures), f"{seconds.mean():.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--one-step", action="store_true")
    parser.add_argument("--episodes", type=int, default=5000)
    parser.add_argument("--first", type=int, default=100, help="seed")
    parser.add_argument("--worlds", type=int, default=12)
    parser.add_argument("--learners", nargs="*", default=["auto"])
    parser.add_argument("--rivals", nargs="*", choices=["released", "econml"], default=[])
    parser.add_argument("--judged", action="store_true", help="time the verdict too")
    parser.add_argument("--alone", action="store_true", help=argparse.SUPPRESS)
    options, results = parser.parse_args(), []
    seeds, episodes = range(options.first, options.first + options.worlds), options.episodes
    worlds = [World.draw(seed, options.one_step) for seed in seeds]
    if options.alone:
        return print(json.dumps(trained(worlds[0], episodes)))
    holdout = None if options.judged else 0  # either way, the policy learns from every episode
    for world in worlds:
        found = {}
        for name in options.rivals:
            found |= kept({"released": released, "econml": econml}[name], world, episodes)
        for name in options.learners:
            found[name] = trained(world, episodes, learner=name, holdout=holdout)
        print(
            world.seed, {name: round(each[0], 2) for name, each in found.items()}, file=sys.stderr
        )
        others = [each for name, each in found.items() if name not in ("auto", RELEASE)]
        results.append(
            found | ({"the best of those, in hindsight": max(map(tuple, others))} if others else {})
        )
    shapes = np.array([world.shape for world in worlds])
    header = ["learner", "mean gain", "worst tenth", *np.unique(shapes), "CPU seconds"]
    return print_table(header, summary(results, shapes))


if __name__ == "__main__":
    main()

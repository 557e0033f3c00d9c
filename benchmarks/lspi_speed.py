"""LSPI's speed and memory: python -m benchmarks.lspi_speed [rate] [peer] [large] [--samples N]"""

import argparse
import json
import tempfile
import time
from statistics import median

import numpy as np
from scipy import sparse

from benchmarks import lspi_tasks as tasks
from benchmarks.common import ROOT, measure, peer, print_table
from nextbest.learners.lspi.batch import as_ridge, split, summed
from nextbest.learners.lspi.solve import solve
from nextbest.learners.lspi.system import Design
from nextbest.learners.lspi.workers import worker_pool
from nextbest.lspi import Tiles, fit
from nextbest.worlds.chain import Chain

LOOPED = 2000


def timed(work, clock):
    started = clock()
    result = work()
    return clock() - started, result


def build(samples, basis, weights, workers):
    """A and b as `lstdq` builds them, features included."""
    with worker_pool(None, workers) as pool:
        return summed(split(samples, basis, len(weights))(), pool, weights)


def rate(clock):
    """The loop is spared the features, and stops while its A is small and quick to add to."""
    basis = Tiles([0, 0], [1, 1], count=25, tilings=4)
    samples, weights = tasks.square_samples(1_000_000, 4), tasks.towards_the_corner(basis, 4)
    ours, _ = timed(lambda: build(samples, basis, weights, 1), clock)
    design = Design(samples[:LOOPED], basis, 4)
    rows = list(zip(design.here.spread(4), design.difference(design.chosen(weights)), strict=True))

    def loop():
        total = sparse.csr_array((weights.size, weights.size))
        for phi, difference in rows:
            total = total + phi.reshape(-1, 1).tocsr() @ difference.reshape(1, -1).tocsr()
        return total

    looped, total = timed(loop, clock)
    assert abs(total - build(samples[:LOOPED], basis, weights, 1).A).max() < 1e-9
    ours, looped = len(samples) / ours, LOOPED / looped
    header = ["10,000 features, one worker", "nextbest", "per-sample loop", "ratio"]
    row = ["samples a second", f"{ours:,.0f}", f"{looped:,.0f}", f"{ours / looped:,.0f}"]
    print_table(header, [row])


def beside_peer(clock):
    """The peer still adds a next state's features after an ending, so its pendulum differs."""
    tiles = Tiles([0, 0], [1, 1], count=8, tilings=4)
    lows = -tiles.shifts / tiles.scale
    cases = {
        "chain": (tasks.chain_samples(Chain(), 5000, 0), tasks.CHAIN_BASIS),
        "pendulum": (tasks.pendulum_samples(1000, 0), tasks.PENDULUM_BASIS),
        "tiles": (tasks.square_samples(10_000, 2), tiles),
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, (samples, _) in cases.items():
            given = {key: value for key, value in vars(samples).items() if value is not None}
            if name == "chain":  # the peer's polynomial does not scale its input
                given |= {k: (given[k][:, None] - 10.5) / 9.5 for k in ("state", "next_state")}
            grids = {"lows": lows, "highs": lows + 8 / tiles.scale, "counts": tiles.counts}
            np.savez(f"{folder}/{name}", centres=tasks.PENDULUM_BASIS.centres, **grids, **given)
        files = [each for name in cases for each in (name, f"{folder}/{name}.npz")]
        script = ROOT / "benchmarks/lspi_mushroom.py"
        theirs = measure(script, *files, python=peer("mushroom")).result
    rows = []
    for name, (samples, basis) in cases.items():
        actions, other = int(samples.action.max()) + 1, theirs[name]
        runs = [timed(lambda: fit(samples, basis, actions), clock) for _ in range(5)]  # noqa: B023
        ours = median(seconds for seconds, _ in runs)
        alike = np.mean(runs[0][1].act(samples.state[:500]) == other["choices"])
        seconds = other["cpu" if clock is time.process_time else "seconds"]
        figures = f"{ours:.3f}", f"{seconds:.2f}", f"{seconds / ours:.0f}", f"{alike:.0%}"
        rows.append([name, f"{len(samples):,}", basis.size * actions, *figures])
    header = ["whole fit", "samples", "weights", "nextbest, s", "MushroomRL, s", "ratio"]
    print_table([*header, "same choice"], rows)


def build_large(count, workers):
    """Runs in a process of its own, whose peak memory is measured. Two workers also solve."""
    basis = Tiles([0, 0], [1, 1], count=50, tilings=8)
    samples, weights = tasks.square_samples(count, 5), tasks.towards_the_corner(basis, 5)
    seconds, (a, b, _) = timed(lambda: build(samples, basis, weights, workers), time.perf_counter)
    result = {"build": seconds, "solve": ""}
    if workers > 1:
        a = a + as_ridge(1e-6, basis, 5)
        seconds, solution = timed(lambda: solve(a, b), time.perf_counter)
        result["solve"] = f"{seconds:.1f} s, {solution.method}, residual {solution.residual:.0e}"
    print(json.dumps(result))


def large(count, counts):
    command = "-m", "benchmarks.lspi_speed", "--samples", count, "--alone"
    runs = {workers: measure(*command, workers) for workers in counts}
    rows = [
        [
            workers,
            f"{run.result['build']:.1f}",
            f"{runs[counts[0]].result['build'] / run.result['build']:.2f}",
            f"{run.megabytes:,.0f}",
            run.result["solve"],
        ]
        for workers, run in runs.items()
    ]
    header = [f"workers, on {count:,} samples and 100,000 features", "building A, s", "speed-up"]
    print_table([*header, "peak MB", "solve"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["rate", "peer", "large"])
    parser.add_argument("--samples", type=int, default=5_000_000)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--cpu", action="store_true", help="CPU time, for a busy machine")
    parser.add_argument("--alone", type=int, help=argparse.SUPPRESS)
    given = parser.parse_args()
    clock = time.process_time if given.cpu else time.perf_counter
    parts = {
        "rate": lambda: rate(clock),
        "peer": lambda: beside_peer(clock),
        "large": lambda: large(given.samples, given.workers),
    }
    if given.alone:
        build_large(given.samples, given.alone)
    else:
        for part in given.parts:
            parts[part]()
            print()

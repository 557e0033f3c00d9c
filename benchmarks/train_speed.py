"""What a user waits for: the whole of `train`, from file to verdict, with default settings.

python -m benchmarks.train_speed [release] [forest] [together] [demo] [growth]
"""

import argparse
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.common import RELEASE, measure, peer, print_table, release

FLAGS = ["--action", "action", "--reward", "reward", "--propensity", "chance"]
FOREST = """
import json, sys, time
import polars as pl
from econml.dml import CausalForestDML
rows = pl.read_parquet(sys.argv[1])
x = rows.select("^x.*$").to_numpy()
started = time.perf_counter()
forest = CausalForestDML(discrete_treatment=True, random_state=0)
forest.fit(rows["reward"].to_numpy(), rows["action"].to_numpy(), X=x)
print(json.dumps(time.perf_counter() - started))
"""


def one_step(folder, rows, columns=20, actions=3):
    """A file and its flags. Each action's effect follows one column, over a curved baseline."""
    random = np.random.default_rng(0)
    x, action = random.normal(size=(rows, columns)), random.integers(actions, size=rows)
    mean = np.sin(x[:, 0]) + x[:, 1] ** 2 + 0.5 * x[np.arange(rows), action % columns]
    pl.DataFrame(x, [f"x{n}" for n in range(columns)]).with_columns(
        action=action, chance=1 / actions, reward=mean + random.normal(size=rows)
    ).write_parquet(path := folder / f"{rows}-{columns}-{actions}.parquet")
    return [path, *FLAGS]


def loans(folder, episodes):
    from nextbest.worlds import lending

    lending.simulate(episodes).write_parquet(path := folder / f"loans-{episodes}.parquet")
    return [path, *(word for role, name in lending.COLUMNS.items() for word in (f"--{role}", name))]


def train(log, checkout=None):
    """With the evaluation in place of what was printed."""
    with tempfile.TemporaryDirectory() as out:
        found = measure("-m", "nextbest", "train", *log, "--out", out, checkout=checkout)
        return found._replace(output=Path(out, "evaluation.json").read_text().replace("\n", ""))


def width(run):
    return run.result["lift"]["high"] - run.result["lift"]["low"]


def beside_release(folder):
    logs = {
        "one step": [one_step(folder, 10_000), one_step(folder, 100_000)],
        "lending": [loans(folder, 5_000), loans(folder, 57_000)],
    }

    def row(name, log):
        ours, old = train(log), train(log, release(RELEASE))
        rows = pl.scan_parquet(log[0]).select(pl.len()).collect().item()
        figures = f"{ours.seconds:.1f}", f"{old.seconds:.1f}", f"{ours.seconds / old.seconds:.2f}"
        return (
            name,
            f"{rows:,}",
            *figures,
            f"{ours.megabytes:,.0f}",
            f"{width(ours) / width(old):.2f}",
        )

    rows = (row(name, log) for name, sizes in logs.items() for log in sizes)
    header = ["log", "rows", "seconds", f"{RELEASE}, seconds", "share", "peak MB"]
    print_table([*header, "the interval's width, as a share"], rows)


def beside_forest(folder):
    log = one_step(folder, 50_000)
    ours, theirs = train(log).seconds, measure("-c", FOREST, log[0], python=peer("econml")).result
    row = f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}"
    print_table(["train and verdict, s", "CausalForestDML.fit, s", "share"], [row])


def together(folder):
    alone = train(log := loans(folder, 5_000)).seconds
    with ThreadPoolExecutor(2) as pool:
        both = max(each.seconds for each in pool.map(train, [log, log]))
    print_table(["alone, s", "two at once, s", "times"], [np.round([alone, both, both / alone], 2)])


def demo(folder):
    runs = (measure("-m", "nextbest", "demo", "--out", folder / str(n)) for n in range(2))
    rows = ((f"{each.seconds:.1f}", f"{each.megabytes:.0f}") for each in runs)
    print_table(["demo, s", "peak MB"], rows)


def growth(folder):
    def limited(count):
        limits = (("--limit", f"{action}=0.05") for action in range(count))
        return [*one_step(folder, 10_000, actions=20), *(word for each in limits for word in each)]

    pairs = {
        "rows, from 10,000": (one_step(folder, 10_000), one_step(folder, 100_000)),
        "columns, from 20": (one_step(folder, 10_000), one_step(folder, 10_000, columns=200)),
        "actions, from 3": (one_step(folder, 10_000), one_step(folder, 10_000, actions=30)),
        "limits, from 1": (limited(1), limited(10)),
    }

    def row(name, logs):
        few, many = (train(log).seconds for log in logs)
        return name, f"{few:.1f}", f"{many:.1f}", f"{many / few:.1f}"

    print_table(
        ["ten times the", "before, s", "after, s", "times"], map(row, pairs, pairs.values())
    )


PARTS = {
    "release": beside_release,
    "forest": beside_forest,
    "together": together,
    "demo": demo,
    "growth": growth,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    for part in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as scratch:
            PARTS[part](Path(scratch))
            print()

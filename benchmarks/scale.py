"""Time and peak memory of each command as a log grows, with 50 columns in Parquet."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.common import measure, print_table

FILE_ROWS = 500_000
NUMBERS, ACTIONS, STEPS = 44, 4, 5
FLAGS = ["--action", "action", "--reward", "reward", "--propensity", "chance"]
SHAPES = {
    "one-step": ["--ignore", "customer,step"],
    "episodes": ["--episode", "customer", "--time", "step"],
}


def write_log(folder, rows):
    """Each customer's rows are scattered over all the files."""
    folder.mkdir(parents=True)
    random = np.random.default_rng(0)
    order = random.permutation(rows)
    for start in range(0, rows, FILE_ROWS):
        places = order[start : start + FILE_ROWS]
        x = random.standard_normal((len(places), NUMBERS), np.float32)
        action = random.integers(ACTIONS, size=len(places))
        pl.DataFrame(x, schema=[f"x{n}" for n in range(NUMBERS)]).with_columns(
            customer=places // STEPS,
            step=places % STEPS,
            region=pl.Series(["north", "south", "east", "west"])[places // STEPS % 4],
            action=action,
            chance=1 / ACTIONS,
            reward=x[np.arange(len(x)), action] + random.standard_normal(len(x)),
        ).write_parquet(folder / f"{start:09}.parquet")


def commands(log, shape, run):
    columns = [*FLAGS, *SHAPES[shape]]
    return {
        "inspect": ["inspect", log, *columns],
        "train": ["train", log, *columns, "--out", run, "--overwrite"],
        "evaluate": ["evaluate", log, "--run", run],
        "predict": ["predict", run, log, "--out", run / "answers.csv"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--shapes", nargs="+", default=list(SHAPES))
    parser.add_argument("--commands", nargs="+", default=list(commands("", "one-step", Path())))
    parser.add_argument("--keep", type=Path, help="a folder that keeps the logs between runs")
    options = parser.parse_args()

    def cells(folder, shape, name):
        for rows in options.rows:
            if not (log := folder / str(rows)).exists():
                measure("-c", f"from benchmarks.scale import *; write_log(Path('{log}'), {rows})")
            run = folder / f"run-{shape}-{rows}"
            measured = measure("-m", "nextbest", *commands(log, shape, run)[name])
            yield f"{measured.seconds:.1f} s, {measured.megabytes:,.0f} MB"

    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        print_table(
            ["log", "command", *(f"{rows:,} rows" for rows in options.rows)],
            (
                [shape, name, *cells(folder, shape, name)]
                for shape in options.shapes
                for name in options.commands
            ),
        )


if __name__ == "__main__":
    main()

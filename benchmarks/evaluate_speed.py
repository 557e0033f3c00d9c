"""The time and memory of `nextbest evaluate`, with three metrics and the report."""

import argparse
import json
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

import nextbest
from benchmarks.common import measure, print_table
from nextbest.worlds import lending

ROWS_AN_EPISODE = 1.7
LENT = pl.col("margin") > 0
METRICS = {"loans": LENT.cast(float), "lent": LENT * pl.col("amount"), "offers": pl.lit(1.0)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    sizes = parser.parse_args().rows

    def rows(folder):
        log = nextbest.read_log(lending.simulate(3000, 1), **lending.COLUMNS)
        run = nextbest.train(log, folder / "run", learner="trees", holdout=0).folder
        path = folder / "log.parquet"
        command = ["-m", "nextbest", "evaluate", path, "--run", run, "--json"]
        command += ["--report", folder / "report.html", "--metrics", ",".join(METRICS)]
        for size in sizes:
            log = lending.simulate(round(size / ROWS_AN_EPISODE))
            log.with_columns(**METRICS).write_parquet(path)
            for name, flags in (("logged", []), ("estimated", ["--propensity", ""])):
                found = measure(*command, *flags)
                verdict = json.loads(found.output)["verdict"]
                yield f"{size:,}", name, f"{found.seconds:.1f}", f"{found.megabytes:.0f}", verdict

    with TemporaryDirectory() as folder:
        measured = list(rows(Path(folder)))  # first, since the commands print progress
    print_table(["rows", "propensities", "seconds", "peak MB", "verdict"], measured)


if __name__ == "__main__":
    main()

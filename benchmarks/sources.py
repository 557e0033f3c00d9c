"""Read one log from Parquet and from a PostgreSQL that this starts on loopback.

python -m benchmarks.sources [--rows 5000000]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from nextbest.sources.registry import open_table
from tests.servers import execute, running_postgres

TABLE = """CREATE UNLOGGED TABLE mailing AS SELECT n / 4 AS customer,
    timestamp '2025-01-01' + n * interval '1 second' AS sent, random() AS x1, random() AS x2,
    random() AS x3, random() AS x4, (random() * 80)::int AS age, random() < 0.3 AS member,
    'city ' || n % 50 AS city, (ARRAY['mail', 'call', 'none'])[1 + (random() * 2)::int] AS offer,
    round((random() * 20)::numeric, 2) AS spend FROM generate_series(1, {rows}) n"""
FLAGS = "--action offer --reward spend --episode customer --time sent --json"
QUERY = "SELECT * FROM mailing"


def inspect(*source):
    """Seconds, CPU seconds, peak memory in MB, and what was read."""
    command, started = [sys.executable, "-m", "nextbest", "inspect"], time.perf_counter()
    child = subprocess.Popen(
        [*command, *source, *FLAGS.split()], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    )
    printed, (_, _, usage) = child.stdout.read(), os.wait4(child.pid, 0)
    seconds, cpu = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
    return seconds, cpu, usage.ru_maxrss / 1024, json.loads(printed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5_000_000)
    rows = parser.parse_args().rows
    with running_postgres() as url, tempfile.TemporaryDirectory() as folder:
        execute(url, TABLE.format(rows=rows))
        table, path = open_table(url, query=QUERY), Path(folder, "log.parquet")
        table.frame.drop("@row").sink_parquet(path)
        found = {"Parquet": inspect(path), "PostgreSQL": inspect(url, "--query", QUERY)}
    for name, (seconds, cpu, peak, summary) in found.items():
        print(f"{name}: {summary['rows']:,} rows, {seconds:.1f} s, {cpu:.1f} CPU s, {peak:.0f} MB")
    print(
        "The same log:",
        all(
            found["Parquet"][3][k] == found["PostgreSQL"][3][k]
            for k in ("episodes", "actions", "features")
        ),
    )


if __name__ == "__main__":
    main()

"""What a large catalogue costs: one decision, loading, and training's time and memory."""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
import polars as pl

import nextbest
from benchmarks.common import measure, print_table

OFFERED, SEEN, CANDIDATES, TRAITS = 20, 12, 1000, 6
FLAGS = ["--action", "item", "--reward", "reward", "--available", "offered", "--propensity", "0.05"]
LOAD = """
import json, sys, time
started = time.perf_counter()
import nextbest
load = nextbest.load
imported = time.perf_counter()
load(sys.argv[1]).decide({}, available=[1, 2])
print(json.dumps([imported - started, time.perf_counter() - imported]))
"""


def write_world(folder, rows, count, ids):
    """Users have a history of ids, among which every one of `ids` occurs."""
    random = np.random.default_rng(0)
    traits, tastes = random.normal(size=(count, TRAITS)), random.normal(size=(rows, TRAITS))
    items = pl.DataFrame(traits, [f"trait{n}" for n in range(TRAITS)]).with_row_index("item")
    items.with_columns(genre=random.choice(list("abcdefgh"), count)).write_parquet(
        folder / "items.parquet"
    )
    offered = (
        random.integers(count, size=(rows, 1)) + np.arange(OFFERED) * (count // OFFERED)
    ) % count
    seen = random.permutation(rows * SEEN).reshape(rows, SEEN) % ids
    pl.DataFrame(tastes, [f"taste{n}" for n in range(TRAITS)]).with_columns(
        seen=pl.Series(seen).arr.to_list(),
        offered=pl.Series(np.sort(offered)).arr.to_list(),
        item=offered[:, 0],
        reward=(tastes * traits[offered[:, 0]]).sum(axis=1) + random.normal(size=rows),
    ).write_parquet(folder / "log.parquet")


def train(folder):
    run = folder / "run"
    tables = (folder / "log.parquet", "--action-features", folder / "items.parquet")
    took = measure("-m", "nextbest", "train", *tables, *FLAGS, "--out", run, "--json")
    events = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    first, *_, last = (event for event in events if event["event"] == "update")
    update = (last["seconds"] - first["seconds"]) / (last["updates"] - first["updates"])
    imports, loading = measure("-c", LOAD, run).result
    figures = (f"{took.seconds:.0f}", f"{1000 * update:.2f}", f"{took.megabytes:,.0f}")
    return (
        *figures,
        f"{loading:.2f} (and {imports:.2f} of imports)",
        json.loads(took.output)["verdict"],
    )


def milliseconds(calls, repeats=10, run=30):
    """Medians. The calls take turns, a run at a time, so that a busy moment falls on all alike."""
    times = np.empty((repeats, len(calls), run))
    for repeat, place, turn in np.ndindex(times.shape):
        started = time.perf_counter()
        calls[place]()
        times[repeat, place, turn] = time.perf_counter() - started
    return 1000 * np.median(times, axis=(0, 2))


def decisions(folder):
    policy = nextbest.load(folder / "run")
    row = pl.read_parquet(folder / "log.parquet", n_rows=1).drop("offered").row(0, named=True)
    items = pl.read_parquet(folder / "items.parquet").sample(CANDIDATES, seed=0)
    keys, records = items["item"].to_list(), items.to_dicts()

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    bare = onnxruntime.InferenceSession(folder / "run/policy.onnx", options)
    given = {name: [value] for name, value in row.items()} | {"@candidates": [range(CANDIDATES)]}
    given |= {f"item/{column.name}": column.to_list() for column in items}
    feed = {}
    for each in bare.get_inputs():
        values = np.array(given[each.name])
        feed[each.name] = values.astype(str).astype(object) if "string" in each.type else values
    calls = {
        "policy.onnx in plain ONNX Runtime, inputs ready": lambda: bare.run(None, feed),
        "decide, with keys as `available`": lambda: policy.decide(row, keys),
        "decide, with a frame as `candidates`": lambda: policy.decide(row, candidates=items),
        "decide, with dicts as `candidates`": lambda: policy.decide(row, candidates=records),
    }
    times = milliseconds(list(calls.values()))
    return [(name, f"{t:.2f}", f"{t / times[0]:.2f}") for name, t in zip(calls, times, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--items", type=int, nargs="+", default=[1_000, 100_000])
    parser.add_argument("--ids", type=int, default=1_000_000)
    parser.add_argument("--keep", type=Path, help="a folder to leave the runs in")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        rows = []
        for count in options.items:
            (folder := (options.keep or Path(scratch)) / str(count)).mkdir(parents=True)
            write_world(folder, options.rows, count, options.ids)
            rows.append((f"{count:,}", *train(folder)))
        print_table(
            ("items", "train, s", "an update, ms", "peak MB", "load and decide, s", "verdict"), rows
        )
        for count in options.items:
            print()
            header = (f"{CANDIDATES:,} candidates of {count:,} items", "ms", "times bare")
            print_table(header, decisions(folder.with_name(str(count))))


if __name__ == "__main__":
    main()

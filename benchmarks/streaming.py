"""What streaming costs: updates a second from shards, `predict` on a file, and the encoder."""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import polars as pl

import nextbest
from benchmarks.common import print_table
from benchmarks.scale import write_log
from nextbest.features.encoder import CHUNK_ROWS, fit_encoder
from nextbest.features.graph import ROWS, Graph, Session
from nextbest.runs.folder import read_metrics
from nextbest.sources.registry import open_table
from nextbest.sources.write import write_table
from nextbest.tables.cells import CellReader

COLUMNS = {"action": "action", "reward": "reward", "episode": "customer", "time": "step"}
UPDATES = 20_000


def seconds(work, repeats=1):
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return float(np.median(times))


def updates_a_second(log, out):
    nextbest.train(log, out, learner={"name": "dqn", "updates": UPDATES}, holdout=0)
    _, first, *_, last = (line for line in read_metrics(out) if line["event"] == "update")
    return (last["updates"] - first["updates"]) / (last["seconds"] - first["seconds"])


def bare_network(run, states):
    """The policy's graph from the encoded state on, on as many threads as `predict` has."""
    model = onnx.shape_inference.infer_shapes(onnx.load(run / "policy.onnx"))
    first = next(node for node in model.graph.node if node.op_type == "Gemm").input[0]
    known = onnx.helper.make_tensor_value_info(
        first, onnx.TensorProto.FLOAT, [ROWS, states.shape[1]]
    )
    model.graph.value_info.append(known)
    network = onnx.utils.Extractor(model).extract_model([first], ["scores"])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(network.SerializeToString(), options)
    chunks = np.array_split(states, len(states) // CHUNK_ROWS)
    with ThreadPoolExecutor(pl.thread_pool_size()) as pool:
        return seconds(lambda: list(pool.map(lambda x: session.run(None, {first: x}), chunks)), 3)


def predict_rates(folder, hidden):
    rows, run = pl.read_parquet(folder / "log"), folder / f"run-{hidden[0]}"
    small = nextbest.read_log(rows.head(20_000), **COLUMNS)
    learner = {"name": "dqn", "hidden": hidden, "updates": 250}
    policy = nextbest.train(small, run, learner=learner, holdout=0).policy
    bare = bare_network(run, policy.manifest.encoder.encode(policy.typed(rows)))
    whole = seconds(
        lambda: write_table(policy.predictions(open_table(folder / "log")), folder / "out.csv"), 3
    )
    rates = f"{len(rows) / whole:,.0f}", f"{len(rows) / bare:,.0f}"
    return ["x".join(map(str, hidden)), *rates, f"{bare / whole:.2f}"]


def encoder_times(width, rows=1_000_000):
    """A tenth of the columns are labels."""
    random, batch = np.random.default_rng(0), 50_000
    kinds = {f"x{n}": "number" if n % 10 else "label" for n in range(width)}
    frame = pl.DataFrame(
        {
            name: random.random(batch) if kind == "number" else random.choice(list("abcd"), batch)
            for name, kind in kinds.items()
        }
    )
    encoder, graph = fit_encoder(frame.head(2000), kinds), Graph()
    session = Session(graph.model({"state": (encoder.to_onnx(graph), (ROWS, encoder.width))}))
    cells, row = CellReader(kinds, {}), frame.row(0, named=True)
    one = seconds(lambda: session.run(encoder.pack_row(cells.read(row))), 1000)
    many = sum(seconds(lambda: encoder.encode(frame)) for _ in range(rows // batch))
    return [width, f"{one * 1e6:.0f} µs", f"{many:.1f} s"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--only", choices=["encoder", "predict", "updates"])
    options = parser.parse_args()
    if options.only in (None, "encoder"):
        print_table(["columns", "one raw row", "a million rows"], map(encoder_times, (30, 500)))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_log(folder / "log", options.rows)
        if options.only in (None, "predict"):
            header = ["network", "predict, rows a second", "bare network", "ratio"]
            print_table(header, (predict_rates(folder, h) for h in ([64, 64], [256, 256])))
        if options.only in (None, "updates"):
            log = nextbest.read_log(folder / "log", **COLUMNS)
            streamed = updates_a_second(log, folder / "streamed")
            log = nextbest.read_log(
                pl.read_parquet(folder / "log").filter(pl.col("customer") < 25_000), **COLUMNS
            )
            held = updates_a_second(log, folder / "held")
            row = [f"{streamed:,.0f}", f"{held:,.0f}", f"{streamed / held:.2f}"]
            print_table(["updates a second, streamed", "in memory", "ratio"], [row])


if __name__ == "__main__":
    main()

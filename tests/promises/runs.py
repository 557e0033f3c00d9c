"""Small runs whose right answers are known. `python -m tests.promises.runs NAME` stores them.

Store a new set with each new format version, and never change an old one.
"""

import sys
import tempfile
import zipfile
from contextlib import chdir, suppress
from datetime import date
from pathlib import Path

import numpy as np
import polars as pl

import nextbest
from nextbest.progress import listening

STORED = Path(__file__).parents[1] / "stored"
ROWS = 400
SMALL = {"hidden": [16], "updates": 750, "learning_rate": 0.01}
COLUMNS = {
    "choices": {},
    "amounts": {"continuous": True},
    "items": {"action_features": "item-table.csv"},
    "slates": {"clicked": "taken"},
}


def write_logs():
    """In each log, the best action is the high one where `up` is true, and else the low one."""
    random = np.random.default_rng(0)
    rows = pl.DataFrame(
        {
            "up": random.random(ROWS) < 0.5,
            "size": random.choice([1.0, 2.0, np.nan], ROWS),
            "city": random.choice(["Porto", "Faro"], ROWS),
            "day": date(2025, 4, 25),
            "tags": [["u", "v"], []] * (ROWS // 2),
        }
    )
    up, item = rows["up"].to_numpy(), random.integers(4, size=ROWS)
    amount, shown = random.uniform(10, 30, ROWS), random.random((ROWS, 4)).argsort()[:, :2]
    logs = {
        "choices": {"a": pl.Series(["low", "high"])[item % 2], "r": item % 2 == up},
        "amounts": {"a": amount, "r": -((amount - np.where(up, 25, 15)) ** 2)},
        "items": {"a": item, "r": np.where(up, item, -item)},
        "slates": {
            "a": pl.Series(shown).cast(pl.List(pl.Int64)),
            "taken": shown[np.arange(ROWS), item % 2],
        },
    }
    logs["slates"]["r"] = np.where(up, 1 + logs["slates"]["taken"], 4 - logs["slates"]["taken"])
    for kind, columns in logs.items():
        rows.with_columns(**columns).write_parquet(f"{kind}.parquet")
    pl.DataFrame({"a": range(4), "height": range(4)}).write_csv("item-table.csv")


def read(kind):
    return nextbest.read_log(f"{kind}.parquet", action="a", reward="r", **COLUMNS[kind])


def interrupted(work, after):
    def listener(phase, done, total):
        if done >= after and phase.startswith(("Training", "Learning")):
            raise KeyboardInterrupt

    with suppress(KeyboardInterrupt), listening(listener):
        work()


def write_runs():
    for kind, name in zip(COLUMNS, ("dqn", "td3", "dqn", "slate-q"), strict=True):
        nextbest.train(read(kind), kind, learner={"name": name, **SMALL})
    nextbest.train(read("choices"), "race")
    learner = {"name": "dqn", **SMALL}
    interrupted(lambda: nextbest.train(read("choices"), "unfinished", learner=learner), 250)
    for name, learner in {"live": {"name": "dqn", "hidden": [16]}, "live-lspi": "lspi"}.items():
        nextbest.online("nextbest/Chain4-v0", name, learner=learner, steps=1500, gamma=0.9)
    line = nextbest.Approximator(inputs=1, outputs=1, hidden=[])
    line.set_weights([2, 1])
    line.save("line.npz")


def store(name, *writers):
    with (
        tempfile.TemporaryDirectory() as scratch,
        chdir(scratch),
        zipfile.ZipFile(STORED / f"{name}.zip", "x", zipfile.ZIP_DEFLATED) as archive,
    ):
        for write in writers:
            write()
        for path in sorted(Path().rglob("*.*")):
            if path.name != "report.html":  # megabytes of charting, which nextbest never reads
                archive.write(path)


if __name__ == "__main__":
    store(sys.argv[1], write_logs, write_runs)

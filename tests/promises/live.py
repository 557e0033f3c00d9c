"""A run, and a live folder with a journal and its archive. `python -m tests.promises.live NAME`
stores them, with what was sent to the service and what it answered.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import polars as pl

import nextbest
from tests.promises.runs import store
from tests.promises.unfinished import serving

TERMS = {"costs": "call=0.1", "limit": "call=0.6", "protected": "sex"}


def customers(count, random):
    cells = {"member": [False, True], "sex": ["f", "m"], "city": ["Porto", "Faro", "Braga"]}
    return pl.DataFrame({name: random.choice(each, count) for name, each in cells.items()})


def paid(member, offer):
    """Members answer e-mail, and others a call."""
    return 2.0 * ((offer == "email") == member)


def write_live():
    random = np.random.default_rng(0)
    rows = customers(400, random).with_columns(offer=random.choice(["call", "email"], 400))
    rows = rows.with_columns(paid=paid(pl.col("member"), pl.col("offer")) + random.normal(size=400))
    rows.write_csv("log.csv")
    columns = {"action": "offer", "reward": "paid", "propensity": 0.5}
    nextbest.train(rows, "first", learner="table", features="city", **columns, **TERMS)
    nextbest.train(rows, "run", learner="trees", **columns, **TERMS)
    for run in ("first", "run"):
        nextbest.promote(run, "live", force=True)
    sent = []
    with serving("live") as post:
        for number, row in enumerate(customers(120, random).to_dicts()):
            if number == 50:
                time.sleep(2)
                nextbest.archive("live", "1s")
            answer = post("/decide", id=f"order-{number}", features=row)
            reward = paid(row["member"], answer["action"])
            post("/reward", id=answer["id"], reward=reward, metrics={"number": number})
            if number % 10 == 0:
                post("/reward", id=answer["id"], reward=-1, mode="add", event="refund")
            sent.append(row | answer | {"reward": reward - (number % 10 == 0)})
    nextbest.monitor("live")
    config = Path("live/config.toml")
    config.write_text(config.read_text().replace("seed = 0", "seed = 7"))
    ids = {run: nextbest.load(run).id for run in ("first", "run")}
    Path("sent.json").write_text(json.dumps({"ids": ids, "decisions": sent}))


if __name__ == "__main__":
    store(sys.argv[1], write_live)

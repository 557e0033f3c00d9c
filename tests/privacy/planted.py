"""Logs that hold two customers' values, and a search for them in all that nextbest produces.

`python -m tests.privacy.planted` tries every learner on every kind of action that it takes.
"""

import base64
import io
import json
import re
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import polars as pl
from prometheus_client import generate_latest

import nextbest
from nextbest.learners.registry import LEARNERS
from nextbest.serving.app import openapi_document
from nextbest.serving.metrics import Metrics
from tests.serving.runs import Step, journal

# Every text that is planted holds MARK. One customer has three rows, and one a sixth of the log.
MARK = "zqxj"
LIGHT = {"income": 9_876_543.21, "balance": 4_172.0931, "score": 61.734519, "debt": 73_512.917}
HEAVY = {"income": 31_415.926, "balance": 0.0, "score": 50.271828, "debt": 2_718.2818}
AMOUNT, REWARD, PRICE = 47.182934, 27.391846, 13.579246
NUMBERS = [n for n in (*LIGHT.values(), *HEAVY.values(), AMOUNT, REWARD, PRICE) if n]
KINDS = {
    "choices": {"propensity": 0.5},
    "amounts": {"continuous": True},
    "items": {"available": "offers"},
    "records": {"available": "offers"},  # items with no key
    "slates": {"available": "offers", "clicked": "taken"},
}
NETWORKS = ("dqn", "c51", "qr-dqn", "reinforce", "ddpg", "td3", "sac", "slate-q")


def customers(rows=600, seed=0):
    random = np.random.default_rng(seed)
    who = np.minimum(np.arange(rows) // 3, rows * 5 // 18)
    light, heavy = who == 0, who == who.max()

    def number(name, values):
        return np.select([light, heavy], [LIGHT[name], HEAVY[name]], values[who])

    def text(usual, few, many):
        return np.select([light, heavy], [f"{MARK} {few}", f"{MARK} {many}"], usual)

    city = text(random.choice(["Porto", "Faro"], rows)[who], "Hamlet", "Farm")
    return pl.DataFrame(
        {
            "customer": who,
            "email": [f"{MARK}{n}@example.org" for n in who],
            "name": [f"Ann {MARK.upper()} {n}" for n in who],
            "city": city,
            "tags": [["new", f"{MARK} tag {n}"] for n in who],
            "likes": [[{"key": f"{MARK} id {n}", "value": 1.0}] for n in who],
            "income": number("income", random.lognormal(10.35, 1, rows)),
            "balance": number("balance", random.normal(size=rows)),
            "score": number("score", random.uniform(40, 60, rows)),
            "debt": number("debt", np.zeros(rows)),
            "up": random.random(rows) < 0.5,
        }
    )


def logged(kind, rows=600):
    """The high action pays above a score of 50.27, where the heavy customer's lies."""
    table, random = customers(rows), np.random.default_rng(1)
    item, first = random.integers(2, size=rows), np.arange(rows) == 0
    gain = (
        np.where(table["score"] >= HEAVY["score"], 1, -1)
        + (table["name"] == table["name"][-1]).to_numpy()
    )
    columns = {"a": item}
    if kind == "amounts":
        columns = {"a": np.where(first, AMOUNT, random.uniform(10, 20, rows) + 10 * item)}
    elif kind != "choices":
        offers = [
            [
                {"price": PRICE if n == 0 else 10.0 + each, "note": f"{MARK} for {n}"}
                | ({} if kind == "records" else {"a": each})
                | {"size": each}
                for each in range(3)
            ]
            for n in table["customer"].reverse()
        ]
        columns["offers"] = pl.Series(offers)
        if kind == "records":
            columns["a"] = pl.Series([own[n] for own, n in zip(offers, item, strict=True)])
        elif kind == "slates":
            columns |= {"a": pl.Series([[n, 2] for n in item]), "taken": item}
    reward = np.where(first, REWARD, item * gain + random.normal(0, 0.3, rows))
    return table.with_columns(**columns, r=reward)


def produced(folder, kind, learner, rows=600, **flags):
    """Train, put in service, monitor and explain. Gives the answers that are in no file."""
    log, run, live = logged(kind, rows), folder / "run", folder / "live"
    small = {"hidden": [8], "updates": 100} if learner in NETWORKS else {}
    flags = {"ignore": "customer", "segments": "name,city,score,debt", **KINDS[kind], **flags}
    trained = nextbest.train(
        log, run, action="a", reward="r", learner={"name": learner, **small}, **flags
    )
    nextbest.promote(run, live, force=True)
    policy, asked = nextbest.load(live), pl.concat([log.head(30), log.tail(90)]).to_dicts()
    steps = [
        Step(
            {name: row[name] for name in policy.manifest.features},
            candidates=row.get("offers"),
            click=0 if kind == "slates" else None,
        )
        for row in asked
    ]
    journal(live / "journal.sqlite", steps, policy)
    found = nextbest.monitor(live, report=folder / "monitor.html")
    assert any(alert.kind == "drift" for alert in found.alerts)
    offers = [{"a": 0, "price": 1.0}, {"a": 1, "price": 2.0}] if "offers" in log else None
    return {
        "openapi": json.dumps(openapi_document(policy, False)),
        "metrics": generate_latest(Metrics(live / "monitor.json").registry).decode(),
        "alerts": repr(found),
        "run": trained._repr_html_(),
        "reasons": repr(policy.decide({"score": 45}, candidates=offers, explain=True)),
    }


def leaks(folder, answers=None):
    """The names of the files and answers that hold a planted value, each with that value."""
    files = (path for path in folder.rglob("*") if path.is_file() and "journal" not in path.name)
    contents = {str(path.relative_to(folder)): path.read_bytes() for path in files}
    contents |= {name: text.encode() for name, text in (answers or {}).items()}
    return sorted({(name, n) for name, content in contents.items() for n in _found(name, content)})


def _found(name, content):
    texts, arrays = [content], []
    if name.endswith(".npz"):
        with np.load(io.BytesIO(content)) as stored:
            arrays = [stored[each] for each in stored]
    elif name.endswith(".onnx"):
        graph = onnx.load_model_from_string(content).graph
        arrays = [onnx.numpy_helper.to_array(each) for each in graph.initializer]
        arrays += [np.array(each.floats) for node in graph.node for each in node.attribute]
    elif packed := re.search(rb'"graph": "([\w+/=]+)"', content):  # the model of effects
        yield from _found("effects.onnx", zlib.decompress(base64.b64decode(packed[1])))
        texts = [content := content.replace(packed[1], b"")]
    elif name.endswith(".html"):  # without the charting library, which is the longest script
        texts = [content.replace(max(content.split(b"<script"), key=len), b"")]
    for packed in re.findall(rb"UEFSM[\w+/=]+", content):  # Parquet in base64
        with suppress(pl.exceptions.PolarsError, ValueError):
            texts.append(pl.read_parquet(base64.b64decode(packed)).write_json().encode())
    texts += [repr(each.tolist()).encode() for each in arrays if each.dtype.kind in "UO"]
    if any(MARK.encode() in text.lower() for text in texts):
        yield MARK
    texts += [re.sub(rb"(?<=\d),(?=\d{3})", b"", text) for text in texts]  # without thousands
    numbers = [[float(n) for t in texts for n in re.findall(rb"\d+\.?\d*(?:e[+-]?\d+)?", t)]]
    numbers += [np.abs(each).ravel() for each in arrays if each.dtype.kind == "f"]
    for number in NUMBERS:  # to six digits
        if any(np.isclose(each, number, rtol=2e-6, atol=0).any() for each in numbers):
            yield str(number)


if __name__ == "__main__":
    for kind in KINDS:
        for learner, registered in LEARNERS.items():
            if kind.replace("records", "items") in registered.takes:
                with tempfile.TemporaryDirectory() as scratch:
                    answers = produced(Path(scratch), kind, learner)
                    print(kind, learner, leaks(Path(scratch), answers) or "clean", flush=True)

"""Random columns of every kind give one encoded row and one action, by every way in."""

import json
from datetime import UTC, date, datetime, time, timedelta

import numpy as np
import pandas as pd
import polars as pl
import xlsxwriter
from pydantic_core import to_jsonable_python

from harness.service import Server
from nextbest import read_log
from nextbest.api.read import read_for
from nextbest.data.layout import AVAILABLE, EVERY_ACTION
from nextbest.sources.write import write_table
from tests.serving.runs import indifferent, policy_for

ROWS = 24
WORDS = ["Faro", "Tom's", "a, b", '5" nail', "=1+1", "None", "é ü", "007", "-x", "a|b", "true"]
START = datetime(2024, 2, 28)


def drawn(random):
    """Each kind of column, with a cell in five missing."""

    def whole(high):
        return int(random.integers(high))

    def pick(choices):
        return choices[whole(len(choices))]

    kinds = {
        "x": lambda: float(f"{random.normal() * 10.0 ** (whole(12) - 6):.9g}"),
        "X": lambda: whole(10**6) - 1000,
        "truth": lambda: bool(whole(2)),
        "word": lambda: pick(WORDS),
        "day": lambda: date(2024, 2, 28) + timedelta(whole(400)),
        "moment": lambda: START + timedelta(seconds=whole(10**7)),
        "zoned": lambda: START.replace(tzinfo=UTC) + timedelta(seconds=whole(10**7)),
        "clock": lambda: time(whole(24), whole(60), whole(60)),
        "gap": lambda: timedelta(seconds=whole(10**6)),
        "vector": lambda: random.normal(size=3).round(4).tolist(),
        "tags": lambda: [pick(WORDS) for _ in range(1 + whole(3))],
        "likes": lambda: [{"key": pick(["tea", "Tom's"]), "value": whole(9) / 4}],
        "user": lambda: {"age": whole(90), "city": pick(WORDS[:3])},
        "code float": lambda: pick([2.5, 2e-05, 9.9, 100.0, 1e16]),
        "code long": lambda: 1_700_000_000_000_000_000 + whole(3),
        "code truth": lambda: bool(whole(2)),
        "code moment": lambda: START + timedelta(hours=whole(3)),
    }
    return [
        {name: None if row and random.random() < 0.2 else draw() for name, draw in kinds.items()}
        for row in range(ROWS)
    ]


def workbook(rows, path):
    """A sheet has no zones, durations, long integers or lists, so those are text."""
    with xlsxwriter.Workbook(
        path, {"default_date_format": "yyyy-mm-dd hh:mm:ss", "strings_to_formulas": False}
    ) as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, list(rows[0]))
        for at, row in enumerate(rows, 1):
            texts = {n: to_jsonable_python(row[n]) for n in ("zoned", "clock", "gap")}
            texts |= {
                n: row[n] and json.dumps(row[n])
                for n in ("code long", "vector", "tags", "likes", "user")
            }
            sheet.write_row(at, 0, (row | texts).values())


def tables(rows, folder):
    frame = pl.DataFrame(rows)
    for name in ("t.csv", "t.parquet", "t.jsonl"):
        write_table([frame], folder / name)
    workbook(rows, folder / "t.xlsx")
    (folder / "python.jsonl").write_text("\n".join(map(json.dumps, to_jsonable_python(rows))))
    in_pandas = pd.DataFrame(rows).assign(
        **{"code long": pd.array(frame["code long"].to_list(), "Int64")}
    )
    in_pandas.assign(
        **{n: [r[n] and json.dumps(r[n]) for r in rows] for n in ("likes", "user")}
    ).to_csv(folder / "pandas.csv", index=False)
    return {path.name: path for path in sorted(folder.glob("*.*"))} | {
        "polars": frame,
        "pandas": in_pandas,
    }


def check_every_way(seed, folder):
    random = np.random.default_rng(seed)
    rows = drawn(random)
    logged = pl.DataFrame(rows).with_columns(a=pl.Series(list("pqr") * (ROWS // 3)), r=0)
    log = read_log(logged, action="a", reward="r", categorical="code*")

    def scores(graph, state):
        width = indifferent(log).manifest.encoder.width
        return graph.op("MatMul", state, random.normal(size=(width, 3)))

    policy = policy_for(log, scores)
    encoder = policy.manifest.encoder
    expected = encoder.encode(pl.concat(log.parts))
    actions = policy.predict(logged)["action"].to_list()
    assert len(set(actions)) > 1

    for name, table in tables(rows, folder).items():
        typed = policy.typed(table)
        np.testing.assert_allclose(encoder.encode(typed), expected, atol=1e-5, err_msg=name)
        assert (
            policy.choose(typed.with_columns(EVERY_ACTION.alias(AVAILABLE)))["action"].to_list()
            == actions
        )
    as_text = pl.read_csv(folder / "pandas.csv", infer_schema=False).to_dicts()
    for sent in (rows, to_jsonable_python(rows), as_text):
        found = [encoder.encode_row(policy.cells.read(row)) for row in sent]
        np.testing.assert_allclose(found, expected, atol=1e-5)
        assert [policy.decide(row).action for row in sent] == actions

    policy.save(folder / "run")
    with Server(folder / "run") as server:
        answers = [server.decide(row) for row in [*to_jsonable_python(rows), *as_text]]
    assert [answer["action"] for answer in answers] == 2 * actions
    exact = 2 * policy.scores(pl.concat(log.parts)).tolist()
    np.testing.assert_allclose([list(a["scores"].values()) for a in answers], exact, atol=1e-4)
    again = read_for([policy], folder / "run", {"default_reward": 0, "reward_wait": 0})
    np.testing.assert_allclose(encoder.encode(pl.concat(again.parts)), [*expected] * 2, atol=1e-5)
    assert read_log(folder / "run", default_reward=0, reward_wait=0).features == log.features


def test_every_way_in(tmp_path):
    check_every_way(0, tmp_path)

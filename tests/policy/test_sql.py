"""rules.sql gives what `predict` gives on the same table, or else it is not written."""

import json
import sqlite3
from contextlib import closing
from decimal import Decimal

import numpy as np
import polars as pl
import pytest

import nextbest
from harness.postgres import execute
from nextbest.policy.reasons.sql import literal
from nextbest.sources.registry import open_table

ROLES = {"action": "a", "reward": "r", "learner": "rules", "holdout": 0}


def trained(folder, table, where, actions=("no", "yes"), **roles):
    """The last action pays most where the condition holds, and least elsewhere."""
    sign = pl.when(where).then(1.0).otherwise(-1.0)
    log = pl.concat(table.with_columns(a=pl.lit(a), r=n * sign) for n, a in enumerate(actions))
    log = pl.concat([log] * 30)
    return nextbest.train(log, folder, propensity=1 / len(actions), **ROLES, **roles)


@pytest.fixture(params=["sqlite", "postgres"])
def answers(request, tmp_path):
    """The SQL's actions for a table of these cells, once `predict` has given the same there."""

    def of(run, columns, rows):
        values = ", ".join(
            f"({n}, {', '.join('NULL' if x is None else literal(x) for x in row)})"
            for n, row in enumerate(rows)
        )
        making = ["DROP TABLE IF EXISTS ruled", f"CREATE TABLE ruled (n int, {columns})"]
        making.append(f"INSERT INTO ruled VALUES {values}")
        if request.param == "sqlite":
            with closing(sqlite3.connect(source := tmp_path / "ruled.db")) as database:
                database.executescript(";".join(making))
        else:
            execute(source := request.getfixturevalue("postgres"), *making)
        sql = (run.folder / "rules.sql").read_text()
        table = open_table(source, query=f"SELECT {sql} AS a FROM ruled ORDER BY n")
        found = table.frame.collect()
        predicted = run.policy.predict(source, query="SELECT * FROM ruled ORDER BY n")
        assert found["a"].to_list() == predicted["action"].to_list()
        return found["a"].to_list()

    of.database = request.param
    return of


@pytest.fixture(scope="module")
def rates(tmp_path_factory):
    cells = pl.Series("rate", [Decimal(x) for x in ("2.50", "10.00", "1.00", "0.25", "100.00")])
    paying = pl.col("rate").cast(float).is_in([2.5, 10])
    return trained(tmp_path_factory.mktemp("rates"), cells.to_frame(), paying, categorical="rate")


@pytest.mark.parametrize("dtype", ["numeric(5,2)", "numeric(9,4)", "float8", "text"])
def test_a_label_that_is_a_number(rates, answers, dtype):
    rows = [["2.5"], ["2.50"], ["10"], ["10.0"], ["1"], ["100"], ["0.25"]]
    assert answers(rates, f"rate {dtype}", rows) == ["yes"] * 4 + ["no"] * 3


def test_labels_in_another_case_and_labels_that_differ_only_in_spelling(answers, tmp_path):
    paying, others = ["Zürich", "Nice", "1.1", "La Paz"], ["NICE", "1.10", "Bern", "Faro", "Oslo"]
    table = pl.DataFrame({"city": paying + others})
    run = trained(tmp_path / "run", table, pl.col("city").is_in(paying))
    asked = [*paying, "ZÜRICH", "la\xa0 paz", "Zu\u0308rich", *others, "nice", "BERN", "", None]
    assert answers(run, "city text", [[each] for each in asked]) == ["yes"] * 7 + ["no"] * 9


def test_a_real_that_holds_07(answers, tmp_path):
    table = pl.DataFrame({"x": [0.6, 0.69, 0.7, 0.8]})
    run = trained(tmp_path / "run", table, pl.col("x") >= 0.7)
    assert answers(run, "x real", [["0.69"], ["0.7"]]) == ["no", "yes"]


ACTIONS = ["none", 'say "hi", twice', "a/b & c", "café"]


@pytest.fixture(scope="module")
def offers(tmp_path_factory):
    table = pl.DataFrame({"x": [1], "open": [ACTIONS]})
    return trained(tmp_path_factory.mktemp("offers"), table, True, ACTIONS, available="open")


def test_available_actions_however_they_are_written(offers, answers):
    ways = json.dumps, repr, "|".join, " | ".join, lambda each: json.dumps(each, ensure_ascii=False)
    rows = [[1, write(ACTIONS[:count])] for write in ways for count in range(1, 5)]
    assert answers(offers, "x int, open text", rows) == ACTIONS * len(ways)
    odd = [r'["none","caf\u00E9"]', r'["a\/b & c"]', '["none, café"]', "none,café", "[]", None]
    found = answers(offers, "x int, open text", [[1, cell] for cell in odd])
    assert found == ["café", "a/b & c", None, None, None, None]
    if answers.database == "postgres":
        rows = [[1, json.dumps(ACTIONS[:count])] for count in range(1, 5)]
        for dtype in ("json", "jsonb"):
            assert answers(offers, f"x int, open {dtype}", rows) == ACTIONS
        rows = [[1, r'{none,"say \"hi\", twice"}'], [1, "{none,café}"]]
        assert answers(offers, "x int, open text[]", rows) == [ACTIONS[1], "café"]


@pytest.mark.parametrize(
    ("cells", "reason"),
    [
        (['{"age": 20}', '{"age": 60}'], '"x.age" is a field inside another column'),
        ([{"age": 20}, {"age": 60}], '"x.age" is a field inside another column'),
        (["$1,200.50", "$3,400.50"], '"x" held its numbers as text'),
    ],
)
def test_no_sql_is_written_where_it_would_differ(cells, reason, tmp_path):
    run = trained(tmp_path, pl.DataFrame({"x": cells}), pl.int_range(2) == 1)
    assert run.policy.predict(pl.DataFrame({"x": cells}))["action"].to_list() == ["no", "yes"]
    assert not (tmp_path / "rules.sql").exists()
    assert f"There is no rules.sql: {reason}" in (tmp_path / "rules.txt").read_text()


def test_a_column_may_have_a_dot_in_its_own_name(answers, tmp_path):
    run = trained(
        tmp_path / "run", pl.DataFrame({"x.age": np.array([20, 60])}), pl.col("x.age") > 40
    )
    assert answers(run, '"x.age" int', [[20], [60]]) == ["no", "yes"]

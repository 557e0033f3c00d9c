"""[[tables]] and [outcome], beside SQL and hand calculation."""

import sqlite3
from datetime import UTC, date, datetime, timedelta, timezone

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import nextbest
from examples.company import START, Company
from nextbest import InputError, memory
from nextbest.data.columns import Columns
from nextbest.sources.company import with_company
from nextbest.sources.registry import open_table

ORIGIN, ROLES = datetime(2025, 3, 28, tzinfo=UTC), {"action": "a", "reward": "sales", "time": "t"}
WINDOW = "FROM events e WHERE e.k = d.k AND e.h < d.h AND e.h >= d.h - {}"
ORACLE = f"""SELECT
  (SELECT (d.h - max(e.h)) / 24.0 {WINDOW.format(999)}) AS events_days_since,
  (SELECT count(*) {WINDOW.format(6)}) AS events_count_6h,
  (SELECT total(v) {WINDOW.format(6)}) AS events_v_sum_6h,
  (SELECT avg(v) {WINDOW.format(6)}) AS events_v_mean_6h,
  (SELECT count(*) {WINDOW.format(24)}) AS events_count_1d,
  (SELECT total(v) {WINDOW.format(24)}) AS events_v_sum_1d,
  CASE WHEN d.h + 12 <= (SELECT max(h) FROM events) THEN (
    SELECT total(v) FROM events e WHERE e.k = d.k AND e.h <= d.h + 12 AND d.n = (
      SELECT n FROM decisions o WHERE o.k = e.k AND o.h < e.h ORDER BY h DESC, n DESC LIMIT 1)
  ) END AS sales
FROM decisions d ORDER BY n"""


def completed(log, tables=(), outcome=None):
    columns = Columns.parse(ROLES | {"tables": tables, "outcome": outcome})
    table = with_company(open_table(log), columns)
    return table.collect(table.frame)


def written(hours, random):
    """Each moment as text, in a zone of its own."""
    zones = (timezone(timedelta(minutes=int(m))) for m in random.choice([-480, 0, 330], len(hours)))
    moments = (ORIGIN + timedelta(hours=int(hour)) for hour in hours)
    return [each.astimezone(zone).isoformat() for each, zone in zip(moments, zones, strict=True)]


def drawn(seed):
    """Whole hours over three days, so that many events fall on a decision or a window's edge."""
    random = np.random.default_rng(seed)
    decisions = pl.DataFrame({"k": random.integers(6, size=40), "h": random.integers(72, size=40)})
    events = pl.DataFrame({"k": random.integers(1, 8, 120), "h": random.integers(72, size=120)})
    value = pl.Series(random.integers(-20, 400, 120) / 4).scatter(range(0, 120, 9), None)
    events = events.with_columns(v=value)
    return decisions.with_row_index("n"), pl.concat([events, events.head(15)]), random


def joined(decisions, events, random, folder):
    events.select("k", "v", at=pl.Series(written(events["h"], random))).write_csv(
        path := folder / "events.csv"
    )
    log = decisions.select("k", a=pl.lit("x"), t=pl.Series(written(decisions["h"], random)))
    keyed = {"source": path, "key": "k", "time": "at"}
    outcome = keyed | {"value": "v", "within": "12h"}
    return completed(log, [keyed | {"windows": "6h,1d"}], outcome)


@pytest.mark.parametrize("seed", range(12))
def test_features_and_outcomes_equal_an_sql_query(seed, tmp_path, monkeypatch):
    decisions, events, random = drawn(seed)
    if seed % 2:
        monkeypatch.setattr(memory, "PART", 100)  # joined in five parts
    sql = sqlite3.connect(":memory:")
    sql.executescript("CREATE TABLE decisions (n, k, h); CREATE TABLE events (k, h, v)")
    sql.executemany("INSERT INTO decisions VALUES (?, ?, ?)", decisions.rows())
    sql.executemany("INSERT INTO events VALUES (?, ?, ?)", events.rows())
    expected = pl.read_database(ORACLE, sql, infer_schema_length=None).cast(float)
    found = joined(decisions, events, random, tmp_path).select(expected.columns).cast(float)
    assert_frame_equal(found, expected, rel_tol=1e-12, abs_tol=1e-12)
    assert expected["sales"].null_count()
    assert expected["sales"].sum()


@pytest.mark.parametrize("seed", range(6))
def test_no_later_event_changes_a_feature(seed, tmp_path):
    decisions, events, random = drawn(seed)
    moment, features = decisions["h"][0], pl.col("^events_.*$")
    later = events.filter(pl.col("h") >= moment).sample(fraction=0.7, seed=seed)
    changed = [events.filter(pl.col("h") < moment), later.with_columns(pl.col("v") * 1e9 + 0.1)]
    changed.append(decisions.head(1).select("k", "h", v=1e12))
    before, after = (
        joined(decisions, each, random, tmp_path).filter(decisions["h"] <= moment).select(features)
        for each in (events, pl.concat(changed))
    )
    assert_frame_equal(before, after, check_exact=True)


def events_at(folder, *times, **more):
    pl.DataFrame({"k": [1] * len(times), "at": times}).write_parquet(path := folder / "e.parquet")
    return {"source": path, "key": "k", "time": "at", **more}


def test_an_event_with_only_a_day_is_neither_before_nor_after_that_days_decision(tmp_path):
    events = events_at(tmp_path, date(2025, 1, 1), date(2025, 1, 2), *[date(2025, 1, 3)] * 3)
    log = pl.DataFrame({"k": [1], "t": [datetime(2025, 1, 2, 15)]})
    found = completed(log, [events], events | {"within": "1d"})
    assert found.select("e_count", "sales").row(0) == (1, 3)


def test_times_with_and_without_a_zone_need_to_be_told_which(tmp_path):
    events = events_at(tmp_path, datetime(2025, 7, 1, 12, 30))
    log = pl.DataFrame({"k": [1], "t": ["2025-07-01T12:00:00Z"]})
    with pytest.raises(InputError, match="Say which zone"):
        completed(log, [events])
    counts = [
        completed(log, [events | {"zone": z}])["e_count"][0] for z in ("UTC", "Europe/Lisbon")
    ]
    assert counts == [0, 1]


def test_a_repeated_key_and_keys_that_match_nothing_are_refused(tmp_path):
    log, path = pl.DataFrame({"k": range(50)}), tmp_path / "people.csv"
    pl.DataFrame({"k": [*range(50), 7], "age": 30}).write_csv(path)
    with pytest.raises(InputError, match=r'people.csv.*"k" is "7" again'):
        completed(log, [{"source": path, "key": "k"}])
    pl.DataFrame({"k": [f"C{n}" for n in range(50)], "age": 30}).write_csv(path)
    with pytest.raises(InputError, match=r'"k" in .*people.csv share only 0'):
        completed(log, [{"source": path, "key": "k"}])


def test_a_run_keeps_its_recipe_and_scores_keys_alone(tmp_path, command):
    company = Company.founded(300)
    for name in ("customers", "orders"):
        getattr(company, name).write_csv(tmp_path / f"{name}.csv")
    random = np.random.default_rng(0)
    log = company.offers.with_columns(offer=random.choice(["email", "none"], 1200))
    log.write_csv(tmp_path / "offers.csv")
    (tmp_path / "company.toml").write_text(
        """columns = { action = "offer", reward = "sales", time = "sent_at" }
        outcome = { source = "orders.csv", key = "customer", time = "ordered_at", within = "7d" }
        tables = [
          { source = "customers.csv", key = "customer" },
          { source = "orders.csv", key = "customer", time = "ordered_at", windows = ["30d"] },
        ]"""
    )
    command("train", "offers.csv", "--config", "company.toml", "--holdout", 0, "--out", "run")
    policy, keys = nextbest.load(tmp_path / "run"), company.customers.select("customer")
    recent = company.orders.filter(pl.col("ordered_at") >= START - timedelta(30))
    counts = recent.group_by("customer").len("expected")
    found = policy.predict(keys, at=START, keep=["customer", "orders_count_30d"])
    found = found.join(counts, "customer", "left").fill_null(0)
    assert (found["orders_count_30d"] == found["expected"]).all()
    assert found["expected"].sum() > 50
    assert {"age", "orders_amount_sum_30d"} <= set(policy.manifest.features)
    assert "[[tables]]" in (tmp_path / "run" / "config.toml").read_text()

"""Every log that can be read gets a verdict and a report."""

import json
from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest

import nextbest
from nextbest.report import page

COUNT = 300
RANDOM = np.random.default_rng(0)
ROW = np.arange(COUNT)
PLAIN = {"a": RANDOM.choice(["A", "B"], COUNT), "r": RANDOM.random(COUNT)}
X = RANDOM.normal(size=COUNT)
CLOSED = [None if row % 3 == 2 else action for row, action in enumerate(PLAIN["a"].tolist())]
KINDS = {
    "blank": pl.Series([None] * COUNT, dtype=pl.Float64),
    "huge": np.where(ROW % 7, X * 1e300, np.inf),
    "day": [date(2025, 1, 1) + timedelta(int(row)) if row % 5 else None for row in ROW],
    "shop": [f"s{row % 100}" for row in ROW],
    "tags": [[f"t{row % 4}", f"u{row}"][: row % 3] for row in ROW],
    "scores": [[{"key": f"k{row % 4}", "value": 1.0}] for row in ROW],
    "member": X > 0,
}
LOGS = {
    "one row": ({"a": ["A"], "r": [1.0]}, {}),
    "no features": (PLAIN, {}),
    "every kind of feature": (PLAIN | KINDS | {"id": ROW // 2}, {"episode": "id"}),
    "one long episode": (PLAIN | {"id": 1, "x": X}, {"episode": "id", "truncated": "all"}),
    "one episode with a second step": (PLAIN | {"id": ROW.clip(1)}, {"episode": "id"}),
    "closing rows": (PLAIN | {"a": CLOSED, "id": ROW // 3}, {"episode": "id", "truncated": "all"}),
    "own next states": (
        PLAIN | {"x": X, "next_x": -X},
        {"next_prefix": "next_", "truncated": "all"},
    ),
    "every action once": (PLAIN | {"a": ROW, "id": ROW // 3, "x": X}, {"episode": "id"}),
    "true or false": (PLAIN | {"a": X > 0, "x": X}, {}),
}


@pytest.mark.parametrize("name", LOGS)
@pytest.mark.parametrize("propensity", [None, 0.5])
def test_odd_logs_get_a_verdict_and_a_report(name, propensity, tmp_path, monkeypatch):
    monkeypatch.setattr(page, "get_plotlyjs", str)
    cells, columns = LOGS[name]
    rows = pl.DataFrame(cells)
    log = nextbest.read_log(rows, action="a", reward="r", propensity=propensity, **columns)
    policy = {"uniform": True} if propensity else {"always": rows["a"][0]}
    found = nextbest.evaluate(log, **policy, gamma=1, report=tmp_path / "report.html")
    assert (found.verdict, found.episodes) == ("unclear", log.size.episodes)
    assert found.logged.value == pytest.approx(rows["r"].sum() / found.episodes)
    assert found.reason in json.loads(json.dumps(found.to_dict(), allow_nan=False))["warnings"]
    assert "It is unclear whether" in (tmp_path / "report.html").read_text()


def test_rows_of_weight_0_count_for_nothing_whatever_they_earned():
    random = np.random.default_rng(0)
    action = random.integers(2, size=600)
    rows = pl.DataFrame({"action": action, "reward": action + random.normal(size=600), "w": 1.0})
    void = pl.DataFrame({"action": [0, 1, 1], "reward": 99_999.0, "w": 0.0})
    roles = {"action": "action", "reward": "reward", "weight": "w", "propensity": 0.5}
    without, beside = (
        nextbest.evaluate(nextbest.read_log(table, **roles), always=1).lift
        for table in (rows, pl.concat([rows, void]))
    )
    assert beside == without

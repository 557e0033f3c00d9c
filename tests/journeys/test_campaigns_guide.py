"""The guide to campaigns, from four tables to a promoted policy."""

import json
import shutil

import polars as pl

from tests.journeys.guides import DOCS, follow


def test_from_four_tables_to_a_promoted_policy(tmp_path):
    for name in ("company.py", "company.toml"):
        shutil.copy(DOCS.parent / "examples" / name, tmp_path)
    follow("campaigns.md", tmp_path)
    *_, last = json.loads((tmp_path / "live/history.json").read_text())["events"]
    assert last["verdict"] == "better"
    listed = pl.read_csv(tmp_path / "monday.csv")
    assert (
        listed["action"].replace_strict({"none": 0.0, "email": 0.2, "voucher": 2.0}).mean() <= 0.5
    )
    assert set(listed["arm"]) == {"policy", "control"}

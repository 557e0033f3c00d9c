"""Runs that a release left halfway end where that release's own code took them."""

import zipfile

import polars as pl
import pytest

import nextbest
from nextbest.policy.run_folder import read_metrics
from tests.promises.runs import STORED, read
from tests.promises.unfinished import LIVE, LOGGED, STEPS

ROW = {"up": True, "size": 3, "city": "Porto", "day": "2025-04-25", "tags": ["u"]}


@pytest.fixture(autouse=True, params=sorted(STORED.glob("unfinished-*.zip")), ids=lambda p: p.stem)
def release(request, tmp_path, monkeypatch):
    with zipfile.ZipFile(request.param) as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", LOGGED)
def test_a_logged_run_ends_as_it_did_in_the_release(name):
    run = nextbest.train(read(LOGGED[name][0]), name, resume=True)
    starts = [line for line in read_metrics(run.folder) if line["event"] == "start"]
    assert [line["updates"] for line in starts] == [0, 500]
    now, then = (nextbest.load(folder, 0).decide(ROW) for folder in (name, f"{name}-finished"))
    # Slates magnify rounding: on another processor, the release itself ends 2% from its own result.
    closeness = 0.05 if name == "slate-q" else 1e-4
    assert now.scores == pytest.approx(then.scores, rel=closeness, abs=0.01)
    assert now.action == pytest.approx(then.action, abs=0.01)


@pytest.mark.parametrize("name", LIVE)
def test_a_live_run_goes_on_from_its_weights(name):
    folder = f"live-{name}"
    before = [line for line in read_metrics(nextbest.load(folder).folder) if "value" in line][-1]
    run = nextbest.online(LIVE[name], folder, steps=STEPS + 100, resume=True)
    after = next(x for x in read_metrics(run.folder) if "value" in x and x["steps"] > STEPS + 16)
    assert after["value"] == pytest.approx(before["value"], rel=0.25)


def test_a_journal_opens_whole():
    log = nextbest.read_log("journal.sqlite")
    summary = log.summary()
    assert (summary["rows"], summary["waiting"], summary["episodes"]) == (23, 1, 12)
    assert log.parts.select(pl.col("@reward").sum()).item() == sum(range(23))

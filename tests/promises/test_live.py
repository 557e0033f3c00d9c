"""A run, a live folder, its journal and its archive open whole, as a release wrote them."""

import json
import zipfile
from pathlib import Path

import pytest

import nextbest
from harness.shop import Shop
from tests.promises.runs import STORED


@pytest.fixture(params=sorted(STORED.glob("live-*.zip")), ids=lambda path: path.stem)
def sent(request, tmp_path, monkeypatch):
    with zipfile.ZipFile(request.param) as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("sent.json").read_text())


def test_a_run_keeps_its_id_its_scores_and_its_verdict(sent):
    for folder in ("run", "live"):
        run = nextbest.open_run(folder)
        assert run.policy.id == sent["ids"]["run"]
        stored = json.loads(Path(folder, "evaluation.json").read_text())
        assert (run.evaluation.verdict, vars(run.evaluation.lift)) == ("better", stored["lift"])
        for each in sent["decisions"]:
            assert run.policy.decide(each).scores == pytest.approx(each["scores"])
    assert nextbest.promote("run", "new").promoted
    assert nextbest.train("log.csv", "first", config="run/config.toml", overwrite=True)


def test_the_journal_and_its_archive_read_as_one_log(sent):
    assert len(list(Path("live/journal-archive").glob("*.parquet"))) == 1
    found = nextbest.evaluate("live", uniform=True)
    assert found.episodes == len(sent["decisions"]) == 120
    assert found.logged.value == pytest.approx(sum(d["reward"] for d in sent["decisions"]) / 120)
    assert found.metrics["number"].logged.value == pytest.approx(119 / 2)


def test_the_live_folder_goes_on(sent):
    last, edited = sent["decisions"][-1], Path("live/config.toml").read_text()
    row = {name: last[name] for name in ("member", "sex", "city")}
    [again] = Shop(Path("live")).decide([{"id": last["id"], "features": row}])
    assert (again["action"], again["probability"]) == (last["action"], last["probability"])
    Shop(Path("live")).week(5)
    assert nextbest.monitor("live").decisions == 125
    nextbest.retrain("live")
    assert "seed = 7" in Path("live/candidate/config.toml").read_text()
    assert nextbest.rollback("live").policy == sent["ids"]["first"]
    assert Path("live/config.toml").read_text() == edited

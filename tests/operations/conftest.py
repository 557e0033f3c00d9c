import shutil

import pytest

import nextbest
from harness.shop import COLUMNS, simulate


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    """From one log: `good` earns 2 an episode, and `flat`, one offer for all, earns 1."""
    home = tmp_path_factory.mktemp("runs")
    simulate(1500).write_parquet(log := home / "log.parquet")
    settings = {"holdout": 0.4, **COLUMNS}
    nextbest.train(log, home / "good", learner="trees", **settings)
    nextbest.train(log, home / "flat", learner="single", **settings)
    assert nextbest.promote(home / "good", home / "promoted").promoted
    return home


@pytest.fixture
def without_effects(monkeypatch):
    """Spares each run a second learner, which only `predict --effects` reads. `runs` have it."""
    monkeypatch.setattr("nextbest.api.fit.effect_model", lambda *_: None)


@pytest.fixture
def good(runs, tmp_path):
    """A live folder that serves the good policy."""
    return shutil.copytree(runs / "promoted", tmp_path / "live")


@pytest.fixture
def flat(runs, tmp_path):
    """One that was made by `train`, and has no history."""
    return shutil.copytree(runs / "flat", tmp_path / "live")

"""What a release stored still opens. The stored journals are in tests/data/test_journal.py."""

import zipfile

import pytest

import nextbest
from nextbest.policy.run_folder import read_metrics
from tests.promises.runs import STORED, read

ROW = {"size": None, "city": "Porto", "day": "2025-04-25", "tags": ["u", "v"]}
BEST = {
    "choices": ("low", "high"),
    "amounts": pytest.approx((15, 25), abs=2),
    "items": (0, 3),
    "slates": ([0, 1], [3, 2]),
}


@pytest.fixture(autouse=True, params=sorted(STORED.glob("runs-*.zip")), ids=lambda path: path.stem)
def release(request, tmp_path, monkeypatch):
    with zipfile.ZipFile(request.param) as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)


def choices(policy):
    return tuple(policy.decide(ROW | {"up": up}).action for up in (False, True))


@pytest.mark.parametrize("kind", BEST)
def test_a_policy_decides(kind):
    assert choices(nextbest.load(kind)) == BEST[kind]


def test_a_checkpoint_goes_on_from_where_it_was(tmp_path):
    run = nextbest.train(read("choices"), "unfinished", resume=True)
    starts = [line for line in read_metrics(run.folder) if line["event"] == "start"]
    assert [line["updates"] for line in starts] == [0, 250]
    assert run.policy.decide(ROW | {"up": True}).scores == pytest.approx(
        {"low": 0, "high": 1}, abs=0.1
    )


def test_a_race_resumes():
    assert choices(nextbest.train(read("choices"), "race", resume=True).policy) == BEST["choices"]


def test_a_config_reruns_and_the_learned_episodes_are_known(command):
    command("train", "choices.parquet", "--config", "race/config.toml", "--out", "again")
    assert choices(nextbest.load("again")) == BEST["choices"]
    assert (
        "surely new" in command("evaluate", "choices.parquet", "--run", "choices", "--json").stdout
    )


@pytest.mark.parametrize("name", ["live", "live-lspi"])
def test_a_live_run_goes_on(name):
    run = nextbest.online("nextbest/Chain4-v0", name, steps=1600, resume=True)
    assert run.steps == 1600
    assert [run.policy.decide({"position": at}).action for at in (1, 4)] == [1, 0]


def test_an_approximator_opens():
    assert nextbest.Approximator.load("line.npz").predict([3]) == pytest.approx([7])

"""`init`, and what `serve` refuses before it serves."""

import sqlite3
from contextlib import closing

import polars as pl
import pytest

from nextbest import load
from nextbest.serving import server
from nextbest.serving.messages import is_loopback


@pytest.fixture
def run(command, tmp_path, monkeypatch):
    monkeypatch.delenv("NEXTBEST_TOKEN", raising=False)
    command("init", "--actions", "email, call,none", "--out", "run")
    return tmp_path / "run"


def test_the_first_policy_is_uniform_whatever_it_is_sent(run):
    policy = load(run, seed=0)
    assert policy.decide({"anything": [{}]}).probability == pytest.approx(1 / 3)
    assert policy.decide({}, ["call", "none"]).probability == 0.5
    counts = policy.predict(pl.DataFrame({"x": range(3000)}))["action"].value_counts()
    assert dict(counts.rows()) == pytest.approx({"email": 1000, "call": 1000, "none": 1000}, 0.1)


def test_a_first_policy_for_an_amount(command, tmp_path):
    command("init", "--actions", "price", "--bounds", "10,30", "--out", "run")
    answers = load(tmp_path / "run", seed=0).predict(pl.DataFrame({"x": range(3000)}))
    assert answers["probability"].to_numpy() == pytest.approx(0.05)
    quartiles = [answers["action"].quantile(share) for share in (0, 0.25, 0.75, 1)]
    assert quartiles == pytest.approx([10, 15, 25, 30], abs=0.5)


def test_init_replaces_a_run_only_when_told_and_keeps_the_journal(run, command):
    for name in ("journal.sqlite", "evaluation.json"):
        (run / name).write_text("old")
    assert "--overwrite" in command("init", "--actions", "1,2", "--out", run, status=2).stderr
    command("init", "--actions", "1,2", "--out", run, "--overwrite")
    assert load(run).decide({}).scores == {1: 0, 2: 0}
    kept = {"journal.sqlite", "evaluation.json"}  # nextbest wrote neither
    assert {file.name for file in run.iterdir()} == {*kept, "policy.json", "policy.onnx"}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["a"], "from 2"),
        (["a,b,a"], '"a" twice'),
        (["a|b,c"], "commas"),
        (["a,null"], "blank"),
        (["price", "--bounds", "3,1"], "LOW below HIGH"),
        (["price", "--bounds", "0,inf"], "finite"),
    ],
)
def test_init_refuses(command, flags, words):
    assert words in command("init", "--out", "run", "--actions", *flags, status=2).stderr


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "localhost.example.com"])
def test_other_addresses_need_a_token(run, command, monkeypatch, host):
    monkeypatch.setattr(server, "_listen", lambda *_: pytest.fail("it went on to listen"))
    monkeypatch.setenv("NEXTBEST_TOKEN", " ")
    assert "NEXTBEST_TOKEN" in command("serve", run, "--host", host, status=2).stderr
    assert all(map(is_loopback, ["127.0.0.1", "::1", "localhost"]))


def test_serve_refuses_and_harms_nothing(run, command, tmp_path):
    def refusal(*arguments):
        return command("serve", *arguments, "--port", 0, status=2).stderr

    assert "is not a folder" in refusal("nowhere")
    assert "between 0 and 1" in refusal(run, "--explore", 1.5)
    assert "between 0 and 0.5" in refusal(run, "--trial", 0.6)
    (tmp_path / "notes.csv").write_text("a,b\n" * 100)
    with closing(sqlite3.connect(tmp_path / "shop.db")) as database:
        database.execute("CREATE TABLE orders (id)")
    for name in ("notes.csv", "shop.db"):
        before = (tmp_path / name).read_bytes()
        assert "journal" in refusal(run, "--journal", name)
        assert (tmp_path / name).read_bytes() == before

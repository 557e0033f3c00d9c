"""Hard caps. With x = 130 the policy prefers a call, then nothing, then an email."""

import sqlite3
from contextlib import closing

import pytest

from harness.service import Server
from harness.strain import capped_under_load
from nextbest import InputError
from nextbest.journal import caps
from nextbest.journal.journal import Journal
from nextbest.policy.mixture import Component, Mixture
from tests.serving.runs import Step, at_random, entry, journal, offers, shop


def test_a_full_action_is_closed_and_the_journal_says_so(tmp_path):
    offers().save(tmp_path)
    journal(tmp_path / "journal.sqlite", [Step({"x": 130})], offers())  # before there was a cap
    flags = "--cap", "call=2/1w", "--cap", "call|none=3/1w", "--explore", 1e-9
    with Server(tmp_path, *flags) as server:
        assert server.decide({"x": 130}, id="first")["action"] == "call"
        assert server.decide({"x": 130}, id="first")["action"] == "call"  # a repeat uses nothing
        assert server.decide({"x": 130})["action"] == "none"
        last = server.decide({"x": 130})
        assert (last["action"], last["probability"], list(last["scores"])) == (
            "email",
            1,
            ["email"],
        )
        status, body = server.send("/decide", {"features": {}, "available": ["call", "none"]})
        assert (status, "Every available action has reached its cap" in body["detail"]) == (
            429,
            True,
        )
    with closing(sqlite3.connect(tmp_path / "journal.sqlite")) as sql:
        stored = sql.execute("SELECT available FROM decisions").fetchall()
    assert stored == [(None,), (None,), ('["email","none"]',), ('["email"]',)]


def test_a_cap_opens_again_in_the_next_period(tmp_path, monkeypatch):
    policy, monday = at_random("a,b"), 1_735_516_800  # 2024-12-30, at midnight UTC
    monkeypatch.setattr(caps.time, "time", lambda: now)
    for now in (monday - 1, monday, monday + 6 * 86_400):  # noqa: B007
        journal(tmp_path / "journal", [Step(available=["a"])], policy)

    def open_under(*texts):
        with closing(Journal(tmp_path / "journal", caps.Caps(texts))) as capped:
            [(answer, _)] = capped.add_decisions([entry(Mixture(Component.of(policy)))])
        return list(answer["scores"])

    assert open_under("a=2/1w") == ["b"]
    assert open_under("a=3/1w", "a=2/1d") == ["a", "b"]
    now += 86_400
    assert open_under("a=2/1w") == ["a", "b"]


def test_a_cap_holds_across_workers_and_kills(tmp_path):
    offers().save(tmp_path)
    found = capped_under_load(tmp_path, {"x": 130}, "call", cap=100, kills=1)
    assert found.acknowledged <= found.journalled == 100


@pytest.mark.parametrize(
    "text", ["call", "call=5", "call=-1/1d", "call=1.5/1d", "=5/1d", "call=5/0d"]
)
def test_a_cap_that_cannot_be_read(text):
    with pytest.raises(InputError, match="as in --cap call=500/1d"):
        caps.Caps([text])


def test_a_cap_must_name_an_action():
    with pytest.raises(InputError, match='Did you mean "call"'):
        caps.Caps(["cal=5/1d"]).check(offers().manifest.actions)
    with pytest.raises(InputError, match="--cap is for a few named actions"):
        caps.Caps(["1=5/1d"]).check(shop().manifest.actions)


def test_a_period_that_no_calendar_holds_is_refused():
    with pytest.raises(InputError, match="past the limit of 5000w"):
        caps.Caps(["call=0/999999w"])

"""The journal without a service: batches are stored whole or not at all."""

from contextlib import closing

import pytest

from nextbest.journal.caps import Caps
from nextbest.journal.format import ServedId
from nextbest.journal.journal import Journal
from nextbest.journal.records import CapError, ConflictError, Outcome, UnknownIdError
from nextbest.journal.table import open_journals
from nextbest.policy.mixture import Component, Mixture
from tests.serving.runs import entry, offers


@pytest.fixture
def journal(tmp_path):
    with closing(Journal(tmp_path / "journal.sqlite", Caps(["call=2/5000w"]))) as opened:
        yield opened


def entries(ids, x=130, **fields):
    """With x = 130 the policy prefers a call, and then nothing."""
    mixture = Mixture(Component.of(offers()))
    return [entry(mixture, id=name, features={"x": x}, **fields) for name in ids]


def stored(journal):
    table = open_journals("the journal", [journal.path]).table
    return table.collect(table.frame.select("id", "offer", "reward")).rows()


def test_a_batch_keeps_its_caps_and_an_overlapping_one_decides_nothing_twice(journal):
    first, second = journal.add_decisions(entries("abc")), journal.add_decisions(entries("bcd"))
    assert [each.repeated for each in first + second] == [False] * 3 + [True, True, False]
    assert [each.answer["action"] for each in second] == ["call", "none", "none"]
    outcomes = [Outcome(id=name, reward=1) for name in "aca"]
    assert journal.add_outcomes(outcomes) == [False, False, True]
    assert stored(journal) == [
        ("a", "call", 1),
        ("b", "call", None),
        ("c", "none", 1),
        ("d", "none", None),
    ]


def test_a_refused_batch_stores_nothing_and_uses_no_cap(journal):
    with pytest.raises(CapError):
        journal.add_decisions(entries("abc", available=["call"]))
    with pytest.raises(ConflictError):
        journal.add_decisions(entries("ab") + entries("a", x=70))
    journal.add_decisions(entries("yz"))
    with pytest.raises(UnknownIdError):
        journal.add_outcomes(Outcome(id=name, reward=1) for name in "ya")
    assert stored(journal) == [("y", "call", None), ("z", "call", None)]


@pytest.mark.parametrize(
    ("text", "served"),
    [
        ("0a1b", ServedId("0a1b")),
        ("0a1b-explore-1e-09", ServedId("0a1b", 1e-9)),
        ("0a1b-trial-2c3d", ServedId("0a1b", candidate="2c3d")),
    ],
)
def test_served_ids_are_stored_as_documented(text, served):
    assert (ServedId.parse(text), str(served)) == (served, text)

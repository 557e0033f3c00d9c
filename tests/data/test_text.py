"""Free text is read as words."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nextbest
from harness.shop import Shop
from nextbest.data.kinds import KINDS
from nextbest.data.table import Table

ROLES = {"action": "offer", "reward": "paid", "propensity": 0.5}


def both_ways(text):
    table, kind = Table.of_frame("notes", pl.DataFrame({"note": [text]})), KINDS["text"]
    column = table.collect(table.frame.select(kind.read(table, "note", True)))
    return column.item().to_list(), kind.parse(None, text)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Wants to CANCEL, cancel!", "wants to cancel"),
        ("Хочет «отменить» заказ…", "хочет отменить заказ"),
        ("ग्राहक नाराज़ है।", "ग्राहक नाराज़ है"),
        ("يريد الإلغاء، اليوم؟", "يريد الإلغاء اليوم"),
        ("cafe\u0301\u00a0(2x)", "café 2x"),
    ],
)
def test_words_of_several_scripts(text, words):
    assert both_ways(text) == (words.split(),) * 2


@given(st.text(st.characters(max_codepoint=0x97F, exclude_categories=["Cn"]), max_size=30))
def test_a_column_and_a_request_have_the_same_words(text):
    column, request = both_ways(text)
    assert column == request


def notes(count=1200):
    """A call is worth 2 where the note says "cancel", and costs 1 elsewhere."""
    random = np.random.default_rng(0)
    leaving, called = random.random((2, count)) < [[0.3], [0.5]]
    filler = (" ".join(f"w{n}" for n in random.integers(40, size=5)) for _ in range(count))
    texts = [said + " Cancel." * int(it) for said, it in zip(filler, leaving, strict=True)]
    paid = called * (3 * leaving - 1) + random.normal(size=count)
    return pl.DataFrame({"note": texts, "offer": np.where(called, "call", "none"), "paid": paid})


def test_notes_are_found_learned_from_and_named_in_reasons(tmp_path):
    policy = nextbest.train(rows := notes(), tmp_path, **ROLES).policy
    assert policy.manifest.features == {"note": "text"}
    chosen = policy.predict(rows)["action"]
    assert ((chosen == "call") == rows["note"].str.contains("Cancel")).mean() > 0.99
    decision = policy.decide({"note": "w1 " * 300_000 + "CANCEL"}, explain=True)
    assert (decision.action, decision.explanation["reasons"][0]["feature"]) == ("call", "note")
    shop = Shop(tmp_path)
    answers = shop.decide({"features": {"note": text}} for text in rows["note"][:50])
    shop.reward({"id": answer["id"], "reward": 1} for answer in answers)
    assert nextbest.read_log(tmp_path).summary()["features"] == {"note": "text"}


def test_a_few_wordings_are_labels_and_a_flag_overrules_either_way():
    rows = notes().with_columns(plan=pl.format("the plan for group {}", pl.int_range(1200) % 5))
    kinds = [
        nextbest.read_log(rows, **flags, **ROLES).features
        for flags in ({}, {"text": "plan", "categorical": "note"})
    ]
    assert kinds == [{"note": "text", "plan": "label"}, {"note": "label", "plan": "text"}]


def test_a_note_that_tells_the_outcome_is_left_out():
    rows = notes().with_columns(paid=pl.col("paid") > 1)
    rows = rows.with_columns(
        note=pl.col("note") + pl.when("paid").then(pl.lit(" bought")).otherwise(pl.lit(""))
    )
    assert not nextbest.read_log(rows, **ROLES).summary()["features"]

"""No value that few customers share is in a run or its answers, and such labels still count."""

import json
import pickle
import zipfile

import numpy as np
import onnx
import onnxruntime
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nextbest
from nextbest.data.actions.catalogue import packed
from nextbest.data.privacy import rounded, rounded_among
from nextbest.policy.features.encoder import Encoder
from nextbest.policy.features.graph import hashes
from nextbest.policy.features.labels import Vocabulary
from nextbest.serving.app import openapi_document
from tests.privacy.planted import MARK, customers, leaks, logged, produced
from tests.promises.runs import STORED
from tests.serving.runs import Step, by_first_feature, indifferent, journal

ROLES = {"action": "a", "reward": "r"}
QUICK = {"learner": "table", "holdout": 0}


def shown(labels, **roles):
    """Those that a policy for this column holds as text."""
    table = pl.DataFrame({"x": labels, **roles}).with_columns(a=pl.int_range(pl.len()) % 2, r=0)
    policy = indifferent(nextbest.read_log(table, **ROLES, **{name: name for name in roles}))
    stored = policy.manifest.model_dump_json().encode() + policy.model
    return {label for label in labels if label.encode() in stored}


@pytest.mark.parametrize(
    ("kind", "learner", "flags"),
    [
        ("choices", "rules", {"holdout": 0.3}),
        ("choices", "lspi", {"holdout": 0, "unit": "customer"}),
        ("amounts", "blend", {"holdout": 0}),
    ],
)
def test_planted_values_are_in_no_file_or_answer(kind, learner, flags, tmp_path):
    assert leaks(tmp_path, produced(tmp_path, kind, learner, **flags)) == []


@pytest.mark.parametrize("kind", ["items", "records"])
def test_candidates_that_describe_a_customer_stay_out_of_the_catalogue(kind, tmp_path):
    log = nextbest.read_log(logged(kind), **ROLES, available="offers", features="score")
    by_first_feature(log).save(tmp_path)
    assert leaks(tmp_path) == []
    assert len(nextbest.load(tmp_path).catalogue) == {"items": 3, "records": 0}[kind]


@pytest.mark.parametrize("learner", ["table", "lspi"])
def test_the_reward_of_a_state_that_was_seen_once_is_not_stored(learner, tmp_path):
    rows = logged("choices")[[0, *range(3, 400)]].select("city", "a", "r")
    nextbest.train(rows, tmp_path, **ROLES, learner=learner, holdout=0)
    assert leaks(tmp_path) == []


def test_the_search_finds_what_is_there(tmp_path):
    rows = customers(30)
    np.savez_compressed(tmp_path / "a.npz", x=rows["balance"].to_numpy().astype(np.float32)[:1])
    (tmp_path / "b.txt").write_text("at least 9,876,543.2")
    stored = packed(rows[["name"]])
    assert leaks(tmp_path, {"c": json.dumps({"catalogue": stored})}) == [
        ("a.npz", "4172.0931"),
        ("b.txt", "9876543.21"),
        ("c", MARK),
    ]


def test_what_counts_as_a_label_that_few_customers_share():
    usual, names = ["web-shop", "by-phone"] * 100, [f"name{n:03}" for n in range(100)]
    assert shown([*usual, *["by-fax"] * 9]) == set(usual)
    # Three hundred rows, in a column whose other labels have a few rows each.
    assert shown(names * 3 + ["heavy"] * 300) == set()
    assert shown(names * 30) == set()
    # Few labels, but one of them is a single episode's, a single unit's, or an address.
    for role in ("episode", "unit"):
        assert shown([*usual, *["heavy"] * 50], **{role: [*range(200), *[200] * 50]}) == set(usual)
    assert shown([*usual, *["ann@example.org"] * 50]) == set(usual)
    # Countries: a long tail, but a few large labels hold most rows.
    assert shown(usual * 3 + names) == set(usual)


@pytest.mark.parametrize("flags", [{}, {"ignore": "customer"}])
def test_an_id_that_is_a_number_or_ignored_tells_whose_note_it_is(flags, tmp_path):
    note = pl.when(pl.col("customer") == pl.max("customer")).then(pl.lit(MARK))
    rows = logged("choices").select("customer", "a", "r", note=note.otherwise(pl.lit("none")))
    indifferent(nextbest.read_log(rows, **ROLES, **flags)).save(tmp_path)
    assert leaks(tmp_path) == []
    assert nextbest.load(tmp_path).manifest.common_labels("note") == {"none"}


@pytest.mark.parametrize("name", ["log.csv", "log.jsonl", "journal.sqlite"])
def test_a_key_that_few_customers_have_names_no_feature(name, tmp_path):
    prefs = [{"size": n % 3} | ({f"Ann {MARK}": "spouse"} if n < 2 else {}) for n in range(200)]
    rows = [{"prefs": each, "a": n % 2, "r": 0} for n, each in enumerate(prefs)]
    path, roles = tmp_path / name, ROLES
    if name == "log.csv":
        pl.DataFrame([row | {"prefs": json.dumps(row["prefs"])} for row in rows]).write_csv(path)
    elif name == "log.jsonl":
        path.write_text("\n".join(map(json.dumps, rows)))
    else:
        journal(path, list(map(Step, prefs)))
        roles = {}
    run = nextbest.train(path, tmp_path / "run", **roles, **QUICK)
    assert [each.removeprefix("prefs.") for each in run.policy.manifest.features] == ["size"]
    assert leaks(run.folder) == []


def test_rules_and_segments_show_the_large_labels_of_a_column_that_is_named(tmp_path):
    """Mail gains 1 in even stores and loses 1 in odd ones. Each of 70 stores has 40 rows."""
    store, action = np.divmod(np.arange(2800) % 140, 2)
    table = pl.DataFrame({"store": [f"s{n:02}" for n in store], "a": action})
    table = table.with_columns(r=action * (-1.0) ** store)
    asked = {"learner": "rules", "propensity": 0.5, **ROLES}
    run = nextbest.train(table, tmp_path / "a", **asked, segments="store", holdout=0.4)
    chosen = run.policy.predict(table)["action"].to_numpy()
    assert (chosen == (store % 2 == 0)).mean() > 0.85  # a rule names at most 60 labels
    assert len(run.evaluation.segments["store"]) == 21
    run = nextbest.train(table, tmp_path / "b", **asked, holdout=0)
    assert 'could not ask about \\"store' in (run.folder / "metrics.jsonl").read_text()


def test_a_thousand_small_stores_are_learned_and_not_named(tmp_path):
    """Mail gains 1 in even stores and loses 1 in odd ones. Each store has four rows."""
    store, action = np.divmod(np.arange(4000) % 2000, 2)
    names = np.array([f"Store-{MARK}-{n}" for n in range(1000)])
    table = pl.DataFrame({"store": names[store], "a": action, "r": action * (-1.0) ** store})
    policy = nextbest.train(table, tmp_path, **ROLES, **QUICK).policy
    for asked in (names.tolist(), [name.upper() for name in names] * 3):
        found = policy.predict(pl.DataFrame({"store": asked}))["action"]
        assert found.to_list() == [1, 0] * (len(asked) // 2)
        assert [policy.decide({"store": name}).action for name in asked[:4]] == [1, 0, 1, 0]
    plain = onnxruntime.InferenceSession(policy.model).run(None, {"store": names.astype(object)})
    assert plain[0].argmax(axis=1).tolist() == [1, 0] * 500
    assert leaks(tmp_path) == []
    assert MARK.encode() not in pickle.dumps(policy).lower()
    assert nextbest.train(table, tmp_path / "again", **ROLES, **QUICK).policy.id == policy.id


TEXTS = st.text("aAéÉß1.0", max_size=3) | st.sampled_from(
    ["2025-01-01", "2025-01-01 00:00", "TRUE"]
)


@given(st.lists(TEXTS, unique=True, min_size=1), st.lists(TEXTS), st.sampled_from([0, 5]))
def test_hashing_a_label_changes_no_code(labels, asked, buckets):
    plain = Vocabulary(column="x", labels=labels, buckets=buckets)
    stored = plain.concealed(labels[1::2]).model_dump_json()
    asked = [*asked, *labels, *map(str.upper, labels)]
    hashed, codes = Vocabulary.model_validate_json(stored), plain.code_each(asked)
    assert hashed.code_each(asked) == codes
    assert hashed.code_each(asked * 200) == plain.code_each(asked * 200) == codes * 200


@given(st.text(), st.integers(0, 2**24))
def test_one_request_is_hashed_as_the_graph_hashes_a_table(text, salt):
    assert hashes([text], salt) == hashes([text] * 100, salt)[:1]


def test_numbers_keep_three_digits_of_their_size_or_of_their_spread():
    assert rounded([73_512.917, -0.012345, 0, 0.29]).tolist() == [73_500, -0.0123, 0, 0.29]
    assert rounded([0.29, np.float32(0.7), 0.2999], how=np.floor).tolist() == [0.29, 0.7, 0.299]
    years = [2023, 2024, 2025, 2026.123456, 987_654]
    assert rounded_among(years, years).tolist() == [2023, 2024, 2025, 2026.12, 988_000]


def test_a_table_of_rows_that_repeat_keeps_no_customers_row(tmp_path):
    """Each of 200 customers has four rows. The table learner stores its states in the model."""
    x = np.random.default_rng(0).normal(size=(200, 3))
    table = pl.DataFrame(x.repeat(4, axis=0)).with_columns(a=pl.int_range(800) % 2, r=0)
    policy = nextbest.train(table, tmp_path, **ROLES, **QUICK).policy
    constants = map(
        onnx.numpy_helper.to_array, onnx.load(tmp_path / "policy.onnx").graph.initializer
    )
    [marks] = [
        -each.T / 2
        for each in constants
        if each.ndim == 2 and len(each) == 3 and each.dtype == float
    ]
    states = policy.manifest.encoder.encode(table)
    assert len(marks) <= 20
    assert np.abs(states[:, None] - marks).max(axis=2).min() > 0.02


def test_a_run_that_holds_rare_labels_as_text_does_not_publish_them(tmp_path, monkeypatch):
    """As a run of an earlier release does, whose profile may also name a heavy customer."""
    monkeypatch.setattr(Encoder, "concealed", lambda encoder, _: encoder)
    rows = logged("choices").select("name", "email", "a", "r", city=pl.lit("Faro"))
    policy = indifferent(nextbest.read_log(rows, **ROLES))
    policy.save(live := tmp_path / "live")
    assert MARK in json.dumps(policy.manifest.profile.columns["email"].shares)
    asked = rows.drop("a", "r").tail(100).to_dicts()
    journal(live / "journal.sqlite", list(map(Step, asked)), policy)
    found = nextbest.monitor(live, report=tmp_path / "page.html")
    assert {alert.column for alert in found.alerts} >= {"name", "email"}
    answers = {"openapi": json.dumps(openapi_document(policy, False)), "alerts": repr(found)}
    assert "Faro" in answers["openapi"]
    assert {name for name, _ in leaks(tmp_path, answers)} == {
        "live/policy.json",
        "live/policy.onnx",
    }


def test_a_released_run_with_no_profile_publishes_no_label(tmp_path):
    with zipfile.ZipFile(STORED / "runs-1-released.zip") as archive:
        archive.extractall(tmp_path)
    policy = nextbest.load(tmp_path / "choices")
    assert "Porto" in policy.manifest.model_dump_json()
    assert "Porto" not in json.dumps(openapi_document(policy, False))

import json
import sqlite3
from contextlib import closing
from pathlib import Path
from random import Random

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nextbest import InputError, read_log
from nextbest.api.read import with_features
from nextbest.data.layout import (
    ACTION,
    AVAILABLE,
    CLICKED,
    EPISODE,
    LEARNED,
    PROPENSITY,
    REWARD,
    ROW,
    TERMINAL,
)
from nextbest.journal import rows as journal_rows
from tests.serving.runs import OFFERS, Step, at_random, indifferent, journal, offers, policy_for

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "any name.csv"  # a journal is known by its content


def rows_of(log):
    return pl.concat(log.parts).sort(ROW)


def features(path, *sent, **flags):
    journal(path, [Step(row) for row in sent])
    log = read_log(path, **flags)
    return log, rows_of(log).select(list(log.features)).to_dict(as_series=False)


def warns(log, words):
    return any(words in warning for warning in log.warnings)


def change(path, statement):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute(statement)


def test_a_journal_needs_no_flags(path):
    steps = [Step({"x": 1}, 2.5), Step({"x": 2}, 0, available=["c"]), Step({"x": 3}, None)]
    decisions = journal(path, steps, at_random("a,b,c,d"))
    log = read_log(path)
    rows, summary = rows_of(log), log.summary()
    assert log.actions.labels == ("a", "b", "c", "d")
    assert [log.actions.labels[index] for index in rows[ACTION]] == [decisions[0].action, "c"]
    assert rows.select("x", REWARD, PROPENSITY, AVAILABLE, TERMINAL).rows() == [
        (1, 2.5, 0.25, [0, 1, 2, 3], True),
        (2, 0, 1, [2], True),
    ]
    assert (summary["rows"], summary["episodes"], summary["waiting"]) == (2, 2, 1)
    assert summary["features"] == {"x": "number"}


@pytest.mark.parametrize(("actions", "labels"), [("3,10", (3, 10)), ("007,7", ("007", "7"))])
def test_actions_keep_their_types(path, actions, labels):
    journal(path, [Step()] * 9, at_random(actions))
    assert read_log(path).actions.labels == labels


def test_an_episode_stays_cut_off_until_a_reward_ends_it(path):
    told = [("007", None), ("7", False), ("007", True), ("7", None), ("007", True), (None, False)]
    journal(path, [Step(episode=episode, terminal=ends) for episode, ends in told])
    rows = rows_of(read_log(path))
    assert rows[EPISODE].to_list() == [0, 1, 0, 1, 4, 5]  # an id that returns starts afresh
    assert rows[TERMINAL].to_list() == [False, False, True, False, True, True]
    assert rows[LEARNED].to_list() == [True, True, True, False, True, True]


def test_episodes_that_never_end_are_pointed_out(path):
    journal(path, [Step(episode="e")] * 2)
    assert warns(read_log(path), 'No reward said "terminal"')


def test_a_waiting_decision_never_joins_the_steps_beside_it(path):
    rewards = [None, 1, None, None, 4, 5]
    journal(path, [Step({"x": x}, r, x == 5, "e") for x, r in enumerate(rewards)])
    log = read_log(path)
    rows = rows_of(log)
    assert rows.select("x", EPISODE, REWARD, LEARNED, TERMINAL).rows() == [
        (1, 1, 1, True, False),
        (2, 1, 0, False, False),  # only the state that followed
        (4, 4, 4, True, False),
        (5, 4, 5, True, True),
    ]
    assert rows[ACTION].is_null().to_list() == [False, True, False, False]
    assert (log.summary()["rows"], log.summary()["waiting"]) == (3, 3)
    assert warns(log, "2 rows followed a waiting decision")


@settings(max_examples=12)
@given(st.lists(st.tuples(st.sampled_from([None, "p", "q"]), st.booleans(), st.booleans())))
def test_a_transition_leads_to_the_very_next_decision_of_its_episode(tmp_path_factory, told):
    told = [(None, True, False), *told]
    path = tmp_path_factory.mktemp("journal") / "j"
    steps = [Step({"x": x}, 1 if paid else None, ends, e) for x, (e, paid, ends) in enumerate(told)]
    journal(path, steps)
    expected = {}
    for x, (episode, paid, ends) in enumerate(told):
        later = [y for y in range(x + 1, len(told)) if told[y][0] == episode]
        if paid and (ends or episode is None):
            expected[x] = None
        elif paid and later:
            expected[x] = later[0]
    after = pl.when(~pl.col(TERMINAL)).then(pl.col("x").shift(-1)).alias("after")
    learned = (
        pl.concat(read_log(path, missing_reward="skip").parts).with_columns(after).filter(LEARNED)
    )
    assert dict(learned.select("x", "after").rows()) == expected


def test_a_clock_that_is_set_back_does_not_reorder_an_episode(path):
    journal(path, [Step({"x": x}, 1, x == 2, "e") for x in range(3)])
    change(path, "UPDATE decisions SET time = time - 3600 * number")
    assert pl.concat(read_log(path).parts)["x"].to_list() == [0, 1, 2]


def test_a_default_reward_comes_after_the_wait_and_young_successes_wait_too(path, command):
    journal(path, [Step(reward=reward) for reward in (1, None, None, 1, None)])
    change(path, "UPDATE decisions SET time = time - 7300 WHERE number <= 3")
    log = read_log(path, default_reward=-0.5, reward_wait="2h")
    assert rows_of(log)[REWARD].to_list() == [1, -0.5, -0.5]
    assert log.summary()["waiting"] == 2
    flags = "--default-reward", 0, "--reward-wait"
    assert json.loads(command("inspect", path, *flags, 0, "--json").stdout)["rows"] == 5
    assert "None is as old" in command("inspect", path, *flags, "3h", status=2).stderr
    assert "such as 90s" in command("inspect", path, *flags, "soon", status=2).stderr
    assert "go together" in command("inspect", path, *flags[:2], status=2).stderr


@pytest.mark.parametrize(
    ("rewards", "suspected"),
    [([3, None, None] * 6, True), ([0, 3, None] * 5, False), ([3] * 50 + [None], False)],
)
def test_reporting_only_successes_is_noticed(path, rewards, suspected):
    journal(path, [Step(reward=reward) for reward in rewards])
    assert bool(read_log(path).diagnosis.first("silence")) == suspected
    assert not warns(read_log(path, default_reward=0, reward_wait=0), "only successes")


def test_a_journal_that_never_explored_says_so(path):
    journal(path, [Step({"x": 120}), Step({"x": 80})], offers())
    assert warns(read_log(path), "never explored")
    journal(path, [Step({"x": 120})], offers().exploring(0.1))
    assert not warns(read_log(path), "never explored")


def test_features_keep_their_types_as_keys_come_and_go(path):
    log, cells = features(
        path,
        {"n": 1, "yes": True, "user": {"age": 30, "home": {"city": "Faro"}}, "tags": ["a", 7]},
        {"N ": 2.5, "user.age": 40, "tags": [], "day": "1970-01-03", "never": None},
        {"n": float("nan"), "user": None, "likes": [{"key": "tea", "value": 2}]},
    )
    assert log.features == {
        "n": "number",
        "yes": "boolean",
        "user.age": "number",
        "user.home.city": "label",
        "tags": "list",
        "day": "date",
        "likes": "map",
    }
    assert cells == {
        "n": [1, 2.5, None],
        "yes": [1, None, None],
        "user.age": [30, 40, None],
        "user.home.city": ["Faro", None, None],
        "tags": [["a", "7"], [], None],
        "day": [None, 2, None],
        "likes": [None, None, [{"key": "tea", "value": 2}]],
    }
    assert not log.warnings


def test_an_object_with_ever_new_ids_is_a_map(path, monkeypatch):
    monkeypatch.setattr(journal_rows, "BATCH_ROWS", 100)
    log, cells = features(path, *({"seen": {f"id{n}": n}} for n in range(300)))
    assert log.features == {"seen": "map"}
    assert cells["seen"] == [[{"key": f"id{n}", "value": n}] for n in range(300)]


def test_a_few_ids_are_still_a_map_to_a_policy_that_has_one(path):
    log, _ = features(path, {"seen": {"a": 1}}, {"seen": {"b": 2}})
    assert log.features == {"seen.a": "number", "seen.b": "number"}
    seen = rows_of(with_features(log, {"seen": "map"}, {}))["seen"]
    assert seen.to_list() == [[{"key": "a", "value": 1}], [{"key": "b", "value": 2}]]


def test_features_may_have_the_names_of_the_journals_own_columns(path):
    sent = {"action": "walk", "reward": 7, "time": 3, "available": False, "id": "u", "episode": 1}
    journal(path, [Step(sent, 2, available=["b"]), Step(sent, 3)])
    log = read_log(path)
    assert rows_of(log).select(REWARD, *sent).row(0) == (2, "walk", 7, 3, 0, "u", 1)
    assert set(indifferent(log).decide(sent).scores) == {"a", "b"}


@pytest.mark.parametrize("odd", ["lots", [1], {"deep": 1}, [[1]], "x" * 1_100_000], ids=range(5))
def test_one_odd_request_cannot_spoil_a_column(path, odd):
    log, cells = features(path, *({"amount": n} for n in range(20)), {"amount": odd})
    assert (log.features["amount"], cells["amount"]) == ("number", [*range(20), None])
    assert warns(log, '"amount"') or len(odd) > 1_000_000


def test_text_that_is_mostly_digits_stays_text(path):
    codes = [*map(str, range(1000, 1020)), "SW1A"]
    assert features(path, *({"zip": code} for code in codes))[1] == {"zip": codes}


def test_flags_still_apply(path):
    sent = [{"zip": 2**63 - 1 - n, "seen": "a|b", "secret": n, "risk": n} for n in (0, 1)]
    flags = {"categorical": "zip", "lists": "seen", "ignore": "sec*", "confounders": "risk"}
    log, cells = features(path, *sent, **flags)
    assert cells == {"zip": [str(row["zip"]) for row in sent], "seen": [["a", "b"]] * 2}
    assert log.confounders == {"risk": "number"}
    assert read_log(path, **log.columns.given()).summary() == log.summary()  # as config.toml does
    with pytest.raises(InputError, match='Did you mean "secret"'):
        read_log(path, ignore="secrte")


KEYS = st.sampled_from(["a", "A", "b", "a.b", "", " ", "*", "^a$", "@row", "action", "é", "\0"])
LEAVES = st.none() | st.booleans() | st.floats() | st.integers(-(10**30), 10**30)
VALUES = st.recursive(
    LEAVES | st.sampled_from(["", "7", "1,234", "03/04/2025", "yes", "x", 10**400]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=4,
)


@settings(max_examples=15)
@given(st.lists(st.dictionaries(KEYS, VALUES, max_size=4), min_size=1, max_size=6))
def test_no_request_makes_a_journal_unreadable(tmp_path_factory, sent):
    log, _ = features(tmp_path_factory.mktemp("journal") / "j", *sent)
    assert log.summary()["rows"] == len(sent)


def test_the_next_policy_takes_the_same_requests(path):
    """Here they hold the available actions among the features, as the first log did."""
    sent = {"x": 100, "city": 7, "tags": "new|old", "likes": {"tea": 2}, "open": "call|none"}
    policy = offers(name="epsilon")
    for _ in range(2):
        journal(path, [Step(sent | {"fresh": 1}), Step(sent | {"open": "email"})], policy)
        log = read_log(path)
        kinds = {"x": "number", "city": "label", "tags": "list", "likes": "map", "fresh": "number"}
        assert kinds.items() <= log.features.items()
        assert "open" not in log.features
        policy = indifferent(log)
        assert list(policy.decide(sent).scores) == ["call", "none"]


def test_what_a_policy_was_kept_from_stays_out_unless_it_is_named(path):
    rows = pl.DataFrame(OFFERS)
    first = read_log(rows, action="offer", reward="paid", ignore="mem*,open", confounders="city")
    policy = policy_for(first, lambda graph, state: graph.zeros(state, 3))
    journal(path, [Step(row) for row in rows.to_dicts()], policy)
    log = read_log(path)
    assert list(log.features) == ["x", "joined", "tags", "likes"]
    assert list(log.confounders) == ["city"]
    assert any('"member"' in note for note in log.notes)
    assert list(read_log(path, features="x,member").features) == ["x", "member"]


def test_predictions_for_a_journal_keep_to_what_was_available(path):
    row = {name: cells[0] for name, cells in OFFERS.items() if name not in ("offer", "open")}
    journal(path, [Step(row), Step(row, available=["call"])], at_random("call,email,none"))
    assert offers().predict(path)["action"].to_list() == ["email", "call"]


def test_amounts_are_read_with_their_bounds_and_densities(path):
    decisions = journal(path, [Step()] * 3, at_random("price,days", "10,30,0,5"))
    log = read_log(path)
    assert (log.actions.names, log.actions.high) == (("price", "days"), (30, 5))
    assert rows_of(log)[ACTION].to_list() == [list(each.action.values()) for each in decisions]
    assert rows_of(log)[PROPENSITY].to_list() == pytest.approx([1 / 100] * 3)


def test_decisions_of_another_kind_are_left_out(path):
    journal(path, [Step()] * 2)
    journal(path, [Step()] * 3, at_random("price", "10,30"))
    log = read_log(path)
    assert (log.actions.names, log.summary()["rows"]) == (("price",), 3)
    assert warns(log, "2 decisions of a policy with another kind")


def test_batches_and_several_journals_read_as_one(tmp_path, monkeypatch):
    monkeypatch.setattr(journal_rows, "BATCH_ROWS", 3)
    journal(tmp_path / "b.db", [Step({"x": x}, episode="e") for x in range(7)])
    journal(tmp_path / "a.db", [Step({"x": 7.5, "late": "yes"}, episode="e")])
    rows = pl.concat(read_log(tmp_path / "*.db*").parts)
    assert rows["x"].to_list() == [*range(7), 7.5]
    assert rows[EPISODE].n_unique() == 1


def test_what_is_no_journal_to_read_is_refused(path):
    journal(path, [])
    with pytest.raises(InputError, match="no decisions yet"):
        read_log(path)
    journal(path, [Step(reward=None)] * 2000)
    with pytest.raises(InputError, match="2,000 decisions, all still waiting"):
        read_log(path)
    cut = path.with_name("cut")
    cut.write_bytes(path.read_bytes()[:50_000])
    with pytest.raises(InputError, match="Restore it from a copy"):
        read_log(cut)
    change(path, "PRAGMA user_version = 3")
    with pytest.raises(InputError, match=r"version 3, .* up to version 2"):
        read_log(path)
    change(path, "PRAGMA application_id = 0")
    with pytest.raises(InputError, match="not a nextbest journal"):
        read_log(path)


def test_a_journal_of_format_version_1_opens_whole(tmp_path):
    with closing(sqlite3.connect(tmp_path / "old")) as database:
        database.executescript((STORED / "journal-1.sql").read_text())
    log = read_log(tmp_path / "old")
    assert log.actions.labels == ("call", "email", "none")
    columns = "x", "city", "tags", ACTION, AVAILABLE, PROPENSITY, REWARD, TERMINAL
    assert rows_of(log).select(columns).rows() == [
        (90, "Faro", ["new"], 1, [0, 1], 0.5, 0, False),
        (105, None, None, 0, [0, 1, 2], pytest.approx(0.8), 12.5, True),
        (None, "Porto", None, 2, [2], 1, -1, True),
    ]
    assert log.summary()["waiting"] == 1
    journal(tmp_path / "old", [Step()], offers())  # and a service can go on with it
    assert read_log(tmp_path / "old").summary()["rows"] == 4


def test_a_journal_of_slates_of_format_version_1_opens_whole(tmp_path):
    with closing(sqlite3.connect(tmp_path / "old")) as database:
        database.executescript((STORED / "journal-1-slates.sql").read_text())
    log = read_log(tmp_path / "old")
    prices, rows = log.items["price"], rows_of(log)
    assert [prices[slate].to_list() for slate in rows[ACTION]] == [[30, 20], [90, 10]]
    assert [None if item is None else prices[item] for item in rows[CLICKED]] == [20, None]


def test_episodes_start_where_a_plain_walk_finds_them():
    random = Random(0)
    ids, ends = (random.choices(each, k=500) for each in (["a", "b", "c", None], [0, 0, 1, None]))
    under_way, expected = {}, []
    for place, (name, ended) in enumerate(zip(ids, ends, strict=True)):
        expected.append(under_way.setdefault(name, place))
        if ended or name is None:
            del under_way[name]
    assert journal_rows.episode_starts(pl.Series(ids), pl.Series(ends)).to_list() == expected

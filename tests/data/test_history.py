"""Summaries of an episode's past, against numbers worked by hand and a plain loop."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import polars as pl
import pytest

from nextbest import InputError, read_log
from nextbest.data.actions.choices import Choices
from nextbest.data.history import MOST_STEPS, WINDOW_ROWS, History, Recall
from nextbest.data.past import recalled, succeeding, with_history
from nextbest.sources.registry import open_table

OFFERS = Choices(labels=("call", "mail", "none"))
BY_HAND = [
    (Recall(summary="lag", steps=1, action="mail"), 1),
    (Recall(summary="lag", steps=3, action="mail"), 0),
    (Recall(summary="lag", steps=6, action="call"), 0),  # before the episode began
    (Recall(summary="sum", steps=4, action="none", other=True), 3),
    (Recall(summary="sum"), 5),
    (Recall(summary="sum", reward=True, action="call"), 9),
    (Recall(summary="mean", reward=True), 3),
    (Recall(summary="fading", steps=6, reward=True), 0 + 4 / 2 + 2 / 4 + 8 / 8 + 1 / 16),
    (Recall(summary="recency", action="call"), 1 / 4),
    (Recall(summary="recency", action="visit"), 0),
    (Recall(summary="streak", action="mail"), 2),
]
EVERY = History(recalls=[recall for recall, _ in BY_HAND])
ROLES = {"action": "offer", "reward": "paid", "episode": "who", "time": "day"}


def steps(actions, rewards):
    return [{"action": a, "reward": r} for a, r in zip(actions, rewards, strict=True)]


def test_each_summary_by_hand():
    past = steps(["call", "call", "none", "mail", "mail"], [1, "8", 2, 4, None])
    assert list(EVERY.cells(past, OFFERS).values()) == [value for _, value in BY_HAND]
    assert set(EVERY.cells([], OFFERS).values()) == {0}


def random_rows(seed, count, episodes):
    random = np.random.default_rng(seed)
    return pl.DataFrame(
        {
            "who": random.integers(episodes, size=count),
            "day": random.permutation(count),
            "offer": random.choice(OFFERS.labels, count),
            "paid": random.integers(-3, 9, count),
            "over": random.random(count) < 0.003,
        }
    )


@pytest.mark.parametrize("minimize", [False, True])
def test_a_log_a_table_and_single_decisions_agree(minimize):
    """Rows are out of order, ids come again after endings, and episodes outlast the window."""
    rows = random_rows(0, WINDOW_ROWS + 200, 25)
    log = with_history(read_log(rows, **ROLES, terminal="over", minimize=minimize), EVERY)
    assert log.size.longest > MOST_STEPS
    of_log = pl.concat(log.parts).sort("@row").select(list(EVERY.kinds)).to_numpy()
    of_table = np.column_stack(recalled(EVERY, open_table(rows), log.columns, log.actions))
    np.testing.assert_allclose(of_table, of_log)
    pasts = {}
    for place, row in enumerate(rows.with_row_index().sort("day").to_dicts()):
        past = pasts.setdefault(row["who"], [])
        if place % 7 == 0:
            alone = list(EVERY.cells(past, OFFERS).values())
            np.testing.assert_allclose(alone, of_log[row["index"]], atol=1e-12)
        past.append({"action": row["offer"], "reward": row["paid"]})
        if row["over"]:
            past.clear()


def test_a_next_state_recalls_the_decision_that_led_to_it():
    rows = {"who": 1, "x": [0, 5], "next_x": [1, 6], "offer": ["call", "mail"], "paid": [3, 4]}
    roles = ROLES | {"time": None, "next_prefix": "next_", "truncated": "all"}
    total = Recall(summary="sum", reward=True)
    log = with_history(read_log(pl.DataFrame(rows), **roles), History(recalls=[total]))
    assert pl.concat(log.parts)["x", total.name].rows() == [(0, 0), (1, 3), (5, 3), (6, 7)]


@pytest.mark.parametrize(
    ("roles", "recall", "wanted"),
    [
        ({"action": "a", "continuous": True}, {"amount": "a"}, [0, 1, 1, 3]),
        ({"action": "a,b", "continuous": True}, {"amount": "b"}, [0, 1, 2, 2]),
        ({"action": "a,b"}, {"action": "a:0+b:1"}, [0, 0, 1, 1]),
        ({"action": "a", "action_features": {"a": [0, 1, 2]}}, {"action": "2"}, [0, 0, 0, 1]),
    ],
)
def test_amounts_levers_and_items(roles, recall, wanted):
    rows = pl.DataFrame({"who": 1, "a": [1, 0, 2, 1], "b": [1, 1, 0, 0], "paid": 0})
    if "action_features" in roles:
        roles = roles | {"action_features": pl.DataFrame(roles["action_features"] | {"size": 1})}
    history = History(recalls=[Recall(summary="sum", **recall)])
    [name] = history.kinds
    log = with_history(read_log(rows, reward="paid", episode="who", **roles), history)
    assert pl.concat(log.parts)[name].to_list() == wanted
    assert recalled(history, open_table(rows), log.columns, log.actions)[0].to_list() == wanted
    actions = rows["a", "b"].to_dicts() if "," in roles["action"] else rows["a"]
    assert history.cells(steps(actions[:3], [0] * 3), log.actions) == {name: wanted[3]}


def test_a_long_history_is_read_only_at_its_end():
    class Endless(Sequence):
        read = 0

        def __len__(self):
            return 10**12

        def __getitem__(self, place):
            self.read += 1
            return {"action": "mail", "reward": 1}

    assert EVERY.cells(past := Endless(), OFFERS)["history: count of decisions so far"] == 64
    assert past.read == 64


def test_a_frame_is_a_history_too():
    past = steps(["call", "mail"], [1.0, None])
    for frame in (pl.DataFrame(past), pd.DataFrame(past), iter(past)):
        assert EVERY.cells(frame, OFFERS) == EVERY.cells(past, OFFERS)


@pytest.mark.parametrize(
    ("past", "message"),
    [
        ("call", '"history" must be a list'),
        ({"action": "call"}, '"history" must be a list'),
        (["call"], "Step 1 of \"history\" is 'call'"),
        ([{"action": "call"}, {"offer": "call"}], 'Step 2 of "history"'),
        (steps(["call"], ["much"]), 'Step 1 of "history": "reward" is \'much\''),
    ],
)
def test_a_faulty_history_is_refused(past, message):
    with pytest.raises(InputError, match=message):
        EVERY.cells(past, OFFERS)


@pytest.mark.parametrize("role", ROLES)
def test_a_table_without_a_role_is_refused_by_name(role):
    rows = random_rows(1, 20, 3)
    log = read_log(rows, **ROLES)
    with pytest.raises(InputError, match=f'no column "{ROLES[role]}" .--{role}., from which'):
        recalled(EVERY, open_table(rows.drop(ROLES[role])), log.columns, log.actions)


def test_a_row_without_an_episode_is_a_first_one():
    """Such as the line of bare commas that a spreadsheet leaves."""
    columns = read_log(random_rows(1, 20, 3), **ROLES).columns
    rows = pl.DataFrame({"who": [1, None, None, 1], "day": [1, 2, None, 3], "offer": "call"})
    table, count = open_table(rows.with_columns(paid=0)), History(recalls=[Recall(summary="sum")])
    assert recalled(count, table, columns, OFFERS)[0].to_list() == [0, 0, 0, 1]
    untimed = open_table(rows.with_columns(paid=0, who=1))
    with pytest.raises(InputError, match='"day" is blank'):
        recalled(count, untimed, columns, OFFERS)


@pytest.mark.parametrize(("spelled", "before"), [("DD/MM/YYYY", [1, 0]), ("MM/DD/YYYY", [0, 1])])
def test_times_are_read_as_the_log_spelled_them(spelled, before):
    rows = pl.DataFrame(
        {"who": 1, "day": ["01/02/2024", "02/01/2024"], "offer": ["call", "mail"], "paid": 0}
    )
    columns = read_log(rows, date_format=spelled, **ROLES).columns
    count = History(recalls=[Recall(summary="sum")])
    assert recalled(count, open_table(rows), columns, OFFERS)[0].to_list() == before


def test_a_run_from_a_journal_still_reads_the_first_table():
    rows = pl.DataFrame({"who": 1, "day": [2, 1], "offer": "call", "paid": 0})
    renamed = rows.rename({name: role for role, name in ROLES.items()})
    first = read_log(rows, **ROLES).columns
    journals = read_log(renamed, **{role: role for role in ROLES}).columns
    count = History(recalls=[Recall(summary="sum")])
    second = succeeding(count, count, first, journals)
    third = succeeding(count, second, journals, journals)
    for table in (rows, renamed):
        assert recalled(third, open_table(table), journals, OFFERS)[0].to_list() == [1, 0]
    assert "former" not in succeeding(count, count, first, first).model_dump()

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nextbest import InputError, read_log
from nextbest.learners.dataset import prepare

CHAIN = """uid,amount,funder,next,margin
u1,900,A,B,0
u1,900,B,-1,5
u2,400,A,C,0
u2,400,B,-1,3
u3,700,A,B,0
u3,700,B,C,0
u3,700,C,-1,4
"""


def counts(log):
    summary = log.summary()
    return [summary[key] for key in ("episodes", "transitions", "terminal", "cut_off")]


def transitions(log):
    """(x, reward, the next x or None after an ending), for each row that is learned from."""
    rows = pl.concat(log.parts)
    after = pl.when(~pl.col("@terminal")).then(pl.col("x").shift(-1)).alias("after")
    return rows.with_columns(after).filter("@learned").select("x", "@reward", "after").rows()


def test_a_chain_with_a_broken_link(read):
    log = read(
        CHAIN, episode="uid", action="funder", reward="margin", next_action="next", end_marker="-1"
    )
    summary = log.summary()
    assert counts(log) == [3, 6, 3, 0]
    assert (summary["rows"], summary["broken_links"]) == (7, 1)
    assert summary["actions"] == {"A": 3, "B": 3, "C": 1}
    assert summary["features"] == {"amount": "number"}
    assert any("row 4" in warning for warning in summary["warnings"])


def test_without_an_episode_each_row_stands_alone(read):
    assert transitions(read("x,a,r\n1,p,5\n2,q,6\n")) == [(1, 5, None), (2, 6, None)]


def test_last_rows_are_terminal_and_the_summary_says_so(read):
    log = read("e,t,x,a,r\nu,2,2,p,6\nv,1,3,p,7\nu,1,1,q,5\n", episode="e", time="t")
    assert transitions(log) == [(1, 5, 2), (2, 6, None), (3, 7, None)]
    assert "last row is terminal" in log.summary()["notes"][0]


@pytest.mark.parametrize(
    ("marks", "flags"),
    [("0100", {"terminal": "m"}), ("0001", {"truncated": "m"})],
)
def test_a_cut_off_row_is_only_a_next_state(read, marks, flags):
    text = "e,x,a,r,m\nu,1,p,5,{}\nu,2,p,6,{}\nv,3,p,7,{}\nv,4,p,8,{}\n".format(*marks)
    log = read(text, episode="e", **flags)
    assert transitions(log) == [(1, 5, 2), (2, 6, None), (3, 7, 4)]
    assert counts(log) == [2, 3, 1, 1]


def test_endings_split_rows_that_name_no_episode(read):
    log = read("x,a,r,done\n1,p,5,no\n2,p,6,yes\n3,p,7,no\n4,p,8,no\n", terminal="done")
    assert transitions(log) == [(1, 5, 2), (2, 6, None), (3, 7, 4)]


def test_truncated_all(read):
    log = read("e,x,a,r\nu,1,p,5\nu,2,p,6\n", episode="e", truncated="all")
    assert transitions(log) == [(1, 5, 2)]


def test_only_episodes_that_reach_the_limit_were_cut_off(read):
    log = read("e,x,a,r\nu,1,p,5\nu,2,p,6\nv,3,p,7\n", episode="e", max_steps=2)
    assert transitions(log) == [(1, 5, 2), (3, 7, None)]


def test_a_closing_row_adds_its_reward_to_the_row_before(read):
    text = "e,x,a,r,p\nu,1,p,5,0.5\nu,2,,10,\nv,3,p,7,0.5\nv,4,p,8,0.5\nv,5,,,\n"
    log = read(text, episode="e", propensity="p", max_steps=2)
    assert transitions(log) == [(1, 15, None), (3, 7, 4), (4, 8, 5)]


def test_a_blank_action_inside_an_episode_is_refused(read):
    with pytest.raises(InputError, match=r'row 3: "a" is blank'):
        read("e,a,r\nu,p,1\nu,,1\nu,p,1\n", episode="e")


def test_rows_that_carry_their_next_state(read):
    text = "x,next_x,a,r,done\n1,7,p,5,false\n2,3,p,6,false\n3,9,p,7,true\n"
    log = read(text, next_prefix="next_", terminal="done")
    assert transitions(log) == [(1, 5, 7), (2, 6, 3), (3, 7, None)]
    assert list(log.features) == ["x"]


@pytest.mark.parametrize("ids", [("007", "7"), ("1234567890123456789", "1234567890123456788")])
def test_ids_that_look_alike_stay_apart(read, ids):
    assert read("e,a,r\n{},p,1\n{},p,1\n".format(*ids), episode="e").size.episodes == 2


def test_an_unavailable_logged_action_is_counted_with_its_first_row(read):
    log = read("a,r,open\np,1,p|q\nq,1,p\nq,1,p\n", available="open")
    (warning,) = (each for each in log.summary()["warnings"] if "available" in each)
    assert "2 rows" in warning
    assert "row 3" in warning


def test_masks_belong_to_the_state_and_to_the_next_state(read):
    log = read("e,a,r,open\nu,p,0,p|q\nu,q,1,q\n", episode="e", available="open")
    batch = prepare(log, 0.9).transitions()
    assert batch.available.tolist() == [[True, True], [False, True]]
    assert batch.next_available[0].tolist() == [False, True]
    assert batch.discount.tolist() == [0.9, 0]


@given(
    st.lists(st.tuples(st.integers(1, 4), st.booleans()), min_size=1, max_size=6),
    st.randoms(use_true_random=False),
)
def test_any_order_of_rows_gives_the_episodes_that_were_written(episodes, random):
    rows, expected = [], []
    for number, (length, ends) in enumerate(episodes):
        for step in range(length):
            x, last = 10 * number + step, step == length - 1
            rows.append({"e": number, "t": step, "x": x, "a": "p", "r": -x, "end": last and ends})
            if ends or not last:
                expected.append((x, -x, None if last else x + 1))
    random.shuffle(rows)
    roles = {"action": "a", "reward": "r", "episode": "e", "time": "t", "terminal": "end"}
    assert sorted(transitions(read_log(pl.DataFrame(rows), **roles))) == expected


def test_held_out_episodes_are_whole_and_can_be_the_latest():
    rows = pl.DataFrame({"e": [n % 10 for n in range(30)], "t": range(30), "a": "p", "r": 1})
    log = read_log(
        rows.with_columns(x="e").reverse(), action="a", reward="r", episode="e", time="t"
    )
    learned, held = log.split(0.3, "time")
    assert set(pl.concat(held.parts)["x"]) == {7, 8, 9}
    learned, held = log.split(0.3, "random", seed=4)
    assert (learned.size.rows, held.size.rows) == (21, 9)
    assert not set(pl.concat(held.parts)["x"]) & set(pl.concat(learned.parts)["x"])


def test_the_cartpole_log(public_data):
    log = read_log(
        public_data / "reagent/cartpole_discrete.jsonl.gz",
        action="action",
        reward="reward",
        episode="mdp_id",
        time="sequence_number",
        propensity="action_probability",
        available="possible_actions",
        features="state_features",
        max_steps=200,
    )
    summary = log.summary()
    assert [summary[key] for key in ("rows", "terminal", "cut_off")] == [16_043, 48, 53]
    assert "counts as not given" in summary["notes"][0]

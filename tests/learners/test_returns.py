import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nextbest.models.returns import n_step_transitions, returns_to_go


def summed(reward, terminal, learned, gamma=0.5, steps=3):
    flags = np.array(terminal, bool), np.array(learned, bool)
    return n_step_transitions(np.array(reward, float), *flags, gamma, steps)


def test_a_sum_stops_at_an_ending_and_takes_nothing_from_the_next_episode():
    total, discount, _ = summed([1, 2, 100], terminal=[0, 1, 1], learned=[1, 1, 1])
    assert total.tolist() == [2, 2, 100]
    assert discount.tolist() == [0, 0, 0]


def test_a_cut_off_sum_goes_on_from_the_last_state_with_the_steps_really_taken():
    total, discount, there = summed([1, 2, 0, 100], terminal=[0, 0, 0, 1], learned=[1, 1, 0, 1])
    worth = np.array([-1, -1, 8, -1])
    assert (total + discount * worth[there]).tolist() == [4, 6, 100]


@given(
    st.lists(st.tuples(st.integers(-9, 9), st.sampled_from(["on", "end", "cut"])), max_size=20),
    st.integers(1, 6),
)
def test_sums_agree_with_a_walk_along_the_rows(rows, steps):
    reward, kinds = zip(*rows, (3, "end"), strict=True)
    expected = []
    for start in (at for at, kind in enumerate(kinds) if kind != "cut"):
        total, discount, at = 0, 1, start
        while discount and kinds[at] != "cut" and at - start < steps:
            total += discount * reward[at]
            discount, at = (0, at) if kinds[at] == "end" else (discount / 2, at + 1)
        expected.append((total, discount, at))
    kinds = np.array(kinds)
    found = summed(reward, kinds == "end", kinds != "cut", steps=steps)
    assert list(zip(*found, strict=True)) == expected


@given(st.lists(st.tuples(st.integers(-9, 9), st.sampled_from([0, 0.5, 1])), min_size=1))
def test_returns_agree_with_a_backward_walk(rows):
    expected = [0]
    for reward, discount in reversed(rows):
        expected.insert(0, reward + discount * expected[0])
    assert returns_to_go(*np.array(rows, float).T) == pytest.approx(expected[:-1])

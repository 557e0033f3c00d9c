import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nextbest.rl.agent import Step
from nextbest.rl.live.replay import Layout, Replay, follow, store

GOES_ON, CUT_OFF, ENDS = (0, 0), (0, 1), (1, 1)
SIZE = 6


@jax.jit
def three_steps(rows, count):
    return follow(Replay(rows, count), np.arange(SIZE), 0.5, 3)


def followed(steps):
    rows = np.zeros((SIZE, 3), np.float32)
    for at, (reward, ending) in enumerate(steps):
        rows[at % SIZE] = reward, *ending
    return np.column_stack(three_steps(rows, len(steps)))


@pytest.mark.parametrize(("ending", "target"), [(ENDS, 2), (CUT_OFF, 4)])
def test_sums_stop_where_the_episode_does(ending, target):
    reward, discount, final = followed([(1, GOES_ON), (2, ending), (100, ENDS)])[0]
    assert (reward + discount * 8, final) == (target, 1)


@given(
    st.lists(st.tuples(st.integers(-9, 9), st.sampled_from([GOES_ON, CUT_OFF, ENDS])), min_size=1)
)
def test_sums_agree_with_a_plain_loop_however_the_ring_has_turned(steps):
    found = followed(steps)
    for first in range(max(0, len(steps) - SIZE), len(steps)):
        total, discount = 0, 1
        for at in range(first, min(first + 3, len(steps))):
            reward, ending = steps[at]
            total, discount = total + discount * reward, discount / 2 * (ending != ENDS)
            if ending != GOES_ON:
                break
        assert found[first % SIZE].tolist() == [total, discount, at % SIZE]


def test_new_rows_replace_the_oldest_and_get_the_largest_mass():
    tree = np.array([0, 4, 2, 2, 1, 1, 1, 1], np.float32)
    replay = jax.jit(store)(Replay(np.zeros((4, 1)), 7, tree, 5.0), np.array([[1.0], [2.0]]))
    assert np.ravel(replay.rows).tolist() == [2, 0, 0, 1]
    assert replay.tree.tolist() == [0, 12, 6, 6, 5, 1, 1, 5]


def test_a_row_gives_back_its_step():
    layout = Layout(slots=2, choices=3, amounts=0)
    rows = np.zeros((1, layout.width), np.float32)
    layout.write(rows[0], Step([1, 2], [1, 0, 1], 2, 7.0, [3, 4], [0, 1, 0], False, True))
    batch = layout.transitions(rows, rows, 0, 0)
    parts = batch.state, batch.available, batch.action, batch.next_state, batch.next_available
    assert [part[0].tolist() for part in parts] == [[1, 2], [1, 0, 1], 2, [3, 4], [0, 1, 0]]

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from nextbest.rl.priorities import find_leaves, sum_tree, with_masses

build, write, find = map(jax.jit, (sum_tree, with_masses, find_leaves))
MASSES = st.lists(st.integers(0, 9), min_size=11, max_size=11).filter(any)


@given(MASSES, st.lists(st.integers(0, 10), min_size=4, max_size=4))
def test_writing_and_finding_agree_with_a_running_total(masses, places):
    masses, places = np.array(masses, np.float32), np.array(places)
    tree = write(build(masses), places, places + 1.0)  # a place may come twice
    masses[places] = places + 1
    assert tree[1] == masses.sum()
    marks = np.linspace(0, masses.sum() - 1, 16).round() + 0.5
    expected = np.searchsorted(masses.cumsum(), marks)
    assert find(tree, marks / masses.sum()).tolist() == expected.tolist()


def test_the_very_ends_find_leaves_with_mass():
    masses = np.zeros(11, np.float32)
    masses[[2, 5]] = 0.1, 0.7
    assert find(build(masses), np.repeat([0.0, 1.0], 8)).tolist() == [2] * 8 + [5] * 8


def test_work_grows_with_the_depth_alone():
    """No operation but the updates in place yields an array as large as the tree."""

    def both(tree):
        at = find_leaves(tree, np.ones(4) / 2)
        return with_masses(tree, at, np.ones(4))

    tree = jax.ShapeDtypeStruct((2**21,), np.float32)
    compiled = jax.jit(both, donate_argnums=0).lower(tree).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 10_000

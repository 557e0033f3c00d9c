import multiprocessing
import os
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from nextbest import InputError
from nextbest.lspi import (
    Custom,
    Incremental,
    OneHot,
    Polynomial,
    Radial,
    RMax,
    Samples,
    Tiles,
    lstdq,
)

STATES, GAMMA = 6, 0.9
BASES = [OneHot(STATES), Polynomial(0, 5, 2), Radial(0, 5, 3), Tiles(0, 5, 3, tilings=2)]
CONSTANT = Custom(lambda states: np.ones((len(states), 1)), 1)


def random_samples(random, count, actions):
    action = random.integers(actions, size=count)
    available = (random.random((count, actions)) < 0.7) | np.eye(actions, dtype=bool)[action]
    return Samples(
        random.integers(STATES, size=count),
        action,
        random.uniform(-1, 1, count),
        random.choice([0, GAMMA, GAMMA**3], count),
        random.integers(STATES, size=count),
        weight=random.uniform(0.2, 2, count),
        available=available,
        next_available=random.random((count, actions)) < 0.7,
    )


def reference(samples, basis, policy, damping, visits=None):
    """One outer product for each sample, straight from the definition. rmax is 1."""

    def phi(state, action):
        features = np.zeros(policy.shape)
        features[action] = sparse.csr_array(basis([state])).toarray()[0]
        return features.ravel()

    def known(state, action):
        return visits is None or counts[state, action] >= visits

    counts, vmax = Counter(zip(samples.state, samples.action, strict=True)), 1 / (1 - GAMMA)
    a, b = damping * np.eye(policy.size), np.zeros(policy.size)
    for state, action, reward, discount, then, weight, here, there in zip(
        *(samples.state, samples.action, samples.reward, samples.discount, samples.next_state),
        *(samples.weight, samples.available, samples.next_available),
        strict=True,
    ):
        u, options = phi(state, action), np.flatnonzero(there)
        if not known(state, action):
            rows = [(u, u, vmax)]
        elif not all(known(then, option) for option in options):
            rows = [(u, u, reward + discount * vmax)]
        elif len(options):
            best = max(options, key=lambda option: phi(then, option) @ policy.ravel())
            rows = [(u, u - discount * phi(then, best), reward)]
        else:
            rows = [(u, u, reward)]
        for other in np.flatnonzero(here):
            if other != action and not known(state, other):
                rows.append((phi(state, other), phi(state, other), vmax))
        for left, right, target in rows:
            a += weight * np.outer(left, right)
            b += weight * left * target
    return a, b, np.linalg.solve(a, b)


@pytest.mark.parametrize("visits", [None, 2])
@given(
    seed=st.integers(0, 10**6),
    basis=st.sampled_from(BASES),
    actions=st.integers(1, 3),
    damping=st.sampled_from([1e-3, 1.0]),
)
def test_batch_parallel_and_incremental_match_a_plain_loop(visits, seed, basis, actions, damping):
    random = np.random.default_rng(seed)
    samples, policy = random_samples(random, 30, actions), random.normal(size=(actions, basis.size))
    a, b, w = reference(samples, basis, policy, damping, visits)
    given = {"damping": damping, "rmax": visits and RMax(1, GAMMA, visits, OneHot(STATES))}

    batch = lstdq(samples, basis, actions, policy, workers=1, **given)
    parallel = lstdq(samples, basis, actions, policy, workers=3, chunk_rows=11, **given)
    fresh = Incremental(None, basis, actions, policy, **given)
    for part in (samples[0], samples[1], samples[2:12], samples[12], samples[13:]):
        fresh.add(part)
    updated = Incremental(samples[:20], basis, actions, policy, **given).add(samples[20:])

    np.testing.assert_allclose(batch.A.toarray(), a, rtol=0, atol=1e-10)
    np.testing.assert_allclose(batch.b, b, rtol=0, atol=1e-10)
    for found in (batch.w, parallel.w, fresh.w, updated):
        np.testing.assert_allclose(found, w, rtol=0, atol=1e-8)
    np.testing.assert_allclose(fresh.inverse @ a, np.eye(len(b)), rtol=0, atol=1e-6)


@pytest.mark.parametrize("basis", [Polynomial(0, 5, 4), Radial(0, 5, 15)])
def test_many_actions_keep_a_sparse_and_right(basis):
    random = np.random.default_rng(0)
    actions = max(33, 1 + 500 // basis.size)
    samples, policy = random_samples(random, 12, actions), random.normal(size=(actions, basis.size))
    _, _, w = reference(samples, basis, policy, 1.0)
    np.testing.assert_allclose(lstdq(samples, basis, actions, policy, damping=1).w, w, atol=1e-8)


def test_the_inverse_holds_at_the_default_damping():
    samples, basis = random_samples(np.random.default_rng(0), 2000, 2), BASES[1]
    model = Incremental(None, basis, 2)
    for part in (*samples[:20].slices(1), samples[20:]):
        model.add(part)
    np.testing.assert_allclose(model.w, lstdq(samples, basis, 2).w, rtol=0, atol=1e-8)


@pytest.mark.parametrize("chunk_rows", [1, 2])
def test_damping_is_added_once(chunk_rows):
    samples = Samples([0, 0], 0, 1, 0, [0, 0])
    solution = lstdq(samples, CONSTANT, 1, damping=1, workers=2, chunk_rows=chunk_rows)
    assert (solution.A.toarray(), solution.b, solution.w) == (3, 2, pytest.approx(2 / 3))


def test_the_target_skips_an_unavailable_action():
    samples = Samples(
        [0, 1, 1, 1],
        action=[0, 0, 1, 2],
        reward=[1, 2, 100, 3],
        discount=[0.9, 0, 0, 0],
        next_state=[1, np.nan, np.nan, np.nan],
        next_available=[[1, 0, 1]] * 4,
    )
    policy = [[0, 2], [0, 100], [0, 3]]
    assert lstdq(samples, OneHot(2), 3, policy, damping=1e-12).w[0] == pytest.approx(3.7)


def test_any_number_of_workers_gives_the_same_bits():
    samples = random_samples(np.random.default_rng(1), 500, 2)
    one, four = (lstdq(samples, BASES[3], 2, workers=n, chunk_rows=50).w for n in (1, 4))
    assert (one == four).all()


def ring(size, discount=0.5):
    """Each state pays 1 and leads to the next, so each is worth 1 / (1 - discount)."""
    return Samples(np.arange(size), 0, 1, discount, np.roll(np.arange(size), -1)), OneHot(size), 1


@pytest.mark.parametrize(
    ("size", "method"), [(50, "dense"), (2000, "direct"), (20_000, "iterative")]
)
def test_the_size_chooses_the_solver(size, method):
    solution = lstdq(*ring(size), damping=0)
    assert (solution.method, solution.converged) == (method, True)
    assert solution.residual < 1e-10
    assert (solution.iterations > 0) == (method == "iterative")
    np.testing.assert_allclose(solution.w, 2)


def test_a_stalled_iteration_gives_way_to_a_direct_solve():
    states = np.arange(12_000)
    path = Samples(states, 0, states == states[-1], states < states[-1], (states + 1) % len(states))
    solution = lstdq(path, OneHot(len(states)), 1, damping=0)
    assert solution.method == "direct"
    np.testing.assert_allclose(solution.w, 1)


@pytest.mark.parametrize("solver", ["dense", "direct", "iterative"])
@pytest.mark.parametrize("task", [ring(5, discount=1), (ring(3)[0], OneHot(4), 1)])
def test_a_singular_system_names_damping(solver, task):
    with pytest.raises(InputError, match=r"singular.*Raise damping"):
        lstdq(*task, damping=0, solver=solver)
    assert np.isfinite(lstdq(*task, damping=0.001, solver=solver).w).all()


@pytest.mark.parametrize("solver", ["dense", "direct"])
def test_features_that_repeat_but_for_rounding_are_singular(solver):
    basis = Custom(lambda x: np.stack([0.1 * x, 0.7 * x], axis=1), 2)
    with pytest.raises(InputError, match="Raise damping"):
        lstdq(ring(30)[0], basis, 1, damping=0, solver=solver)


def test_an_update_that_fails_changes_nothing():
    with pytest.raises(InputError, match="Raise damping"):
        Incremental(None, CONSTANT, 1, damping=0)
    # A is 1, and the sample adds 1 * (1 - 2).
    model = Incremental(Samples([1], 0, 5, 0, [1]), Custom(lambda x: x[:, None], 1), 1, damping=0)
    with pytest.raises(InputError, match="Raise damping"):
        model.add(Samples([1], 0, 1, 1, [2]))
    assert model.add(Samples([1], 0, 1, 0, [1])) == pytest.approx(3)


def test_overflow_is_refused():
    with np.errstate(over="ignore"), pytest.raises(InputError, match="overflowed"):
        lstdq(Samples([1e200], 0, 1, 0, [0]), Custom(lambda x: x[:, None], 1), 1)


def test_what_cannot_fit_is_refused_with_its_size():
    with pytest.raises(InputError, match="inverse for 1,000,000 weights would take 24,000 GB"):
        Incremental(None, OneHot(100_000), 10)
    with pytest.raises(InputError, match=r"100,000 features for 1,000,000 actions would take"):
        lstdq(ring(3)[0], OneHot(100_000), 1_000_000)


def broken(states):
    if states.max() > 5:
        raise KeyError("no such state")
    return np.ones((len(states), 1))


def fatal(states):
    return broken(states) if multiprocessing.parent_process() is None else os._exit(1)


def test_a_failing_worker_is_reported_and_no_thread_is_left():
    before = threading.active_count()
    with pytest.raises(InputError, match=r"worker failed on chunk 2.*no such state") as failure:
        lstdq(ring(40)[0], Custom(broken, 1), 1, workers=2, chunk_rows=4)
    assert isinstance(failure.value.__cause__, KeyError)
    assert threading.active_count() == before


@pytest.mark.skipif(sys.platform != "linux", reason="the workers are forked")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_processes_can_do_the_work_and_a_death_is_reported():
    context, before = multiprocessing.get_context("fork"), multiprocessing.active_children()
    with ProcessPoolExecutor(2, context) as pool:
        np.testing.assert_allclose(lstdq(*ring(9), damping=0, executor=pool, chunk_rows=2).w, 2)
        with pytest.raises(InputError, match=r"worker failed.*BrokenProcessPool"):
            lstdq(ring(9)[0], Custom(fatal, 1), 1, executor=pool, chunk_rows=2)
    assert set(multiprocessing.active_children()) <= set(before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reward": [1, np.nan]}, r"reward\[1\] is nan"),
        ({"reward": [1, 2, 3]}, "reward has 3 rows, but state has 2"),
        ({"action": ["left", "right"]}, "action must be one number for each sample"),
        ({"action": [0, 0.5]}, r"action\[1\] is 0.5, but must be a whole number"),
        ({"action": [0, 2]}, r"action\[1\] is 2, but must be below 2"),
        ({"discount": 1.5}, "must be at most 1"),
        ({"weight": [1, -1]}, r"weight\[1\] is -1"),
        ({"next_available": [[1], [1]]}, "next_available has 1 columns"),
        ({"state": [0, 2]}, "holds 2, but this OneHot takes whole numbers from 0 to 1"),
        ({"state": [0, np.inf]}, "state holds inf"),
    ],
)
def test_bad_samples_are_named(change, message):
    good = {"state": [0, 1], "action": [0, 1], "reward": 1, "discount": 0.9, "next_state": [1, 0]}
    with pytest.raises(InputError, match=message):
        lstdq(Samples(**good | change), OneHot(2), 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"damping": -1}, "damping must be at least 0"),
        ({"solver": "dens"}, 'Did you mean "dense"'),
        ({"workers": 0}, "workers is 0"),
        ({"policy": [1, 2]}, r"policy has shape \(2,\)"),
        ({"basis": np.sin}, "Wrap a function in Custom"),
        ({"samples": ring(3)[0][:0]}, "no samples"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(InputError, match=message):
        lstdq(**{"samples": ring(3)[0], "basis": OneHot(3), "actions": 1} | change)


def test_neither_the_api_nor_the_learner_imports_jax():
    code = "import sys, nextbest.lspi, nextbest.rl.lspi.learner; exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0

import json
import runpy
from pathlib import Path

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from pytest import approx  # noqa: PT013

from nextbest import Approximator, InputError

RANDOM = np.random.default_rng(0)
STATES, AMOUNTS, TARGETS = RANDOM.normal(size=(3, 5, 2)).astype(np.float32)


def line(**settings):
    """3 x + 4 y + 1."""
    made = Approximator(2, hidden=(), **settings)
    made.set_weights([3, 4, 1])
    return made


@pytest.fixture
def critic():
    return Approximator(2, 2, action_inputs=2, hidden=[3], half_life=3)


def differences(function, at, step=1e-2):
    slopes = [
        (function(at + way) - function(at - way)) / (2 * step)
        for way in step * np.eye(at.shape[-1])
    ]
    return np.stack(slopes, axis=-1)


def test_a_lone_state_and_rows_give_their_own_shapes():
    assert line().predict([1, 2]).tolist() == [12]
    assert line().predict([[1, 2], [0, 0]]).tolist() == [[12], [1]]
    assert line().predict([[1, 2], [0, 0]], actions=[0, 0]).tolist() == [12, 1]
    assert line().predict(np.zeros((0, 2))).shape == (0, 1)


def test_a_weighted_update_by_hand():
    rows, targets, weights = [[1, 2], [5, 0]], [10, 99], [3, 0]
    model = line(learning_rate=0.1)
    assert model.loss_gradient(rows, targets, weights=weights).tolist() == [3, 6, 3]
    assert model.update(rows, targets, weights=weights) == approx(3 * 2**2 / 2 / 2)
    assert model.get_weights() == approx([2.9, 3.9, 0.9], abs=1e-5)  # Adam's first step


def test_an_epoch_counts_each_row_once_though_the_last_batch_is_short():
    history = line(learning_rate=1e-9).fit(
        np.zeros((5, 2)), [1, 2, 3, 4, 5], epochs=2, batch_size=2
    )
    assert history == approx([(0 + 1 + 4 + 9 + 16) / 2 / 5] * 2)


def test_fit_finds_the_weighted_mean_of_the_picked_output_alone():
    model = Approximator(1, 2, hidden=(), learning_rate=0.3, half_life=50)
    model.fit([0, 0], [0, 8], actions=[1, 1], weights=[1, 3], epochs=200)
    assert model.predict([0]) == approx([0, 6], abs=0.02)
    assert model.learning_rate == approx(0.3 / 16)


def test_gradients_agree_with_finite_differences(critic):
    def with_weights(weights):
        other = critic.clone()
        other.set_weights(weights)
        return other.predict(STATES, AMOUNTS)

    def loss(weights):
        return np.mean((with_weights(weights) - TARGETS) ** 2 / 2)

    weights, close = critic.get_weights(), {"abs": 2e-4}
    by_weights = differences(with_weights, weights, 1e-3)
    by_amounts = differences(lambda amounts: critic.predict(STATES, amounts), AMOUNTS, 1e-3)
    assert critic.output_gradient(STATES, AMOUNTS) == approx(by_weights, **close)
    assert critic.action_gradient(STATES, AMOUNTS) == approx(by_amounts, **close)
    by_loss = differences(loss, weights, 1e-3)
    assert critic.loss_gradient(STATES, TARGETS, AMOUNTS) == approx(by_loss, **close)
    assert np.abs(by_amounts).max() > 0.01


def test_a_clone_and_a_saved_copy_go_on_alike_and_apart(critic, tmp_path):
    critic.update(STATES, TARGETS, AMOUNTS)
    critic.save(tmp_path / "critic.npz")
    twins, before = (
        [critic.clone(), Approximator.load(tmp_path / "critic.npz")],
        critic.get_weights(),
    )
    critic.get_weights()[:] = 0
    critic.update(STATES, -TARGETS, AMOUNTS)
    for twin in twins:
        assert twin.get_weights().tolist() == before.tolist()
        twin.update(STATES, -TARGETS, AMOUNTS)
        assert twin.get_weights().tolist() == critic.get_weights().tolist() != before.tolist()


def test_the_export_computes_the_same(critic, tmp_path):
    critic.export(tmp_path / "critic.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "critic.onnx")
    (served,) = session.run(["outputs"], {"states": STATES, "actions": AMOUNTS})
    assert served == approx(critic.predict(STATES, AMOUNTS), abs=1e-6)


class Wave(eqx.Module):
    height: jnp.ndarray

    def __call__(self, row):
        return self.height * jnp.sin(row[0])


def absolute(prediction, target):
    return jnp.abs(prediction - target)


def test_own_code_is_used_and_must_be_passed_again_to_load(tmp_path):
    model = Approximator(1, module=Wave(np.float32([2])), loss=absolute, learning_rate=0.5)
    assert model.update([np.pi / 2], 5) == approx(3)
    model.save(path := tmp_path / "wave.npz")
    with pytest.raises(InputError, match=r"Wave\. Pass module="):
        Approximator.load(path)
    with pytest.raises(InputError, match=r"absolute\. Pass loss="):
        Approximator.load(path, module=Wave(np.float32([0])))
    loaded = Approximator.load(path, module=Wave(np.float32([0])), loss=absolute)
    assert loaded.get_weights() == approx([2.5], abs=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: line().predict([1, 2, 3]), r"states has the shape \(3,\)"),
        (lambda: line().predict([[1, np.nan]]), r"states\[0, 1\] is not a finite"),
        (lambda: line().predict(["a", "b"]), "array of numbers"),
        (lambda: line().predict([1, 2], actions=1), "from 0 to 0"),
        (lambda: line().update(STATES, [1]), "targets has the shape"),
        (lambda: line().update(np.zeros((0, 2)), []), "no rows"),
        (lambda: line().fit(STATES, range(5), epochs=0), "1 or more"),
        (lambda: line().action_gradient([1, 2], 0), "action_inputs"),
        (lambda: line().set_weights([1]), r"must be \(3,\)"),
        (lambda: line(learning_rat=1), "learning_rate"),
        (lambda: Approximator(1, 2, module=Wave(np.float32([2]))), "into one of 2"),
        (lambda: Approximator(1, module=Wave), r"\(inputs, outputs, key\)"),
        (lambda: Approximator.load("absent.npz"), "cannot be read"),
        (lambda: Approximator.load(__file__), "damaged"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_an_overflow_leaves_the_weights_as_they_were():
    model = line(learning_rate=0.1)
    with pytest.raises(InputError, match="not finite"):
        model.update([[1e30, 0], [0, 0]], [0, 0])
    assert model.get_weights().tolist() == [3, 4, 1]


def test_a_file_from_a_later_release_is_refused(tmp_path):
    np.savez(tmp_path / "later.npz", note=json.dumps({"format_version": 2}))
    with pytest.raises(InputError, match=r"version 2.*version 1"):
        Approximator.load(tmp_path / "later.npz")


def test_the_example_finds_the_shortest_walk(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/own_agent.py"))
    assert capsys.readouterr().out == f"6 steps earn 1; the start is worth {0.9**5:.2f}\n"

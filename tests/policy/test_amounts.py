import numpy as np
import onnxruntime
import polars as pl
import pytest
from scipy import integrate, stats

import nextbest
from nextbest.policy.loading import assemble
from nextbest.policy.samplers import Sampler
from tests.policy.tanh_run import save_tanh_run, tanh_policy
from tests.serving.runs import row_outputs

DRAWS = 20_000


def with_sampler(policy, **sampler):
    manifest = policy.manifest.model_copy(update={"sampler": Sampler(**sampler)})
    return assemble(manifest, policy.model, seed=0)


def density_at(policy, x, amounts):
    amounts = np.array(amounts, float).reshape(len(amounts), -1)
    return policy.density(row_outputs(policy, {"x": x}), amounts)


def test_a_raw_row_gives_an_amount_in_the_users_units(tmp_path):
    policy = nextbest.load(save_tanh_run(tmp_path))
    decision = policy.decide({"x": 105})
    assert decision.action == pytest.approx(24.621172, abs=3e-6)
    assert decision.probability is None
    plain = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    assert plain.run(None, {"x": np.array([105.0])})[0][0] == pytest.approx([24.621172], abs=3e-6)


@pytest.mark.parametrize("rows", [0, 1, 2, 33])
def test_a_table_gets_one_answer_a_row(rows):
    x = np.linspace(60, 140, rows)
    policy = tanh_policy()
    answers = policy.predict(pl.DataFrame({"x": x}))
    assert answers.schema == {"action": pl.Float64, "probability": pl.Float64}
    assert answers["action"].to_list() == [policy.decide({"x": each}).action for each in x]
    np.testing.assert_allclose(answers["action"], 20 + 10 * np.tanh((x - 100) / 10), atol=1e-5)
    assert len(policy.exploring(0.5).predict(pl.DataFrame({"x": x}))) == rows


def test_several_amounts_and_structs_come_back_by_name():
    several = tanh_policy((10, 0), (30, 1), ("price", "dose"))
    assert several.decide({"x": 100}).action == {"price": 20, "dose": 0.5}
    assert several.predict(pl.DataFrame({"x": [100]}))["action"][0] == {"price": 20, "dose": 0.5}
    assert tanh_policy(names=("3",), struct=True).decide({"x": 100}).action == {"3": 20}


def test_rounding_never_passes_a_bound():
    policy = tanh_policy((0.1,), (0.3,))
    assert 0.1 <= policy.decide({"x": -1e9}).action < policy.decide({"x": 1e9}).action <= 0.3


@pytest.mark.parametrize(("bound", "expected"), [(1, 17.694767), (2, 17.001620)])
def test_a_served_density_is_true_where_tanh_is_flat(bound, expected):
    policy = tanh_policy((-bound,), (bound,), random=True)
    density = density_at(policy, 200, [bound * np.tanh(10)])
    assert np.log(density) == pytest.approx([expected], abs=1e-5)


SAMPLERS = [
    {"name": "softmax"},
    {"name": "softmax", "temperature": 0.25, "epsilon": 0.2},
    {"name": "epsilon", "epsilon": 0.3},
    {"name": "epsilon", "epsilon": 1},
]


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize(("x", "random"), [(103, True), (103, False), (120, False)])
def test_amounts_are_drawn_with_the_density_that_is_reported(sampler, x, random):
    policy = with_sampler(tanh_policy(random=random), **sampler)
    answers = policy.predict(pl.DataFrame({"x": np.full(DRAWS, x)}))
    amounts = answers["action"].to_numpy()
    np.testing.assert_allclose(answers["probability"], density_at(policy, x, amounts))
    grid = np.linspace(10, 30, 100_001)
    below = integrate.cumulative_trapezoid(density_at(policy, x, grid), grid, initial=0)
    assert below[-1] == pytest.approx(1, abs=1e-3)
    assert stats.kstest(amounts, lambda amount: np.interp(amount, grid, below)).statistic < 0.015


def test_the_density_of_several_amounts_is_joint_and_skips_one_that_cannot_vary():
    policy = tanh_policy((10, 0, 7), (30, 0.5, 7), ("price", "dose", "term"), random=True)
    decision = policy.exploring(1).decide({"x": 100})
    assert decision.probability == pytest.approx(1 / (20 * 0.5))
    assert decision.action["term"] == 7
    middle = stats.norm.pdf(0) ** 2 / (10 * 0.25)
    assert density_at(policy, 100, [[20, 0.25, 7]]) == pytest.approx([middle])


def test_a_saturated_actor_still_reports_a_finite_density():
    answers = tanh_policy(random=True).predict(pl.DataFrame({"x": [-1e6, 1e6, 400] * 20}))
    assert (answers["probability"].is_finite() & (answers["probability"] > 0)).all()


def test_amounts_take_no_list_of_actions():
    with pytest.raises(nextbest.InputError, match="sets amounts"):
        tanh_policy().decide({"x": 100}, available=["a"])

import numpy as np
import pytest

from nextbest.models.boosting import BoostedTrees
from nextbest.policy.features.graph import ROWS, Graph, Session


def drawn(booster, inputs):
    graph = Graph()
    scores = booster.to_onnx(graph, graph.input("x", np.float32, (ROWS, inputs.shape[1])))
    return Session(graph.model({"y": (scores, (ROWS, "columns"))})).run({"x": inputs})["y"]


@pytest.mark.parametrize("classes", [1, 3])
def test_the_graph_agrees_with_lightgbm_on_numbers_and_labels(classes):
    random = np.random.default_rng(0)
    inputs = np.column_stack([random.integers(0, 20, 900), random.normal(size=900)]).astype("f4")
    target = (inputs[:, 0] % 3 + (inputs[:, 1] > 0)) % 3
    settings = {"objective": "multiclass" if classes > 1 else "l2", "num_class": classes}
    booster = BoostedTrees.fit(inputs, target, 20, None, [0], min_data_per_group=5, **settings)
    assert "||" in str(booster.booster.dump_model())
    inputs[:10, 0] = 77  # a label that was never seen
    expected = booster.booster.predict(inputs, raw_score=True).reshape(900, classes)
    np.testing.assert_allclose(drawn(booster, inputs), expected, atol=1e-5)


def test_neighbouring_floats_stay_on_their_own_sides():
    inputs = (1 + np.arange(6)[:, None] * 2.0**-23).astype("f4")
    booster = BoostedTrees.fit(inputs, np.arange(6.0), 1, learning_rate=1, min_data_in_leaf=1)
    np.testing.assert_allclose(drawn(booster, inputs).ravel(), np.arange(6), atol=1e-5)


def test_noise_stops_growth_early_and_a_constant_input_still_draws():
    random = np.random.default_rng(0)
    inputs, held = random.normal(size=(1000, 3)).astype("f4"), np.arange(1000) < 300
    assert BoostedTrees.fit(inputs, random.normal(size=1000), 200, held).rounds < 15
    assert drawn(BoostedTrees.fit(0 * inputs, np.zeros(1000), 200, held), inputs).shape == (1000, 1)

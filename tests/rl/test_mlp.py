import jax
import numpy as np
import onnx
import pytest

import nextbest
from nextbest.rl.layers import product
from tests.hasty import jit


@pytest.mark.parametrize(("rows", "before", "after"), [((2,), 3, 7), ((3, 2), 5, 4)])
def test_the_products_own_gradient_is_that_of_a_matrix_product(rows, before, after):
    random = np.random.default_rng(0)
    values, slope = (random.normal(size=(*rows, width)) for width in (before, after))
    weight = random.normal(size=(before, after))
    found = jit(lambda *given: jax.vjp(product, *given)[1](np.float32(slope)))(values, weight)
    assert np.asarray(found[0]) == pytest.approx(slope @ weight.T, abs=1e-5)
    by_weight = np.tensordot(values, slope, [range(len(rows))] * 2)
    assert np.asarray(found[1]) == pytest.approx(by_weight, abs=1e-5)


def test_weights_whose_products_could_be_subnormal_are_exported_as_zero(tmp_path):
    line = nextbest.Approximator(inputs=3, hidden=[])
    line.set_weights([2.0**-40, -(2.0**-100), 3, 1])
    line.export(tmp_path / "line.onnx")
    constants = onnx.load(tmp_path / "line.onnx").graph.initializer
    found = [onnx.numpy_helper.to_array(each).ravel().tolist() for each in constants]
    assert found == [[2.0**-40, 0, 3], [1]]

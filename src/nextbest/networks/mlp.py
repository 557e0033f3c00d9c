"""A plain network and its ONNX export."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from nextbest.features.graph import Graph


@jax.custom_vjp
def product(rows: Float[Array, "*row before"], weight: Float[Array, "before after"]) -> Array:
    """`rows @ weight`, with a gradient that is quicker on a CPU."""
    return rows @ weight


def _slopes(given: tuple[Array, Array], slope: Array) -> tuple[Array, Array]:
    """XLA's best kernel takes no transposed factor, so the smaller one is transposed apart."""
    apart: Callable[[Array], Array] = jax.lax.optimization_barrier
    rows, weight = given
    before, after = weight.shape
    flat, slope = rows.reshape(-1, before), slope.reshape(-1, after)
    by_rows = apart(weight @ apart(slope.T)).T if 2 * len(slope) < after else slope @ weight.T
    by_weight = apart(apart(slope.T) @ flat).T if after < before else apart(flat.T) @ slope
    return by_rows.reshape(rows.shape), by_weight


product.defvjp(lambda rows, weight: (rows @ weight, (rows, weight)), _slopes)


class MLP(eqx.Module):
    weights: tuple[Float[Array, "before after"], ...]
    biases: tuple[Float[Array, "after"], ...]

    def __init__(self, sizes: Sequence[int], key: PRNGKeyArray) -> None:
        """`sizes` runs from the input to the output."""
        shapes = list(pairwise(sizes))
        *cuts, total = accumulate(before * after for before, after in shapes)
        draws = jax.random.uniform(key, (total,), minval=-1, maxval=1)  # each call compiles slowly
        self.weights = tuple(
            part.reshape(shape) / shape[0] ** 0.5
            for part, shape in zip(jnp.split(draws, cuts), shapes, strict=True)
        )
        self.biases = tuple(jnp.zeros(after) for _, after in shapes)

    def __call__(self, values: Float[Array, "*row input"]) -> Float[Array, "*row output"]:
        for weight, bias in zip(self.weights[:-1], self.biases[:-1], strict=True):
            values = jax.nn.relu(product(values, weight) + bias)
        return product(values, self.weights[-1]) + self.biases[-1]

    def to_onnx(self, graph: Graph, tensor: str) -> str:
        for weight, bias in zip(self.weights[:-1], self.biases[:-1], strict=True):
            tensor = graph.op("Relu", graph.op("Gemm", tensor, weight, bias))
        return graph.op("Gemm", tensor, self.weights[-1], self.biases[-1])

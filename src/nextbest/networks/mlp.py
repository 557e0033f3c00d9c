"""A plain network that can draw itself into an ONNX graph."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from nextbest.features.graph import Graph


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
            values = jax.nn.relu(values @ weight + bias)
        return values @ self.weights[-1] + self.biases[-1]

    def draw(self, graph: Graph, tensor: str) -> str:
        for weight, bias in zip(self.weights[:-1], self.biases[:-1], strict=True):
            tensor = graph.op("Relu", graph.op("Gemm", tensor, weight, bias))
        return graph.op("Gemm", tensor, self.weights[-1], self.biases[-1])

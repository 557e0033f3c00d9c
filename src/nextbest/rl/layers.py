"""What every network is made of: an embedding stem, a multilayer perceptron or a user's module.

The stem passes numbers through and embeds the codes of labels. Each part has its ONNX export.
"""

import pkgutil
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from itertools import accumulate, groupby, pairwise
from typing import Annotated, Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from pydantic import AfterValidator, BeforeValidator, PlainSerializer

from nextbest.errors import InputError
from nextbest.plugins import missing_extra, name_of
from nextbest.policy.features.blocks import Slot
from nextbest.policy.features.graph import OPSETS, Graph
from nextbest.rl.losses import group_lasso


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


# The lasso shrinks unused weights without end. Smaller ones are exported as 0, since their products
# can be subnormal numbers, on which some processors are very slow.
FAINTEST = 1e-18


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
        *hidden, last = (np.where(np.abs(each) < FAINTEST, 0, each) for each in self.weights)
        for weight, bias in zip(hidden, self.biases[:-1], strict=True):
            tensor = graph.op("Relu", graph.op("Gemm", tensor, weight, bias))
        return graph.op("Gemm", tensor, last, self.biases[-1])


Maker = Callable[..., Any]  # (inputs, outputs, key=key) -> a module that takes one row


def _imported(code: Any) -> Any:
    if not isinstance(code, str) or ":" not in code:
        return code
    try:
        return pkgutil.resolve_name(code)
    except (ImportError, AttributeError, ValueError):
        raise ValueError(
            'it cannot be imported. Give "module:name" on PYTHONPATH, or pass it from Python'
        ) from None


def _need_extra() -> None:
    if not find_spec("jax2onnx"):
        raise missing_extra("networks", "Exporting your own module")


def _exportable(maker: Maker) -> Maker:
    """Checked with the settings, so that no training is lost."""
    if isinstance(maker, eqx.Module):
        raise ValueError(
            "its sizes follow from the log, so give a class or a function that makes it from "
            "(inputs, outputs, key)"
        )
    _need_extra()
    return maker


# Settings that hold code. Files keep only its name, as "module:name".
Code = Annotated[Maker, BeforeValidator(_imported), PlainSerializer(name_of, when_used="json")]
OwnModule = Annotated[Code, AfterValidator(_exportable)]


class Own(eqx.Module):
    """Like MLP, a pytree of weights alone, which takes any number of rows and has `to_onnx`."""

    weights: Any
    rest: Any = eqx.field(static=True)
    inputs: int = eqx.field(static=True)
    outputs: int = eqx.field(static=True)

    def __init__(self, module: Any, inputs: int, outputs: int) -> None:
        module = eqx.nn.inference_mode(module)  # no random key reaches it, so dropout is off
        self.weights, self.rest = eqx.partition(module, eqx.is_inexact_array)
        self.inputs, self.outputs = inputs, outputs
        if any(map(eqx.is_array, jax.tree.leaves(self.rest))):
            raise InputError(
                f"The module {name_of(module)} holds an array of integers. Keep it as a tuple."
            )
        needed = f"It must turn a vector of {inputs} numbers into one of {outputs}."
        try:
            given = jax.eval_shape(lambda row: module(row), jnp.zeros(inputs))
        except (TypeError, ValueError) as error:
            raise InputError(f"The module {name_of(module)} fails: {error}. {needed}") from error
        if getattr(given, "size", None) != outputs:
            raise InputError(f"The module {name_of(module)} gives {given}. {needed}")

    def __call__(self, values: Float[Array, "*row input"]) -> Float[Array, "*row output"]:
        module = eqx.combine(self.weights, self.rest)
        rows = jax.vmap(module)(values.reshape(-1, self.inputs))
        return jnp.reshape(rows, (*values.shape[:-1], self.outputs))

    def to_onnx(self, graph: Graph, tensor: str) -> str:
        _need_extra()
        from jax2onnx import to_onnx as convert

        module = eqx.combine(jax.device_put(self.weights), self.rest)
        try:
            model = convert(jax.vmap(module), [("rows", self.inputs)], opset=OPSETS[""])
        except Exception as error:  # each of its converters fails in a way of its own
            raise InputError(
                f"The module {name_of(module)} cannot be exported: {error}. "
                "Build it from operations that jax2onnx supports."
            ) from error
        return graph.op("Reshape", graph.embed(model, tensor), graph.integers([-1, self.outputs]))


Body = MLP | Own


def make_body(sizes: Sequence[int], key: PRNGKeyArray, module: Maker | None = None) -> Body:
    """`MLP(sizes, key)`, or a user's module with the same input and output."""
    if module is None:
        return MLP(sizes, key)
    try:
        made = module(sizes[0], sizes[-1], key=key)
    except TypeError as error:
        raise InputError(
            f"The module {name_of(module)} cannot be made: {error}. "
            "Give a class or a function that takes (inputs, outputs, key)."
        ) from error
    return Own(made, sizes[0], sizes[-1])


EMBEDDING_WIDTH = 8
# On a log, tables are read at this many times their size, and so learn that much faster. At the
# rate of the other layers, those settle on one direction of a table before it has formed the rest.
EMBEDDING_RATE = 15.0
SHRINKAGE = 1.7  # a table must explain this many times what luck would, to be kept


class Span(NamedTuple):
    """Where a column's codes stand in the state. If pooled, as many weights follow them."""

    start: int
    stop: int
    pooled: bool
    rows: int  # as in Slot

    @property
    def rate(self) -> float:
        return EMBEDDING_RATE if self.rows else 1.0

    @property
    def end(self) -> int:
        return self.stop + self.pooled * (self.stop - self.start)


@jax.custom_vjp
def shrinking(table: Float[Array, "code embedding"], strength: float) -> Array:
    """The table itself, whose gradient gains that of a group lasso.

    A table could memorise a log. Its gradient from a batch is nearly all noise, which is the unit
    of the penalty, so the strength depends on neither the rewards nor the later layers.
    """
    return table


def _pulled(kept: tuple[Array, float], gradient: Array) -> tuple[Array, None]:
    table, strength = kept
    noise, size = jnp.linalg.norm(gradient, axis=0), jnp.linalg.norm(table, axis=0)
    return gradient + strength * noise * table / (size + 1e-12), None


shrinking.defvjp(lambda table, strength: (table, (table, strength)), _pulled)


class Stem(eqx.Module):
    tables: tuple[Float[Array, "code embedding"], ...]
    dense: int = eqx.field(static=True)
    columns: tuple[int, ...] = eqx.field(static=True)  # the one behind each dense slot
    spans: tuple[Span, ...] = eqx.field(static=True)

    def __init__(self, slots: Sequence[Slot]) -> None:
        names = [slot.column for slot in slots if not slot.ids]
        numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
        self.columns = tuple(numbers[name] for name in names)
        self.dense = start = len(names)
        spans = []
        for slot, run in groupby(slots[self.dense :]):
            spans.append(
                Span(start, start + len(list(run)) // (1 + slot.pooled), slot.pooled, slot.rows)
            )
            start = spans[-1].end
        self.spans = tuple(spans)
        # From zero, so that a label which is rarely seen stays close to "other".
        self.tables = tuple(jnp.zeros((slots[span.start].ids, EMBEDDING_WIDTH)) for span in spans)

    @property
    def width(self) -> int:
        return self.dense + sum(table.shape[1] for table in self.tables)

    def __call__(self, state: Float[Array, "*row slot"]) -> Float[Array, "*row width"]:
        if not self.tables:
            return state
        parts, coded = [state[..., : self.dense]], jax.lax.stop_gradient(state)
        for span, table in zip(self.spans, self.tables, strict=True):
            if span.rows:
                table = shrinking(
                    table, SHRINKAGE * (len(jnp.atleast_2d(state)) / span.rows) ** 0.5
                )
            vectors = span.rate * table[coded[..., span.start : span.stop].astype(jnp.int32)]
            if span.pooled:
                vectors *= coded[..., span.stop : span.end, None]
            parts.append(vectors.sum(axis=-2))
        return jnp.concatenate(parts, axis=-1)

    def lasso(self, weight: Float[Array, "input unit"]) -> Float[Array, ""]:
        """The group lasso of the layer that follows, by column. Embeddings shrink themselves."""
        if not self.dense:
            return jnp.zeros(())
        return group_lasso(jnp.square(weight[: self.dense]).sum(axis=1), self.columns)

    def to_onnx(self, graph: Graph, state: str) -> str:
        if not self.tables:
            return state
        parts = [graph.columns(state, 0, self.dense)] if self.dense else []
        for span, table in zip(self.spans, self.tables, strict=True):
            codes = graph.cast(graph.columns(state, span.start, span.stop), np.int64)
            vectors = graph.op("Gather", span.rate * table, codes)
            if span.pooled:
                weights = graph.columns(state, span.stop, span.end)
                vectors = graph.op(
                    "Mul", vectors, graph.op("Unsqueeze", weights, graph.integers([2]))
                )
            parts.append(graph.op("ReduceSum", vectors, graph.integers([1]), keepdims=0))
        return graph.join(parts)

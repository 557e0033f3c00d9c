"""Users' own Equinox modules and losses, in the places of the built-in ones."""

import pkgutil
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Annotated, Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray
from pydantic import AfterValidator, BeforeValidator, PlainSerializer

from nextbest.errors import InputError
from nextbest.extras import missing_extra
from nextbest.features.graph import OPSETS, Graph
from nextbest.networks.mlp import MLP
from nextbest.plugins import name_of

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

"""Building ONNX graphs, and running them.

Labels are hashed by an operator of ONNX Runtime, and the few of one request alike in Python.
"""

import os
from collections.abc import Mapping, Sequence
from copy import copy
from functools import lru_cache
from struct import unpack_from
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from numpy.typing import ArrayLike, DTypeLike, NDArray
from onnx import helper, numpy_helper

# ONNX Runtime reports its use to Microsoft unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import onnxruntime

ROWS = "rows"
OPSETS = {"": 21, "ai.onnx.ml": 4}
RUNTIME = "com.microsoft"  # ONNX Runtime's own operators, declared only where one is used
PACKED = "nextbest/packed/"

Shape = Sequence[int | str]
Feed = dict[str, NDArray[Any]]
Outputs = Mapping[str, tuple[str, Shape]]  # for each name, its float tensor and shape

HALF = 2**16  # a graph's outputs are floats, which hold a hash only in two halves
WORD = 2**32 - 1
FEW_TEXTS, FEW_LETTERS = 8, 120  # up to here, Python is quicker than starting the runtime


class Graph:
    """An ONNX graph that is being built. Tensors are known by their names."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._packed: list[onnx.ValueInfoProto] = []
        self._names = 0
        self.axis = ROWS  # what inputs call their rows; items do not number as many as states

    def fresh(self) -> str:
        self._names += 1
        return f"nextbest/{self._names}"

    def input(self, name: str, dtype: DTypeLike, shape: Shape = (ROWS,)) -> str:
        self._inputs.append(_described(name, dtype, (self.axis, *shape[1:])))
        return name

    def pack(self, tensor: str, name: str, dtype: DTypeLike, shape: Shape) -> str:
        """Mark a tensor as one that a `Session` takes in place of the columns behind it."""
        self.nodes.append(helper.make_node("Identity", [tensor], [PACKED + name]))
        self._packed.append(_described(PACKED + name, dtype, (self.axis, *shape[1:])))
        return PACKED + name

    def constant(self, values: ArrayLike, dtype: DTypeLike = np.float32) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(values, dtype), self.fresh()))
        return self.constants[-1].name

    def integers(self, values: ArrayLike) -> str:
        return self.constant(values, np.int64)

    def op(self, kind: str, *inputs: str | ArrayLike, domain: str = "", **attributes: Any) -> str:
        """Add a node with one output. An input that is not a name is a float constant."""
        return self.ops(1, kind, *inputs, domain=domain, **attributes)[0]

    def ops(
        self, count: int, kind: str, *inputs: str | ArrayLike, domain: str = "", **attributes: Any
    ) -> list[str]:
        names = [given if isinstance(given, str) else self.constant(given) for given in inputs]
        outputs = [self.fresh() for _ in range(count)]
        self.nodes.append(helper.make_node(kind, names, outputs, domain=domain, **attributes))
        return outputs

    def cast(self, tensor: str, dtype: DTypeLike) -> str:
        return self.op("Cast", tensor, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def join(self, tensors: Sequence[str]) -> str:
        return tensors[0] if len(tensors) == 1 else self.op("Concat", *tensors, axis=1)

    def stack(self, vectors: Sequence[str]) -> str:
        axis = self.integers([1])
        return self.join([self.op("Unsqueeze", vector, axis) for vector in vectors])

    def columns(self, tensor: str, start: int, stop: int) -> str:
        return self.op("Slice", tensor, *(self.integers([at]) for at in (start, stop, 1)))

    def zeros(self, like: str, width: int) -> str:
        """A float matrix with as many rows as `like`."""
        rows = self.op("Shape", like, end=1)
        return self.op("ConstantOfShape", self.op("Concat", rows, self.integers([width]), axis=0))

    def embed(self, model: onnx.ModelProto, tensor: str) -> str:
        """Another model's first output, with `tensor` as its input. Its opset is that of OPSETS."""
        flat = onnx.inliner.inline_local_functions(model)
        part = onnx.compose.add_prefix(flat, self.fresh() + "/").graph
        self.nodes += [helper.make_node("Identity", [tensor], [part.input[0].name]), *part.node]
        self.constants += part.initializer
        return str(part.output[0].name)

    def model(self, outputs: Outputs) -> bytes:
        """Serialise the graph with these outputs."""
        taken = {given.name for given in self._inputs}
        nodes, described = list(self.nodes), []
        for name, (tensor, shape) in outputs.items():
            name = f"nextbest/{name}" if name in taken else name  # a column may be called "scores"
            nodes.append(helper.make_node("Identity", [tensor], [name]))
            described.append(_described(name, np.float32, shape))
        graph = helper.make_graph(
            nodes, "nextbest", self._inputs, described, self.constants, value_info=self._packed
        )
        versions = OPSETS | {node.domain: 1 for node in nodes if node.domain == RUNTIME}
        opsets = [helper.make_opsetid(domain, version) for domain, version in versions.items()]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        model.producer_name = "nextbest"
        return bytes(model.SerializeToString())


def _described(name: str, dtype: DTypeLike, shape: Shape) -> onnx.ValueInfoProto:
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, kind, list(shape))


class Session:
    """Runs a graph from its packed tensors on. Hundreds of separate inputs would be slow."""

    def __init__(self, model: bytes) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # callers spread chunks of rows over the cores
        options.log_severity_level = 3
        self._session = onnxruntime.InferenceSession(
            _from_packed(model), options, providers=["CPUExecutionProvider"]
        )
        self._stored = [output.name for output in self._session.get_outputs()]
        self.outputs = [name.removeprefix("nextbest/") for name in self._stored]

    def only(self, name: str) -> "Session":
        """Return a session of the same model that fetches only this output."""
        other = copy(self)
        other._stored, other.outputs = [self._stored[self.outputs.index(name)]], [name]
        return other

    def run(self, feed: Feed) -> Feed:
        return dict(zip(self.outputs, self._session.run(self._stored, feed), strict=True))


def _from_packed(content: bytes) -> bytes:
    """Cut a model's graph at its packed tensors, which become its inputs.

    onnx.utils.Extractor needs the type of every tensor, which ONNX Runtime's operators lack.
    """
    model = onnx.load_model_from_string(content)
    graph = model.graph
    if any(constant.external_data for constant in graph.initializer):
        raise ValueError("it refers to other files")
    packed = [tensor for tensor in graph.value_info if tensor.name.startswith(PACKED)]
    given = {tensor.name for tensor in packed}
    needed, kept = {output.name for output in graph.output}, []
    for node in reversed(graph.node):
        if needed.intersection(node.output) - given:
            kept.append(node)
            needed.update(node.input)
    cut = helper.make_graph(
        kept[::-1],
        graph.name,
        [*packed, *(tensor for tensor in graph.input if tensor.name in needed)],
        graph.output,
        [constant for constant in graph.initializer if constant.name in needed],
    )
    graph.CopyFrom(cut)
    return bytes(model.SerializeToString())


def hashes_to_onnx(graph: Graph, texts: str, salt: int = 0) -> str:
    """MurmurHash3 of each text's UTF-8, as an unsigned 32-bit number. The salt is its seed."""
    hashed = graph.op("MurmurHash3", texts, domain=RUNTIME, seed=salt, positive=1)
    return graph.cast(hashed, np.int64)


def hashes(texts: Sequence[str], salt: int = 0) -> list[int]:
    if len(texts) <= FEW_TEXTS and sum(map(len, texts)) <= FEW_LETTERS:
        return [_murmur3(text.encode(errors="replace"), salt) for text in texts]
    halves = _session(salt).run({"texts": np.array(texts, object)})["halves"]
    return list((halves.astype(np.int64) @ (HALF, 1)).tolist())


def buckets(texts: Sequence[str], count: int) -> NDArray[np.int64]:
    return np.array(hashes(texts), np.int64) % count


def _murmur3(content: bytes, state: int) -> int:
    """Appleby's MurmurHash3 x86_32, which the operator computes."""
    size = len(content)
    for place, word in enumerate(unpack_from(f"<{(size + 3) // 4}I", content + b"\0\0\0")):
        word = word * 0xCC9E2D51 & WORD
        state ^= (word << 15 | word >> 17) * 0x1B873593 & WORD
        if place < size // 4:  # a last word that is not full gets no more
            state = (state << 13 | state >> 19) * 5 + 0xE6546B64 & WORD
    state ^= size
    state = (state ^ state >> 16) * 0x85EBCA6B & WORD
    state = (state ^ state >> 13) * 0xC2B2AE35 & WORD
    return state ^ state >> 16


@lru_cache(maxsize=4096)
def _session(salt: int) -> Session:
    graph = Graph()
    hashed = hashes_to_onnx(graph, graph.input("texts", object), salt)
    halves = graph.stack([graph.op(kind, hashed, graph.integers(HALF)) for kind in ("Div", "Mod")])
    return Session(graph.model({"halves": (graph.cast(halves, np.float32), [ROWS, 2])}))

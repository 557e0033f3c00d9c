"""Labels are hashed by one operator of ONNX Runtime, inside the graph and outside it alike."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from nextbest.features.graph import ROWS, RUNTIME, Graph, Session

HALF = 2**16  # a graph's outputs are floats, which hold a hash only in two halves


def hashes_to_onnx(graph: Graph, texts: str, salt: int = 0) -> str:
    """MurmurHash3 of each text's UTF-8, as an unsigned 32-bit number. The salt is its seed."""
    hashed = graph.op("MurmurHash3", texts, domain=RUNTIME, seed=salt, positive=1)
    return graph.cast(hashed, np.int64)


def hashes(texts: Sequence[str], salt: int = 0) -> NDArray[np.int64]:
    halves = _session(salt).run({"texts": np.array(texts, object)})["halves"]
    return np.asarray(halves.astype(np.int64) @ (HALF, 1))


def buckets(texts: Sequence[str], count: int) -> NDArray[np.int64]:
    return hashes(texts) % count


@lru_cache(maxsize=4096)
def _session(salt: int) -> Session:
    graph = Graph()
    hashed = hashes_to_onnx(graph, graph.input("texts", object), salt)
    halves = graph.stack([graph.op(kind, hashed, graph.integers(HALF)) for kind in ("Div", "Mod")])
    return Session(graph.model({"halves": (graph.cast(halves, np.float32), [ROWS, 2])}))

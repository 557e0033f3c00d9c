"""Ids are hashed by one operator of ONNX Runtime, inside the graph and outside it alike."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from nextbest.features.graph import ROWS, RUNTIME, Graph, Session


def buckets_to_onnx(graph: Graph, texts: str, count: str) -> str:
    """MurmurHash3 of each text's UTF-8, as an unsigned 32-bit number, modulo `count`."""
    hashed = graph.op("MurmurHash3", texts, domain=RUNTIME, seed=0, positive=1)
    return graph.op("Mod", graph.cast(hashed, np.int64), count)


def buckets(texts: Sequence[str], count: int) -> NDArray[np.int64]:
    feed = {"texts": np.array(texts, object), "count": np.array([count])}
    return _session().run(feed)["buckets"].astype(np.int64)


@cache
def _session() -> Session:
    graph = Graph()
    texts = graph.input("texts", object)
    graph.axis = "one"
    drawn = buckets_to_onnx(graph, texts, graph.input("count", np.int64))
    return Session(graph.model({"buckets": (graph.cast(drawn, np.float32), [ROWS])}))

"""Labels are hashed by an operator of ONNX Runtime, and those of one request alike in Python."""

from collections.abc import Sequence
from functools import lru_cache
from struct import unpack_from

import numpy as np
from numpy.typing import NDArray

from nextbest.features.graph import ROWS, RUNTIME, Graph, Session

HALF = 2**16  # a graph's outputs are floats, which hold a hash only in two halves
WORD = 2**32 - 1
FEW_TEXTS, FEW_LETTERS = 8, 120  # up to here, Python is quicker than starting the runtime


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

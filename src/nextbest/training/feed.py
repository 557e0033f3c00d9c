"""Hands the compiled loop one block of transitions at a time, however large the log is."""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import polars as pl

from nextbest.progress import advance
from nextbest.scratch import Scratch
from nextbest.tables.layout import LEARNED, WEIGHT
from nextbest.training.dataset import Dataset
from nextbest.training.transitions import Block

ALIGNMENT = 64  # bytes


class Loaded(NamedTuple):
    block: Block  # on the device, and padded so that the loop compiles once
    size: int


class BlockFeed:
    """Encodes the log once. One block stays in memory; several wait on disk, and take turns."""

    def __init__(self, data: Dataset, steps: int, seed: int) -> None:
        self._seed, self._scratch = seed, Scratch()
        self._shards: list[Block | Path] = []
        self.sizes: list[int] = []
        self._states, self._items = 0, None
        weight = data.log.parts.select(_mean_weight()).to_numpy().mean() or 1
        for block in data.blocks(steps):
            advance("Encoding", sum(self.sizes), data.log.size.transitions)
            order = np.random.default_rng([seed, len(self.sizes)]).permutation(block.size)
            if self._items is None:
                self._items = jax.device_put(block.items)  # the same in every block
            block = data.problem.scaled(block).select(order)._replace(items=None)
            block.done["weight"] = block.done["weight"] / weight
            block = jax.tree.map(_single_precision, block)
            self._layout = jax.tree.structure(block)
            self.sizes.append(block.size)
            self._states = max(self._states, len(block.seen["state"]))
            whole = block.size == data.log.size.transitions
            self._shards.append(block if whole else self._stored(block))
        self._loader = ThreadPoolExecutor(1)
        self._loading: dict[int, Future[Loaded]] = {}

    def shard_at(self, turn: int) -> int:
        """Each pass visits every shard once, in an order that a resumed run repeats."""
        epoch, place = divmod(turn, len(self.sizes))
        return int(np.random.default_rng([self._seed, epoch]).permutation(len(self.sizes))[place])

    def at(self, turn: int) -> Loaded:
        """The block for this turn. The next one loads meanwhile."""
        now, then = self.shard_at(turn), self.shard_at(turn + 1)
        self._loading = {
            shard: self._loading.get(shard) or self._loader.submit(self.load, shard)
            for shard in dict.fromkeys((now, then))
        }
        return self._loading[now].result()

    def load(self, shard: int) -> Loaded:
        block = self._shards[shard]
        if isinstance(block, Path):
            leaves = [np.load(path, mmap_mode="r") for path in sorted(block.iterdir())]
            block = jax.tree.unflatten(self._layout, leaves)
        assert isinstance(block, Block)
        padded = jax.tree.map(lambda rows: _padded(rows, _rounded_up(self._states)), block)
        on_device = jax.device_put(padded, may_alias=True)
        return Loaded(on_device._replace(items=self._items), block.size)

    def _stored(self, block: Block) -> Path:
        folder = self._scratch.file()
        folder.mkdir()
        for index, leaf in enumerate(jax.tree.leaves(block)):
            np.save(folder / f"{index:03}.npy", leaf)
        return folder


def _mean_weight() -> pl.Expr:
    return pl.col(WEIGHT).filter(LEARNED).mean().fill_null(1)


def _single_precision(rows: np.ndarray) -> np.ndarray:
    return rows.astype(
        {"f": np.float32, "i": np.int32}.get(rows.dtype.kind, rows.dtype), copy=False
    )


def _rounded_up(rows: int) -> int:
    """To one of few sizes, so that logs of about one size share a compiled loop."""
    unit = max(1024, 1 << max(rows.bit_length() - 2, 0))
    return -(-rows // unit) * unit


def _padded(rows: np.ndarray, length: int) -> np.ndarray:
    """Aligned as JAX needs it to take the array without a further copy."""
    size = length * rows[:1].nbytes
    memory = np.zeros(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    padded = memory[start : start + size].view(rows.dtype).reshape(length, *rows.shape[1:])
    padded[: len(rows)] = rows
    return padded

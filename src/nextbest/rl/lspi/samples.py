"""Transitions as LSPI takes them: checked, and cut into chunks that fit in memory.

Chunks run on threads, since SciPy's and NumPy's kernels release the interpreter's lock.
"""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from decimal import Decimal
from numbers import Integral
from typing import Any, Self, TypeVar

import numpy as np
import polars as pl

from nextbest.arrays import Flags, Floats, Indices
from nextbest.data import layout
from nextbest.data.actions.choices import Choices, availability
from nextbest.data.log import Log
from nextbest.errors import InputError, TrainingError
from nextbest.parallel import INLINE, cores, stream

BYTES_PER_ENTRY = 48  # of A: a value and an index, in the few copies that a sum or a solve holds
BYTES_PER_WEIGHT = 1000  # mostly the vectors that an iterative solve keeps


def machine_bytes() -> int:
    if sys.platform == "win32":  # has no sysconf
        return 8 * 10**9
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def check_room(needed: int, what: str, way_out: str) -> None:
    if needed > machine_bytes() // 2:
        raise InputError(
            f"{what} would take {figure(-(-needed // 10**9))} GB, which is more than half of this "
            f"machine's {machine_bytes() / 1e9:,.0f} GB. {way_out}"
        )


def figure(count: int) -> str:
    """A grid over many columns has more cells than a float can count."""
    return f"{count:,}" if count < 10**15 else f"{Decimal(count):.1e}"


def whole(name: str, value: Any, least: int = 1) -> int:
    if not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} is {value!r}, but must be a whole number of at least {least}.")
    return int(value)


def numbers(name: str, values: Any) -> Floats:
    try:
        array = np.asarray(values, np.float64)
    except (TypeError, ValueError):
        raise InputError(f"{name} must be numbers, equally many in each row.") from None
    if not np.isfinite(array).all():
        raise InputError(f"{name} holds {array[~np.isfinite(array)][0]}. Give finite numbers.")
    return array


States = Any  # an array or a Polars frame, with one row for each state


class Samples:
    """Transitions to learn from, a row each. A single number stands for every row.

    Args:
        state: What the basis takes.
        action: The action's number, from 0.
        reward: What it earned.
        discount: Gamma, or 0 after a true ending, or gamma^k after k steps.
        next_state: The state that followed.
        weight: How much the row counts.
        available: A flag for each action, in `state`.
        next_available: The same in `next_state`.

    Example:
        >>> len(samples[:3])
        3
    """

    def __init__(
        self,
        state: Any,
        action: Any,
        reward: Any,
        discount: Any,
        next_state: Any,
        *,
        weight: Any = 1.0,
        available: Any = None,
        next_available: Any = None,
    ) -> None:
        self.state: States = as_states(state)
        rows = len(self.state)
        self.next_state: States = _as_long("next_state", as_states(next_state), rows)
        taken = _column("action", action, rows, 0, 2**31)
        _check_rows("action", taken, taken % 1 == 0, "a whole number")
        self.action: Indices = taken.astype(np.intp)
        self.reward: Floats = _column("reward", reward, rows, -np.inf, np.inf)
        self.discount: Floats = _column("discount", discount, rows, 0, 1)
        self.weight: Floats = _column("weight", weight, rows, 0, np.inf)
        self.available: Flags | None = _mask("available", available, rows)
        self.next_available: Flags | None = _mask("next_available", next_available, rows)

    @classmethod
    def from_log(cls, log: Log, gamma: float) -> Self:
        """Take the transitions of a `log`, with the discount `gamma`.

        States are Polars frames of the features. Actions are numbered in sorted order.
        """
        if not isinstance(log.actions, Choices):
            raise InputError(f"LSPI chooses among a few actions, and not {log.actions.kind}.")
        needed = 24 * log.size.rows * (len(log.features) + 10)
        check_room(needed, f"{log.size.rows:,} rows", "Use nextbest.train, which reads in blocks.")
        rows = log.sample(log.size.rows)
        here = np.flatnonzero(rows[layout.LEARNED])
        taken, going = rows[here], ~rows[layout.TERMINAL].to_numpy()[here]
        states = rows[list(log.features)] if log.features else np.zeros(len(rows))
        available = availability(rows[layout.AVAILABLE], len(log.actions.labels))
        return cls(
            states[here],
            taken[layout.ACTION],
            taken[layout.REWARD],
            gamma * going,
            states[here + going],
            weight=taken[layout.WEIGHT],
            available=available[here],
            next_available=available[here + going],
        )

    def __len__(self) -> int:
        return len(self.action)

    def __getitem__(self, rows: Any) -> Self:
        """The samples that a slice, a mask or a list of row numbers picks."""
        if not isinstance(rows, slice):
            rows = np.atleast_1d(rows)
            rows = np.arange(len(self))[rows] if rows.dtype == bool else rows.astype(np.intp)
        return self._changed(**{name: _picked(each, rows) for name, each in vars(self).items()})

    def slices(self, rows: int) -> Iterator[Self]:
        """The samples in order, this many at a time."""
        return (self[start : start + rows] for start in range(0, len(self), rows))

    def _changed(self, **fields: Any) -> Self:
        other = copy(self)
        vars(other).update(fields)
        return other


def _picked(values: Any, rows: Any) -> Any:
    if isinstance(values, np.ndarray) and values.ndim > 1 and not isinstance(rows, slice):
        return values.take(rows, axis=0)  # several times as fast as indexing
    return None if values is None else values[rows]


def as_states(states: Any) -> States:
    return states if isinstance(states, pl.DataFrame) else np.atleast_1d(states)


def check_actions(samples: Samples, actions: int) -> None:
    if not isinstance(samples, Samples):
        raise InputError("LSPI takes Samples. Make them from arrays, or with Samples.from_log.")
    wanted = f"below {actions}, the number of actions"
    _check_rows("action", samples.action, samples.action < actions, wanted)
    for name in ("available", "next_available"):
        if (mask := getattr(samples, name)) is not None and mask.shape[1] != actions:
            raise InputError(f"{name} has {mask.shape[1]} columns. Give one for each of {actions}.")


def _as_long(name: str, values: Any, rows: int) -> Any:
    if len(values) != rows:
        raise InputError(f"{name} has {len(values):,} rows, but state has {rows:,}. Give as many.")
    return values


def _column(name: str, values: Any, rows: int, low: float, high: float) -> Floats:
    try:
        array = np.asarray(values, np.float64)
    except (TypeError, ValueError):
        array = None
    if array is None or array.ndim > 1:
        raise InputError(f"{name} must be one number for each sample.")
    column = np.broadcast_to(_as_long(name, array, rows) if array.ndim else array, rows)
    _check_rows(name, column, np.isfinite(column), "a finite number")
    _check_rows(name, column, column >= low, f"at least {low}")
    _check_rows(name, column, column <= high, f"at most {high}")
    return column


def _mask(name: str, values: Any, rows: int) -> Flags | None:
    if values is None:
        return None
    mask = np.asarray(values)
    if mask.ndim != 2 or (mask.dtype != bool and not np.isin(mask, (0, 1)).all()):
        raise InputError(f"{name} must be true or false, for each sample and each action.")
    return np.asarray(_as_long(name, mask, rows), bool)


def _check_rows(name: str, values: Any, right: Flags, wanted: str) -> None:
    if not right.all():
        row = right.argmin()
        raise InputError(f"{name}[{row}] is {values[row]:g}, but must be {wanted}.")


R = TypeVar("R")


@dataclass(frozen=True)
class Workers:
    executor: Executor
    count: int

    def map(self, task: Callable[[Any], R], chunks: Iterable[Any]) -> Iterator[R]:
        """Results in order, so that their sum does not depend on who finished first."""
        spare = self.executor is not INLINE  # queued, so that no worker waits for the sum
        done = 0
        try:
            for result in stream(self.executor, task, chunks, self.count + spare):
                done += 1
                yield result
        except InputError:
            raise
        except Exception as error:
            raise TrainingError(
                f"A worker failed on chunk {done + 1} of the samples: {error!r}. Nothing was "
                "fitted. Check the basis on a few states; if memory ran out, use fewer workers."
            ) from error


@contextmanager
def worker_pool(
    executor: Executor | None, workers: int | None, tasks: int | None = None
) -> Iterator[Workers]:
    """A caller's executor is left open. Our own threads have ended when the block does."""
    if workers is None:
        workers = getattr(executor, "width", None) or cores()
    workers = whole("workers", workers)
    if executor is not None or 1 in (workers, tasks):
        yield Workers(executor or INLINE, workers)
        return
    pool = ThreadPoolExecutor(workers, thread_name_prefix="lstdq")
    try:
        yield Workers(pool, workers)
    finally:
        pool.shutdown(cancel_futures=True)

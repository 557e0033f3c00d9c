"""A forked process inherits its parent's random state, but not Polars' threads."""

import os
from functools import cache
from threading import Thread

import numpy as np
import polars as pl

from nextbest.errors import InputError

PROBE_SECONDS = 5  # a query of two rows that takes longer is waiting for threads that are gone
_IMPORTED_IN = os.getpid()


class Draws:
    """A random generator that starts afresh in a forked process."""

    def __init__(self, generator: np.random.Generator) -> None:
        self._generator, self._process = generator, os.getpid()

    @property
    def generator(self) -> np.random.Generator:
        if self._process != os.getpid():
            self._generator, self._process = np.random.default_rng(), os.getpid()
        return self._generator


def check_polars_runs() -> None:
    """Refuse what would hang."""
    if os.getpid() != _IMPORTED_IN and not _polars_answers(os.getpid()):
        raise InputError(
            "This process was forked from one that had used Polars, which cannot work in both. "
            'Start processes with multiprocessing\'s "spawn", or load the policy after the fork.'
        )


@cache
def _polars_answers(process: int) -> bool:
    query = pl.LazyFrame({"a": [1, 2]}).group_by("a").len()
    probe = Thread(target=lambda: query.collect(engine="streaming"), daemon=True)
    probe.start()
    probe.join(PROBE_SECONDS)
    return not probe.is_alive()

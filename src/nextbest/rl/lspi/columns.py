"""What the slots of an encoded state hold, and the bases that suit them."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from nextbest.arrays import Floats, Indices
from nextbest.data.privacy import rounded_states
from nextbest.errors import InputError
from nextbest.policy.features.blocks import Date
from nextbest.policy.features.encoder import Encoder
from nextbest.policy.features.labels import Labels
from nextbest.rl.lspi.basis import Basis, Joined, Lookup, OneHot
from nextbest.rl.lspi.numbers import Polynomial, Products, Radial, Ramp, Tiles
from nextbest.rl.lspi.samples import States

BasisKind = Literal["auto", "one-hot", "polynomial", "radial", "tiles"]

FEW_VALUES = 64  # a number with no more than these may be a label
MOST_VALUES = 1024  # and with up to these, if each is seen often
OFTEN = 50
CENTRES = {1: 12, 2: 7, 3: 4}  # for each column, by the number of columns
MOST_CELL_NUMBERS = 8


class StateColumns:
    """The slots by kind, from a sample of states. Pooled lists also have dense slots."""

    def __init__(self, states: Floats, encoder: Encoder) -> None:
        self.encoder, self.dense = encoder, encoder.dense
        self.codes = [at for at, slot in enumerate(encoder.slots) if slot.ids and not slot.pooled]
        self.plain = range(self.dense + len(self.codes))
        self.values = [len(np.unique(column)) for column in states.T[: self.dense]]
        # Bases are stored with the policy, so their bounds and borders come from rounded values.
        self.states = np.hstack([rounded_states(states[:, : self.dense]), states[:, self.dense :]])
        self.numbers = [at for at, count in enumerate(self.values) if count > 2]
        self.flags = [at for at, count in enumerate(self.values) if count == 2]

    def lookup(self) -> Lookup:
        if (most := max(self.values, default=0)) > MOST_VALUES:
            name = self.encoder.slots[self.values.index(most)].column
            raise InputError(
                f'[learner] basis = "one-hot" needs states that repeat, but "{name}" has {most:,} '
                f'different numbers, and the limit is {MOST_VALUES:,}. Use "tiles" or "auto", or '
                "pass --categorical if the numbers are labels."
            )
        return Lookup(self.states[:, self.plain], np.isin(self.plain, self.codes))

    def are_labels(self) -> bool:
        """Whether states repeat enough for each to have its own weights."""
        rows = len(self.states)
        if any(isinstance(block, Date) for block in self.encoder.blocks):
            return False  # a day repeats in a log, but tomorrow is a new one
        if max(self.values, default=0) > min(max(FEW_VALUES, rows // OFTEN), MOST_VALUES):
            return False
        visits = np.bincount(self.lookup().cells(self.states[:, self.plain]))
        # The share of rows whose state is seen once tells how often a new row's will be unknown.
        once = np.count_nonzero(visits == 1)
        if self.numbers:
            return bool(once <= max(rows / 20, 10))
        return bool(once <= max(rows / 5, FEW_VALUES))

    def bounds(self, tail: float = 0) -> tuple[Floats, Floats]:
        states = self.states[:, self.numbers].astype(np.float64)
        low, high = np.quantile(states, [tail, 1 - tail], axis=0)
        alike = low == high
        return np.where(alike, states.min(axis=0), low), np.where(alike, states.max(axis=0), high)

    def named(self, kind: BasisKind, degree: int, resolution: int | None, tilings: int) -> Joined:
        """That basis for the numbers, beside a weight for each flag and each label."""
        parts: list[tuple[Basis, Sequence[int]]] = []
        if self.numbers and kind == "polynomial":
            parts.append((Polynomial(*self.bounds(), degree), self.numbers))
        elif self.numbers and kind == "radial":
            count = resolution or CENTRES.get(len(self.numbers), 3)
            parts.append((Radial(*self.bounds(0.025), count), self.numbers))
        elif self.numbers:
            parts.append((Tiles(*self.bounds(0.01), resolution or 6, tilings), self.numbers))
        flags = self.states[:, self.flags]
        spans = zip(self.flags, flags.min(axis=0).tolist(), flags.max(axis=0).tolist(), strict=True)
        ramps = [Ramp(at, low, high, low, 1 / (high - low)) for at, low, high in spans]
        if terms := [()] * (not parts) + [(at,) for at in range(len(ramps))]:
            parts.append((Products(len(self.plain), ramps, terms), self.plain))
        parts += [(Lookup(self.states[:, [at]], np.array([True])), [at]) for at in self.codes]
        return Joined(parts)


class Cells(OneHot):
    """One feature for each combination of labels, seen or not, and of coarse bins of the rest."""

    def __init__(self, columns: StateColumns) -> None:
        encoder = columns.encoder
        counts = {
            each.column: len(each.labels) + 1
            for block in encoder.blocks
            if isinstance(block, Labels)
            for each in block.vocabularies
        }
        slots = np.array([slot.column for slot in encoder.slots])
        # A column's one-hot slots, numbered and summed, give its code. So does a slot of codes.
        owned = slots[:, None] == np.array(list(counts), str)
        self._to_codes = (owned * owned.cumsum(axis=0)).astype(np.float32)
        self.exact = bool(owned.any(axis=1).all())
        varying = (at for at in columns.numbers + columns.flags if not owned[at].any())
        self._binned = list(varying)[:MOST_CELL_NUMBERS]
        self._bins = int(np.clip(round(100 ** (1 / max(len(self._binned), 1))), 2, 8))
        self._low, high = np.quantile(columns.states[:, self._binned], [0.01, 0.99], axis=0)
        self._scale = self._bins / np.where(high > self._low, high - self._low, 1)
        super().__init__(*counts.values(), *[self._bins] * len(self._binned), 1)

    def cells(self, states: States) -> Indices:
        bins = np.floor((states[:, self._binned] - self._low) * self._scale).clip(0, self._bins - 1)
        return super().cells(np.hstack([states @ self._to_codes, bins, np.zeros((len(states), 1))]))

"""Weights by column, in the user's terms."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nextbest.arrays import Floats
from nextbest.features.encoder import Encoder
from nextbest.features.labels import Labels
from nextbest.features.numbers import Numbers
from nextbest.learners.lspi.basis import Basis, Joined
from nextbest.learners.lspi.labels import Lookup
from nextbest.learners.lspi.numbers import Products, Radial, Ramp, Tiles
from nextbest.logs.privacy import rounded

MOST_FEATURES, MOST_ACTIONS = 100, 20
TINY = 1e-6  # float32 holds a standardised number no closer than this


def by_column(
    basis: Joined, weights: Floats, encoder: Encoder, actions: Sequence[Any]
) -> dict[str, dict[str, float]]:
    """The features with the largest weights, in the basis's order. A NaN weight is left out."""
    shown, words = weights[:MOST_ACTIONS], _Words(encoder)
    sizes = np.nan_to_num(np.abs(shown), nan=-1).max(axis=0)
    shown = np.where(np.abs(shown) < 1e-7 * sizes.max(), 0, shown)  # rounding, and damping
    largest = np.sort(np.argsort(-sizes, kind="stable")[:MOST_FEATURES])
    starts = np.cumsum([0, *(part.size for part, _ in basis.parts)])
    table: dict[str, dict[str, float]] = {}
    for feature in largest[sizes[largest] >= 0].tolist():
        owner = np.searchsorted(starts, feature, side="right") - 1
        part, slots = basis.parts[owner]
        name = words.feature(part, slots, feature - starts[owner])
        pairs = zip(actions, shown[:, feature].tolist(), strict=False)
        row = {str(action): float(f"{w:.6g}") for action, w in pairs if not math.isnan(w)}
        table[f"{name} ({feature})" if name in table else name] = row
    return table


class _Words:
    def __init__(self, encoder: Encoder) -> None:
        self.slots, blocks = encoder.slots, encoder.blocks
        self.scalings = {s.column: s for b in blocks if isinstance(b, Numbers) for s in b.scalings}
        self.labels = {
            each.column: each.names
            for block in blocks
            if isinstance(block, Labels)
            for each in block.vocabularies
        }

    def feature(self, basis: Basis, slots: Sequence[int], index: int) -> str:
        if isinstance(basis, Products):
            ramps = [basis.ramps[at] for at in basis.terms[index]]
            return " * ".join(self.ramp(slots[r.column], r) for r in ramps) or "constant"
        if isinstance(basis, Radial):
            return f"near {self.state(slots, basis.centres[index - 1])}" if index else "constant"
        if isinstance(basis, Tiles):
            return f"tile at {self.state(slots, basis.centre(index))}"
        assert isinstance(basis, Lookup)
        return (self.state(slots, basis.states[index - 1]) or "constant") if index else "other"

    def ramp(self, at: int, ramp: Ramp) -> str:
        name = self.slots[at].name
        if ramp.bends:
            side = "above" if ramp.centre == ramp.low else "below"
            return f"{name} {side} {self.number(at, ramp.centre)}"
        return name

    def state(self, slots: Sequence[int], values: Floats) -> str:
        phrases = (self.phrase(at, value) for at, value in zip(slots, values, strict=True))
        return ", ".join(filter(None, phrases))

    def phrase(self, at: int, value: float) -> str:
        slot = self.slots[at]
        if slot.ids:
            return f"{slot.name} = {('other', *self.labels[slot.column])[int(value)] or 'missing'}"
        if slot.name in self.scalings:
            return f"{slot.name} = {self.number(at, value)}" * bool(self.scalings[slot.name].factor)
        return "" if value == 0 else slot.name if value == 1 else f"{slot.name} = {value:.3g}"

    def number(self, at: int, value: float) -> str:
        """In the column's own units."""
        if (scaling := self.scalings.get(self.slots[at].name)) and scaling.factor:
            z = math.sinh(value / scaling.stretch + scaling.shift) if scaling.skewed else value
            digits = -math.ceil(math.log10(TINY * (1 + abs(z)) / scaling.factor))
            value = round(scaling.centre + z / scaling.factor, digits) + 0.0
            value = float(rounded(value, max(1, abs(z)) / scaling.factor))
        return f"{value:.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.4g}"

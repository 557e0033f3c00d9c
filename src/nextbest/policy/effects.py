"""What each action, or each amount, would bring in a row. No decision depends on this model.

For labels, its graph gives [row, action] `values`, `errors` and `untried`. The errors of two
actions are independent. For an amount it gives the `curve` of the reward from `low` to `high`.
"""

import zlib
from base64 import b64decode, b64encode
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import polars as pl

from nextbest.data.actions.choices import Choices
from nextbest.data.spellings import label_of
from nextbest.errors import InputError
from nextbest.policy.features.encoder import Encoder, run_rows
from nextbest.policy.features.graph import Graph, Outputs, Session
from nextbest.settings import Settings
from nextbest.significance import USUAL_ERRORS

OVERHANG = 0.075  # of a row's range of amounts; the log had a few that far beyond each end
AddedColumns = Callable[[pl.DataFrame], pl.DataFrame]  # from typed rows, to columns of an answer


class EffectModel(Settings):
    graph: str  # ONNX, deflated and in base64
    commonest: int = 0  # the place of the action that the log took most

    @classmethod
    def of(
        cls, encoder: Encoder, to_onnx: Callable[[Graph, str], Outputs], commonest: int
    ) -> "EffectModel":
        graph = Graph()
        model = graph.model(to_onnx(graph, encoder.to_onnx(graph)))
        return cls(graph=b64encode(zlib.compress(model)).decode(), commonest=commonest)

    @property
    def _session(self) -> Session:
        return Session(zlib.decompress(b64decode(self.graph)))

    def effects(self, encoder: Encoder, choices: Choices, over: Any) -> AddedColumns:
        """Each action's effect over that one, or else over the log's commonest."""
        base, session = self.commonest, self._session
        if over is not None:
            served = choices.text_of(choices.as_served(over, "--over"))
            base = list(map(label_of, choices.labels)).index(served)

        def columns(rows: pl.DataFrame) -> pl.DataFrame:
            outputs, found = run_rows(session, encoder.pack, rows), dict[str, Any]()
            values, errors, untried = (outputs[name].T for name in ("values", "errors", "untried"))
            for at, label in enumerate(choices.labels):
                name, effect = f"effect.{label_of(label)}", values[at] - values[base]
                half = USUAL_ERRORS * np.hypot(errors[at], errors[base]) * (at != base)
                found |= {name: effect, f"{name}.low": effect - half, f"{name}.high": effect + half}
                found[f"{name}.untried"] = untried[at] + untried[base] > 0
            return pl.DataFrame(found)

        return columns

    def rewards(self, encoder: Encoder, amounts: str | Sequence[Any]) -> AddedColumns:
        """The expected reward at each amount. It is null where like rows never got so much."""
        texts = amounts.split(",") if isinstance(amounts, str) else np.ravel(amounts)
        asked = pl.Series([str(x).strip() for x in texts], dtype=pl.String).cast(
            float, strict=False
        )
        if not asked.is_finite().fill_null(False).all():
            raise InputError(f"--amounts is {amounts!r:.80}. Give numbers, as in 7,9,11.")
        session = self._session

        def columns(rows: pl.DataFrame) -> pl.DataFrame:
            outputs, found = run_rows(session, encoder.pack, rows), {}
            curve, low, high = outputs["curve"], outputs["low"][:, 0], outputs["high"][:, 0]
            each, last = np.arange(len(rows)), curve.shape[1] - 1
            for amount in asked:
                share = (amount - low) / np.maximum(high - low, 1e-12)
                place = share.clip(0, 1) * last
                left = np.minimum(place.astype(int), last - 1)
                value = curve[each, left] + (place - left) * (
                    curve[each, left + 1] - curve[each, left]
                )
                found[f"score.{label_of(amount)}"] = np.where(
                    np.abs(share - 0.5) <= 0.5 + OVERHANG, value, np.nan
                )
            return pl.DataFrame(found, nan_to_null=True)

        return columns

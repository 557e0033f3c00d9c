"""The encoding of items, which shares a graph with that of the state."""

from collections.abc import Mapping

import numpy as np
import polars as pl
from numpy.typing import NDArray
from onnx import helper

from nextbest.features.encoder import Encoder, fit_encoder
from nextbest.features.graph import ROWS, Graph
from nextbest.features.labels import MOST_ONE_HOT, Labels, fit_vocabulary
from nextbest.tables.kinds import KINDS, Kind

PREFIX = "item/"
CANDIDATES = "@candidates"  # an input: for each row, positions among the items, or -1 for none
ENCODED = "nextbest/items"
OFTEN = 30  # times that an item is logged before it can show more than its features do
MOST_FITTED = 200_000


def fit_item_encoder(
    items: pl.DataFrame, key: str | None, kinds: Mapping[str, Kind], taken: NDArray[np.int64]
) -> Encoder:
    """From the logged items alone, so that what only new items have counts as "other"."""
    logged = items.filter(taken > 0)
    logged = logged.gather_every(-(-len(logged) // MOST_FITTED))
    if key is None:
        return fit_encoder(logged, kinds, PREFIX)
    # A label that no two items share, such as a title, is only the key again.
    described = {
        n: k
        for n, k in kinds.items()
        if not KINDS[k].is_categorical or items[n].is_duplicated().any()
    }
    times = pl.DataFrame({"key": items[key], "taken": taken}).group_by("key").sum()
    often = times.filter(pl.col("taken") >= (OFTEN if described else 1))
    ranked = often.sort("taken", "key", descending=[True, False])["key"]
    if not described:
        own = Labels(
            vocabularies=(fit_vocabulary(key, ranked),), embedded=len(ranked) > MOST_ONE_HOT
        )
        return Encoder(blocks=(own,), prefix=PREFIX)
    encoder = fit_encoder(logged, described, PREFIX)
    if ranked.is_empty():
        return encoder
    return encoder.beside(Labels(vocabularies=(fit_vocabulary(key, ranked),), embedded=True))


def items_to_onnx(graph: Graph, encoder: Encoder) -> None:
    """Add the items' inputs, and the tensors ENCODED and CANDIDATES that networks look for."""
    graph.nodes.append(helper.make_node("Identity", [encoder.to_onnx(graph)], [ENCODED]))
    graph.axis = ROWS
    graph.input(CANDIDATES, np.int64, (ROWS, "actions"))

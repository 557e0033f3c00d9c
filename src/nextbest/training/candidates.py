"""Items as learners take them: each encoded once, and a few for each state, the taken first."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nextbest.actions.catalogue import Listed, taken_first
from nextbest.actions.items import Described
from nextbest.features.encoder import Encoder, fit_item_encoder
from nextbest.logs.log import Log
from nextbest.policies.samplers import Sampler
from nextbest.tables.layout import ACTION, AVAILABLE, CLICKED, ROW
from nextbest.training.transitions import Block

MOST_CANDIDATES = 64  # of a row that has more, targets look at a sample


@dataclass(frozen=True, eq=False)
class EncodedItems:
    encoder: Encoder
    matrix: NDArray[np.float32]
    width: int  # candidates held for each state
    served: int  # items in a decision


def encode_items(log: Log, sampler: Sampler | None) -> EncodedItems:
    actions = log.actions
    assert isinstance(actions, Described)
    assert log.items is not None
    taken = log.parts.times_taken(len(log.items))
    encoder = fit_item_encoder(log.items, actions.key, actions.features, taken)
    encoder = encoder.for_log(log.size.transitions)
    offered = pl.col(AVAILABLE).list.len().fill_null(len(log.items))
    longest = log.parts.select(offered.filter(pl.col(ACTION).is_not_null()).max()).max().item()
    logged = actions.shown
    served = (sampler and sampler.k) or logged
    width = max(logged, min(longest, max(MOST_CANDIDATES, 2 * logged, 2 * served)))
    return EncodedItems(encoder, encoder.encode(log.items), width, served)


def with_candidates(block: Block, rows: pl.DataFrame, items: EncodedItems) -> Block:
    """The block of these rows, where what was taken stands first among the candidates."""
    random = np.random.default_rng(rows[ROW].head(1).to_list())
    taken = Listed.taken(rows[ACTION])
    shown = taken.first(taken.lengths.max(initial=1))
    others = Listed(rows[AVAILABLE], len(items.matrix)).sample(items.width, random)
    places = taken_first(shown, others)
    seen = {"candidates": np.maximum(places, 0), "available": places >= 0}
    done = {"action": np.zeros(block.size, np.int32)}
    if CLICKED in rows.columns:
        hit = shown == rows[CLICKED].fill_null(-2).to_numpy()[:, None]
        clicked = np.where(hit.any(axis=1), hit.argmax(axis=1), -1)
        done |= {"shown": taken.lengths[block.here], "clicked": clicked[block.here]}
    return block._replace(seen=block.seen | seen, done=block.done | done, items=items.matrix)

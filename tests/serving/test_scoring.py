import asyncio

import numpy as np
import polars as pl

from nextbest import read_log
from nextbest.serving.decider import BatchScorer
from tests.serving.runs import OFFERS, offers, policy_for, row_outputs


def test_rows_that_are_scored_together_get_their_own_scores():
    def weighed(graph, state):
        weights = np.random.default_rng(0).normal(size=(width, 3))
        return graph.op("MatMul", state, weights)

    other = offers()
    width = other.manifest.encoder.width
    log = read_log(pl.DataFrame(OFFERS), action="offer", reward="paid", available="open")
    policy = policy_for(log, weighed)
    rows = [
        {"x": 80, "tags": ["old", "unseen", "new"], "joined": "2025-06-01"},
        {},
        {"x": 130, "city": "Faro", "tags": ["new"], "likes": {"milk": 1, "tea": 3}},
    ]
    asked = [(each, row) for row in rows for each in (policy, other)]

    async def together():
        scorer = BatchScorer()
        return await asyncio.gather(*(scorer.outputs(p, p.cells.read(row)) for p, row in asked))

    for outputs, (each, row) in zip(asyncio.run(together()), asked, strict=True):
        np.testing.assert_allclose(outputs["scores"], row_outputs(each, row)["scores"], atol=1e-5)

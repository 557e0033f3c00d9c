"""One run of the model for the requests that arrive together, which costs little more than one."""

import asyncio

import numpy as np
from numpy.typing import NDArray

from nextbest.features.block import Cells
from nextbest.features.graph import Feed
from nextbest.policies.policy import Policy

Waiting = list[tuple[Feed, asyncio.Future[Feed]]]


class Scorer:
    def __init__(self) -> None:
        self._waiting: dict[Policy, Waiting] = {}  # two policies, for a moment after a swap

    def outputs(self, policy: Policy, cells: Cells) -> asyncio.Future[Feed]:
        """What `policy.row_outputs` gives."""
        loop, feed = asyncio.get_running_loop(), policy.manifest.encoder.pack_row(cells)
        if policy not in self._waiting:
            loop.call_soon(self._run, policy)
        self._waiting.setdefault(policy, []).append((feed, answer := loop.create_future()))
        return answer

    def _run(self, policy: Policy) -> None:
        feeds, answers = zip(*self._waiting.pop(policy), strict=True)
        try:
            outputs = policy.session.run({n: _stacked([f[n] for f in feeds]) for n in feeds[0]})
        except Exception as error:  # nobody may be left waiting
            for answer in answers:
                if not answer.done():
                    answer.set_exception(error)
            return
        for row, answer in enumerate(answers):
            if not answer.done():
                answer.set_result({name: values[row : row + 1] for name, values in outputs.items()})


def _stacked(rows: list[NDArray[np.generic]]) -> NDArray[np.generic]:
    """Lists of ids differ in length, and are filled up with zeros as in a table."""
    widths = {row.size for row in rows}
    if len(widths) == 1:
        return np.concatenate(rows)
    matrix = np.zeros((len(rows), max(widths)), rows[0].dtype)
    for place, row in enumerate(rows):
        matrix[place, : row.size] = row
    return matrix

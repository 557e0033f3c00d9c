"""One run of the model for the requests that arrive together, which costs little more than one."""

import asyncio

from nextbest.features.block import Cells
from nextbest.features.graph import Feed
from nextbest.policies.policy import Policy

Waiting = list[tuple[Cells, asyncio.Future[Feed]]]


class Scorer:
    def __init__(self) -> None:
        self._waiting: dict[Policy, Waiting] = {}  # several in an experiment, or after a swap

    def outputs(self, policy: Policy, cells: Cells, alone: bool = False) -> asyncio.Future[Feed]:
        """The model's outputs for one row. `alone` keeps a long request out of the batch."""
        loop = asyncio.get_running_loop()
        answer = loop.create_future()
        if alone:
            answer.set_result(policy.session.run(policy.manifest.encoder.pack_row(cells)))
            return answer
        if policy not in self._waiting:
            loop.call_soon(self._run, policy)
        self._waiting.setdefault(policy, []).append((cells, answer))
        return answer

    def _run(self, policy: Policy) -> None:
        rows, answers = zip(*self._waiting.pop(policy), strict=True)
        try:
            outputs = policy.session.run(policy.manifest.encoder.pack_rows(rows))
        except Exception as error:  # nobody may be left waiting
            for answer in answers:
                if not answer.done():
                    answer.set_exception(error)
            return
        for row, answer in enumerate(answers):
            if not answer.done():
                answer.set_result({name: values[row : row + 1] for name, values in outputs.items()})

"""One run of the model for the requests that arrive together, which costs little more than one."""

import asyncio
from dataclasses import dataclass
from typing import Any

from nextbest.features.block import Cells
from nextbest.features.graph import Feed
from nextbest.policies.choices import ChoicePolicy
from nextbest.policies.policy import Decision, Policy, Row
from nextbest.serving.decisions import Entry
from nextbest.serving.messages import Question
from nextbest.tables.spellings import items_of

Waiting = list[tuple[Cells, asyncio.Future[Feed]]]


@dataclass(frozen=True)
class ScoredRow:
    """A request as one policy has read it. It can be decided again, among fewer actions."""

    policy: Policy
    question: Question
    row: Row
    cells: Cells
    available: Any
    candidates: Any
    outputs: Feed | None  # None where the model needs the candidates too

    def entry(self, available: Any, decision: Decision | None = None) -> Entry:
        policy, explain = self.policy, bool(self.question.explain)
        if decision is None and self.outputs is not None and not explain:
            decision = policy.select(self.outputs, available)
        decision = decision or policy.decision(self.cells, available, self.candidates, explain)
        return Entry(policy, self.question, decision, available, self.candidates)

    def probability(self, action: Any, available: Any) -> float | None:
        """That the policy takes this action, if its kind can say."""
        if self.outputs is None or not isinstance(self.policy, ChoicePolicy):
            return None
        return self.policy.probability(self.outputs, available, action)

    def offers(self, action: Any, available: Any) -> bool:
        """Whether these available actions allow this one, or each item of this slate."""
        if isinstance(self.policy, ChoicePolicy):
            return self.policy.offers(action, available)
        items = action if isinstance(action, list) else [action]
        if available is None or isinstance(items[0], dict):
            return True
        return set(items_of(items)) <= set(items_of(available))


class Scorer:
    def __init__(self) -> None:
        self._waiting: dict[Policy, Waiting] = {}  # several in an experiment, or after a swap

    def outputs(self, policy: Policy, cells: Cells, alone: bool = False) -> asyncio.Future[Feed]:
        """What `policy.row_outputs` gives."""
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

"""The mixture of policies that is in service: who decides a request, and with what probability.

Exploring mixes random actions into the live policy, decision by decision, through its sampler. A
control and a candidate on trial are mixed in episode by episode: the control takes its share of
all episodes, and the candidate its share of the rest. Each decision records the other components'
probabilities of its action, from which journal/rows.py works out the mixture's propensity.
"""

from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2b
from typing import Any, NamedTuple

from nextbest.data.actions.space import ActionSpace
from nextbest.errors import InputError
from nextbest.journal.format import CALLER, CONTROL, POLICY, Description, ServedId
from nextbest.journal.records import Arm, Entry, PolicyRecord, Question, TrialRecord
from nextbest.policy.features.blocks import Cells
from nextbest.policy.features.graph import Feed
from nextbest.policy.policy import Decision, Policy


@dataclass(frozen=True)
class Component:
    """One policy of a mixture, with the id that its decisions are stored under."""

    policy: Policy
    id: ServedId

    @classmethod
    def of(cls, policy: Policy, explore: float = 0.0, evenly: bool = False) -> "Component":
        """Wrap a run's policy, which acts at random on a further share `explore` of decisions."""
        served = policy.exploring(explore, evenly) if explore else policy
        return cls(served, ServedId(policy.id, explore))

    @cached_property
    def record(self) -> PolicyRecord:
        manifest = self.policy.manifest
        description = Description.model_validate(manifest, from_attributes=True)
        return PolicyRecord(str(self.id), description, manifest.catalogue)


class ScoredRow(NamedTuple):
    """A request as one component has read and scored it."""

    component: Component
    cells: Cells
    available: Any
    candidates: Any
    outputs: Feed | None  # None if the model has yet to run, as when it needs the candidates too

    def decide(self, available: Any, explain: bool) -> Decision:
        policy = self.component.policy
        if self.outputs is not None and not explain:
            return policy.select(self.outputs, available)
        return policy.decision(self.cells, available, self.candidates, explain)

    def probability(self, action: Any, available: Any) -> float | None:
        """Return the probability of taking this action. Only labels have one."""
        if self.outputs is None:
            return None
        return self.component.policy.probability(self.outputs, available, action)


class CallersRule(NamedTuple):
    """A control that takes the action named in the request.

    Where a cap has closed that action, the live policy decides in its place.
    """

    action: Any
    live: ScoredRow

    def decide(self, available: Any, explain: bool) -> Decision:
        if not self.is_open(available):
            return self.live.decide(available, explain)
        continuous = self.live.component.policy.manifest.actions.is_continuous
        return Decision(self.action, None if continuous else 1.0, {})

    def probability(self, action: Any, available: Any) -> float | None:
        live = self.live.probability(action, available)
        return live if live is None or not self.is_open(available) else float(action == self.action)

    def is_open(self, available: Any) -> bool:
        return self.live.component.policy.offers(self.action, available)


@dataclass(frozen=True)
class Mixture:
    live: Component
    control: Component | None = None  # None beside a `control_share` means the caller's rule
    control_share: float = 0.0  # of all episodes
    candidate: Component | None = None
    trial_share: float = 0.0  # of the episodes that the control does not get

    @cached_property
    def actions(self) -> ActionSpace:
        """The live policy's actions, with any labels that only the control has."""
        live = self.live.policy.manifest.actions
        return live.including(self.control.policy.manifest.actions) if self.control else live

    def holds_out(self, key: object) -> bool:
        """Whether the episode or customer with this id is the control's."""
        return _falls_in(self.control_share, key, b"nextbest arm")

    def tries(self, key: object) -> bool:
        """Whether it is the candidate's, if it is not the control's."""
        return _falls_in(self.trial_share, key, b"nextbest trial")

    def assign(
        self,
        question: Question,
        live: ScoredRow,
        control: ScoredRow | None = None,
        candidate: ScoredRow | None = None,
    ) -> "Assignment":
        """Choose the component that decides, given the request as each has scored it.

        The choice is a hash of the episode's id, so it holds across workers and restarts.
        """
        acting: ScoredRow | CallersRule = live
        if candidate and self.tries(question.episode):
            acting = candidate
        rule = None
        if self.control_share:
            rule = control or _callers_rule(question, live)
            key = question.id if question.episode is None else question.episode
            if key is None:
                held_out = self.live.policy.random.random() < self.control_share
            else:
                held_out = self.holds_out(key)
            acting = rule if held_out else acting
        return Assignment(self, question, acting, live, rule, candidate)


class Assignment(NamedTuple):
    """A request, and the component that decides it. It is the journal's `Chooser`."""

    mixture: Mixture
    question: Question
    acting: ScoredRow | CallersRule  # one of the next three
    live: ScoredRow
    control: ScoredRow | CallersRule | None
    candidate: ScoredRow | None

    @property
    def actions(self) -> ActionSpace:
        return self.mixture.actions

    def open_labels(self) -> set[str]:
        rows = (row for row in (self.live, self.control) if isinstance(row, ScoredRow))
        available = self.live.available
        return {label for row in rows for label in row.component.policy.open_labels(available)}

    def decide(self, available: Any) -> Entry:
        """Draw an action, and record the other components' probabilities of it."""
        mixture, question, acting, live, control, candidate = self
        decision = acting.decide(available, bool(question.explain))
        action, arm, trial = decision.action, None, None
        if control:
            name, other = (CONTROL, live) if acting is control else (POLICY, control)
            control_id = mixture.control.record.id if mixture.control else CALLER
            arm = Arm(name, control_id, mixture.control_share, other.probability(action, available))
        if candidate:
            probabilities = (row.probability(action, available) for row in (live, candidate))
            trial = TrialRecord(mixture.trial_share, *probabilities)
        row = acting if isinstance(acting, ScoredRow) else live
        return Entry(
            question,
            self,
            row.component.record,
            action,
            decision.probability,
            decision.scores,
            decision.explanation,
            available,
            row.candidates,
            arm,
            trial,
        )


def _falls_in(share: float, key: object, purpose: bytes) -> bool:
    """Draw with this probability, alike for one key each time. Purposes are independent."""
    digest = blake2b(str(key).encode(), digest_size=8, person=purpose).digest()
    return int.from_bytes(digest) < share * 2**64


def _callers_rule(question: Question, live: ScoredRow) -> CallersRule:
    """Check the request's "control" in both arms, since refusals in only one would bias them."""
    if question.control is None:
        raise InputError(
            '"control" is missing, but the service runs with --control caller. Send the '
            "action that your own rule would take, with every request."
        )
    action = live.component.policy.manifest.actions.as_served(question.control, '"control"')
    if not (rule := CallersRule(action, live)).is_open(live.available):
        raise InputError(f'"control" is {action!r:.80}, which is not available.')
    return rule

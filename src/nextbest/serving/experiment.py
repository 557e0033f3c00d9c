"""Holding a share of episodes out for a control: another run, or the caller's own rule."""

from dataclasses import dataclass, replace
from hashlib import blake2b
from typing import Any

from nextbest.errors import InputError
from nextbest.journal.format import CALLER, CONTROL, POLICY
from nextbest.policies.policy import Decision, Policy
from nextbest.serving.decisions import Arm, Entry
from nextbest.serving.messages import Question, RefusalError
from nextbest.serving.run import ServedRun
from nextbest.serving.scoring import ScoredRow

USUAL_SHARE = 0.1


def falls_in(share: float, key: object, purpose: bytes) -> bool:
    """A steady draw for each key. Those for different purposes are independent."""
    digest = blake2b(str(key).encode(), digest_size=8, person=purpose).digest()
    return int.from_bytes(digest) < share * 2**64


@dataclass(frozen=True)
class Experiment:
    run: ServedRun | None  # None where the caller's rule is the control
    share: float

    def __post_init__(self) -> None:
        if not 0 < self.share < 1:
            raise InputError(
                f"--share is {self.share:g}, but both arms need episodes. Give a share above 0 "
                "and below 1, such as 0.1."
            )

    @property
    def description(self) -> str:
        control = f"policy {self.run.policy.id}" if self.run else 'the request\'s "control"'
        return f"{100 * self.share:g}% of episodes are held out for {control}."

    def check(self, policy: Policy) -> None:
        if self.run and not policy.manifest.actions.is_like(
            own := self.run.policy.manifest.actions
        ):
            raise InputError(
                f"--control {self.run.folder} chooses {own.noun}, but the policy chooses "
                f"{policy.manifest.actions.noun}. Name a run with the same kind of action."
            )

    def holds_out(self, question: Question, policy: Policy) -> bool:
        """By a hash, so an episode keeps its arm across workers, restarts and promotions."""
        key = question.id if question.episode is None else question.episode
        if key is None:
            return bool(policy.random.random() < self.share)
        return falls_in(self.share, key, b"nextbest arm")

    def callers_action(self, question: Question, live: ScoredRow) -> Any:
        """Checked in both arms, or refusals would thin one of them out."""
        if question.control is None:
            raise RefusalError(
                422,
                '"control" is missing, but the service runs with --control caller. Send the '
                "action that your own rule would take, with every request.",
            )
        action = live.policy.manifest.actions.as_served(question.control, '"control"')
        if not live.offers(action, live.available):
            raise RefusalError(422, f'"control" is {action!r:.80}, which is not available.')
        return action

    def entry(
        self,
        held: bool,
        live: ScoredRow,
        acting: ScoredRow,
        control: ScoredRow | None,
        action: Any,
        available: Any,
    ) -> Entry:
        """The arm's decision, with the chance that the other arm would have taken that action.

        `acting` decides in the policy's arm: the live policy, or a candidate on trial.
        """
        if control is None and live.offers(action, available):
            if held:
                certain = None if live.policy.manifest.actions.is_continuous else 1.0
                entry = live.entry(available, Decision(action, certain, {}))
                other = live.probability(action, available)
            else:
                entry = acting.entry(available)
                known = live.probability(action, available) is not None
                other = float(entry.decision.action == action) if known else None
        else:  # where a cap rules the caller's action out, the policy stands in for it
            own, rest = (control or live, live) if held else (acting, control or live)
            entry = own.entry(available)
            other = rest.probability(entry.decision.action, available)
        name = control.policy.id if control else CALLER
        return replace(entry, arm=Arm(CONTROL if held else POLICY, name, self.share, other))

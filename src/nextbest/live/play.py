"""Play a served policy in an environment, whether it was learned there or from a log."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nextbest.actions.amounts import Amounts
from nextbest.actions.choices import Choices
from nextbest.errors import InputError, counted, listing
from nextbest.live.environment import Environment, Observation, Reaction
from nextbest.policies.policy import Policy
from nextbest.tables.spellings import label_of
from nextbest.tables.table import fold


class Move(NamedTuple):
    """One decision, in the policy's terms."""

    seen: Observation
    available: list[Any] | None
    action: Any  # a label, or a list of amounts
    probability: float | None
    outcome: Reaction


class Player:
    """`observation` and `actions` give the policy's names, in the environment's order."""

    def __init__(
        self,
        policy: Policy,
        environment: Environment,
        seed: int,
        observation: Sequence[str] = (),
        actions: Sequence[Any] = (),
    ) -> None:
        self.policy, self.environment = copy.copy(policy), environment
        self.policy.random = np.random.default_rng([seed, 1])  # not the environment's own stream
        self.names = _observed(list(policy.manifest.features), environment, observation)
        own, wanted = policy.manifest.actions, environment.actions
        self.labels: list[Any] = []  # for each of the environment's choices
        self.amounts: list[str] = []  # or for each of its amounts
        self._translate: Callable[[Any], Any] = lambda amounts: amounts
        if isinstance(own, Choices) and isinstance(wanted, Choices):
            self.labels = _in_order(own.labels, actions or wanted.labels, environment)
            self._translate = dict(zip(self.labels, wanted.labels, strict=True)).__getitem__
        elif isinstance(own, Amounts) and isinstance(wanted, Amounts):
            self.amounts = _in_order(own.names, actions or own.names, environment)
        else:
            raise InputError(
                f"The policy's actions are {own.kind}, but {environment.name} takes {wanted.kind}. "
                "Play a policy that was learned for this environment."
            )

    def episode(self, seed: int) -> Iterator[Move]:
        seen, last = self.environment.reset(seed), False
        history: list[dict[str, Any]] = []
        while not last:
            available = self.available(seen)
            decision = self.policy.decide(
                dict(zip(self.names, seen.values, strict=True)), available, history=history
            )
            action = decision.action
            if isinstance(action, Mapping):
                action = [action[name] for name in self.amounts]
            elif self.amounts:
                action = np.ravel(action).tolist()
            outcome = self.environment.step(self._translate(action))
            history.append({"action": decision.action, "reward": outcome.reward})
            yield Move(seen, available, action, decision.probability, outcome)
            seen, last = outcome.observation, outcome.last

    def available(self, seen: Observation) -> list[Any] | None:
        return None if seen.mask is None else [self.labels[at] for at in np.flatnonzero(seen.mask)]


def _observed(features: list[str], environment: Environment, given: Sequence[str]) -> list[str]:
    """A struct's field may go by its short name. A name that the policy lacks is not used."""
    known = {fold(name.rpartition(".")[2]): name for name in features} if given else {}
    known |= {fold(name): name for name in features}
    names = [n if n in features else known.get(fold(n), n) for n in given or environment.names]
    if not len(names) == len(set(names)) == len(environment.names):
        raise InputError(
            f"--observation lists {counted(len(set(names)), 'different column')}, but "
            f"{environment.name} gives {len(environment.names)}. Name each, in its order."
        )
    if unfed := [name for name in features if name not in names]:
        raise InputError(
            f"The policy reads {listing(unfed)}, which {environment.name} does not give by name. "
            f"List its {counted(len(names), 'column')} with --observation, in the environment's "
            "order."
        )
    return names


def _in_order(own: Sequence[Any], given: Sequence[Any], environment: Environment) -> list[Any]:
    """A log may have tried only some of the choices, but must have every amount."""
    wanted, known = environment.actions, {label_of(label): label for label in own}
    count = environment.action_count
    texts = [label_of(label) for label in given]
    whole = isinstance(wanted, Choices) or len(own) == count
    if not (whole and len(texts) == len(set(texts)) == count and set(known) <= set(texts)):
        raise InputError(
            f"The policy's actions are {listing(own)}, but {environment.name} has {count}, by "
            "number. List one name for each with --actions, in the environment's order."
        )
    return [known.get(text, label) for text, label in zip(texts, given, strict=True)]

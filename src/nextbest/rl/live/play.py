"""Play a served policy in an environment, and record the episodes as a log that `train` reads."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from nextbest.data.actions.amounts import Amounts
from nextbest.data.actions.choices import Choices
from nextbest.data.actions.kinds import Actions
from nextbest.data.columns import Columns
from nextbest.data.spellings import label_of
from nextbest.data.table import fold
from nextbest.errors import InputError, counted, listing
from nextbest.policy.policy import Policy
from nextbest.rl.live.environment import Environment, Observation, Reaction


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


BATCH_ROWS = 20_000
ROLES = {
    "episode": "episode",
    "time": "step",
    "available": "available",
    "action": "action",
    "propensity": "probability",
    "reward": "reward",
    "terminal": "terminal",
}


def log_columns(
    environment: Environment, names: Sequence[str], actions: Actions, masks: bool
) -> Columns:
    """The roles in a log whose observations have these names."""

    def free(name: str) -> str:
        return free(name + "_") if name in names else name

    roles: dict[str, Any] = {role: free(name) for role, name in ROLES.items()}
    if isinstance(actions, Amounts):
        roles |= {
            "action": [free(name) for name in actions.names],
            "continuous": True,
            "bounds": [
                edge for pair in zip(actions.low, actions.high, strict=True) for edge in pair
            ],
        }
    if not masks:
        del roles["available"]
    labels = [name for name, c in zip(names, environment.columns, strict=True) if c.label]
    return Columns(**roles, categorical=tuple(labels))


class Recorder:
    """An episode that was cut off closes with a row that holds only its last state."""

    def __init__(self, player: Player) -> None:
        self._player, actions = player, player.policy.manifest.actions
        self._columns = log_columns(player.environment, player.names, actions, True)
        self._taken = str(self._columns.action).split(",")
        if isinstance(actions, Amounts):
            self._taken = [self._taken[actions.names.index(name)] for name in player.amounts]
        self._rows: list[list[Any]] = []
        self._frames: list[pl.DataFrame] = []
        self._masked = False

    def add(self, episode: int, step: int, move: Move) -> None:
        player, outcome = self._player, move.outcome
        self._masked |= move.available is not None
        taken = move.action if player.amounts else [move.action]
        done = [*taken, move.probability, outcome.reward, outcome.terminal]
        self._rows.append([episode, step, *move.seen.values, self._listed(move.available), *done])
        if outcome.last and not outcome.terminal:
            last, blank = outcome.observation, [None] * (len(done) - 1)
            listed = self._listed(player.available(last))
            self._rows.append([episode, step + 1, *last.values, listed, *blank, False])
        if len(self._rows) >= BATCH_ROWS:
            self._compact()

    def _listed(self, available: list[Any] | None) -> str | None:
        return available and "|".join(map(str, available))  # type: ignore[return-value]

    def _compact(self) -> None:
        roles = self._columns
        names = [roles.episode, roles.time, *self._player.names, "@available", *self._taken]
        names += [str(roles.propensity), roles.reward, roles.terminal]
        schema = [str(name) for name in names]
        self._frames.append(
            pl.DataFrame(self._rows, schema, orient="row", infer_schema_length=None, strict=False)
        )
        self._rows = []

    def finished(self) -> tuple[pl.DataFrame, Columns]:
        """Without the columns that nothing filled."""
        if self._rows:
            self._compact()
        frame, roles = pl.concat(self._frames, how="vertical_relaxed"), self._columns
        if self._masked:
            everything = self._listed(self._player.labels)
            frame = frame.with_columns(pl.col("@available").fill_null(everything))
            frame = frame.rename({"@available": str(roles.available)})
        else:
            frame, roles = frame.drop("@available"), roles.model_copy(update={"available": None})
        if not frame[str(roles.propensity)].count():
            frame = frame.drop(str(roles.propensity))
            roles = roles.model_copy(update={"propensity": None})
        return frame, roles

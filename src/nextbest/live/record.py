"""Played episodes as a log that `train` reads."""

from collections.abc import Sequence
from typing import Any

import polars as pl

from nextbest.actions.amounts import Amounts
from nextbest.actions.kinds import Actions
from nextbest.live.environment import Environment
from nextbest.live.play import Move, Player
from nextbest.tables.columns import Columns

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
            listed, blank = (
                self._listed(player.available(outcome.observation)),
                [None] * (len(done) - 1),
            )
            self._rows.append(
                [episode, step + 1, *outcome.observation.values, listed, *blank, False]
            )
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

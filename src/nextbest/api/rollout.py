"""`rollout`: play a policy in a Gymnasium environment. This needs no JAX."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from pydantic import Field

from nextbest.errors import InputError
from nextbest.files import PathLike
from nextbest.policy.loading import load
from nextbest.policy.policy import Policy
from nextbest.progress import advance
from nextbest.rl.live.environment import EnvironmentFaultError, Source, opened
from nextbest.rl.live.play import Player, Recorder
from nextbest.settings import Settings
from nextbest.sources.write import check_table, write_table


class _Request(Settings):
    episodes: int = Field(ge=1)
    seed: int = Field(ge=0)
    max_steps: int | None = Field(ge=1)


@dataclass(frozen=True)
class Rollout:
    """Each episode's undiscounted return, and the keywords of `read_log` for the log, if any."""

    returns: list[float]
    columns: dict[str, Any] = field(default_factory=dict)

    @property
    def mean_return(self) -> float:
        return fmean(self.returns)


def rollout(
    run: PathLike | Policy,
    env: Source,
    *,
    observation: str | Sequence[str] = (),
    actions: str | Sequence[Any] = (),
    episodes: int = 10,
    seed: int = 0,
    explore: float = 0.0,
    max_steps: int | None = None,
    log: PathLike | None = None,
) -> Rollout:
    """Play a policy in an environment.

    Args:
        run: A policy or its run folder.
        env: A Gymnasium id, an environment, or a function that makes one.
        observation: For a policy from a log, its columns in the environment's order.
        actions: Likewise its actions, unless they are the environment's numbers.
        episodes: How many to play.
        seed: Episode i starts from `reset(seed=seed + i)`.
        explore: The share of decisions made at random.
        max_steps: Cuts episodes off after this many steps.
        log: A file to write the episodes to, as a log that `train` reads.

    Returns:
        Each episode's undiscounted return in `returns`, their `mean_return`, and in `columns` the
        keywords that read the log.

    Example:
        >>> walk = nextbest.online("nextbest/Chain4-v0", "walk", learner="lspi", steps=200)
        >>> len(nextbest.rollout(walk.policy, "nextbest/Chain4-v0", episodes=3).returns)
        3
    """
    _Request.parse({"episodes": episodes, "seed": seed, "max_steps": max_steps})
    path = check_table(log, bool) if log else None  # its columns are known only afterwards
    policy = run if isinstance(run, Policy) else load(run)
    if explore:
        policy = policy.exploring(explore)
    with opened(env, max_steps) as environment:
        player = Player(policy, environment, seed, _listed(observation), _listed(actions))
        record = Recorder(player) if path else None
        returns = []
        for episode in range(episodes):
            advance("Playing episodes", episode, episodes)
            returns.append(_play(player, episode, seed + episode, record))
    if not (path and record):
        return Rollout(returns)
    frame, columns = record.finished()
    write_table([frame], check_table(path, frame.columns.__eq__))
    return Rollout(returns, columns.given())


def _play(player: Player, episode: int, seed: int, record: Recorder | None) -> float:
    total, step = 0.0, 0
    try:
        for move in player.episode(seed):
            if record:
                record.add(episode, step, move)
            total, step = total + move.outcome.reward, step + 1
    except EnvironmentFaultError as fault:
        raise InputError(
            f"{player.environment.name}, step {step + 1:,} of the episode with seed {seed}: "
            f"{fault}. Correct the environment."
        ) from fault.__cause__
    return total


def _listed(names: str | Sequence[Any]) -> list[Any]:
    if isinstance(names, str):
        return [name.strip() for name in names.split(",") if name.strip()]
    return list(names)

"""Evaluation episodes, played by the exported policy just as it would be served."""

from typing import NamedTuple

from nextbest.live.config import Live
from nextbest.live.environment import Environment
from nextbest.live.play import Player
from nextbest.live.record import log_columns
from nextbest.policies.policy import Policy
from nextbest.policies.samplers import Sampler
from nextbest.runs.export import export
from nextbest.training.learner import Fitted
from nextbest.training.problem import Problem

USUAL_EPISODES = 10
FEWEST_STEPS = 2_000  # short episodes are noisy, and cheap
MOST_STEPS = 20_000


class Trial(NamedTuple):
    policy: Policy
    step: int
    score: float


def exported(
    fitted: Fitted, problem: Problem, environment: Environment, sampler: Sampler
) -> Policy:
    """Its columns are those of the logs that `rollout` writes."""
    columns = log_columns(environment, environment.names, problem.actions, environment.masks)
    features = {c.name: "label" if c.label else "number" for c in environment.columns}
    manifest = fitted.manifest(problem, sampler, columns=columns, features=features)
    return export(manifest, fitted.to_onnx)


def play(policy: Policy, environment: Environment, first_seed: int, live: Live) -> list[float]:
    """Every trial meets the same episodes, so that luck favours none."""
    player = Player(policy, environment, first_seed)
    returns: list[float] = []
    steps = 0
    while not _enough(len(returns), steps, live):
        rewards = [move.outcome.reward for move in player.episode(first_seed + len(returns))]
        returns.append(sum(rewards))
        steps += len(rewards)
    return returns


def _enough(episodes: int, steps: int, live: Live) -> bool:
    if live.evaluate_episodes:
        return episodes >= live.evaluate_episodes
    fewest = min(FEWEST_STEPS, live.evaluate_every)
    return steps >= MOST_STEPS or (episodes >= USUAL_EPISODES and steps >= fewest)

"""`online`: from a Gymnasium environment to a run folder."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import jax

from nextbest.errors import InputError
from nextbest.files import PathLike
from nextbest.learners.auto import parse_learner
from nextbest.learners.learner import Learner
from nextbest.learners.problem import Problem
from nextbest.learners.registry import LEARNERS, learner_names
from nextbest.policy.policy import Policy
from nextbest.policy.run_folder import check_free, claim, publish, stored_request, write_request
from nextbest.progress import note
from nextbest.rl.agent import Agent, LiveLearner
from nextbest.rl.gradient import GradientLearner
from nextbest.rl.live.agents import EpisodeAgent, ReplayAgent
from nextbest.rl.live.config import LiveConfig, Outline, with_defaults
from nextbest.rl.live.environment import Environment, Source, opened
from nextbest.rl.live.loop import Loop
from nextbest.spec import merged, read_toml, section

# For each kind of action: Gymnasium's name for its space, and what `auto` stands for.
SPACES = {"choices": ("Discrete", "dqn"), "amounts": ("Box", "sac")}


@dataclass(frozen=True)
class LiveRun:
    """A finished run. `returns` are its policy's, in episodes that had no part in choosing it."""

    folder: Path
    policy: Policy
    steps: int
    episodes: int
    best_step: int
    returns: list[float]

    @property
    def mean_return(self) -> float:
        return fmean(self.returns)


def online(
    env: Source,
    out: PathLike,
    *,
    learner: str | Mapping[str, Any] | None = None,
    steps: int | None = None,
    gamma: float | None = None,
    seed: int | None = None,
    live: Mapping[str, Any] | None = None,
    exploration: Mapping[str, Any] | None = None,
    sampler: str | Mapping[str, Any] | None = None,
    config: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
) -> LiveRun:
    """Learn in an environment, and save the best policy.

    Args:
        env: A Gymnasium id, an environment, or a function that makes one.
        out: The run folder to write.
        learner: A learner's name, or a mapping of its settings.
        steps: How many steps to take in the environment.
        gamma: What a reward one step later is worth.
        seed: Makes the result repeatable; 0 by default.
        live: Settings of the replay, the updates and the evaluations, as under `[live]`.
        exploration: How exploring falls over the run, as under `[exploration]`.
        sampler: How the saved policy's scores become a choice.
        config: A TOML file of settings, which the keywords override.
        resume: Whether to go on from the checkpoint in `out`.
        overwrite: Whether to replace a run in `out`.

    Returns:
        The run: its `folder`, `policy`, `steps`, `episodes` and `best_step`, and the `returns`
        and `mean_return` of fresh episodes.

    Example:
        >>> walk = nextbest.online("nextbest/Chain4-v0", "walk", learner="lspi", steps=200)
        >>> walk.steps
        200
    """
    folder = Path(out).expanduser()
    check_free(folder, resume, overwrite, [config])
    stored = stored_request(folder) if resume else {}
    if stored and "environment" not in stored:
        raise InputError(f"{folder} was learned from a log. Resume it with train.")
    sections = {"learner": section(learner), "sampler": section(sampler)}
    given = {"steps": steps, "gamma": gamma, "seed": seed, "live": live, "exploration": exploration}
    asked = merged(stored.get("settings", {}), read_toml(config), given | sections)
    limit = with_defaults(Outline.parse(asked)).live.max_steps
    with opened(env, limit) as environment:
        method, chosen = _settle(asked, environment)
        settings = chosen.model_dump(mode="json") | {"learner": method.model_dump(mode="json")}
        request = {"settings": settings, "environment": environment.outline()}
        if stored:  # a resumed run may be given more steps, and nothing else that is new
            request["settings"] = settings | {"steps": stored["settings"]["steps"]}
        with claim(folder, request, resume, overwrite) as workspace:
            if stored and chosen.steps > stored["settings"]["steps"]:
                write_request(folder, stored | {"settings": settings})
            save = partial(publish, folder=folder, settings=settings)
            loop = Loop(environment, chosen, workspace, partial(_agent, method, chosen), save)
            workspace.record("start", device=jax.devices()[0].device_kind, settings=settings)
            best, returns = loop.run()
            workspace.record("stop", best_step=best.step, mean_return=fmean(returns))
    return LiveRun(folder, best.policy, chosen.steps, loop.walk.trail.episodes, best.step, returns)


def _settle(asked: Mapping[str, Any], environment: Environment) -> tuple[Learner, LiveConfig]:
    kind = environment.actions.kind
    (space, usual), others = SPACES[kind], learner_names(kind, live=True)
    name = str(asked.get("learner", {}).get("name", "auto"))
    name = usual if name == "auto" else name
    defaults = LEARNERS[name].live if name in LEARNERS else {}
    if defaults is None or ":" in name:
        raise InputError(
            f"The learner {name} learns only from logs. For {environment.name}, use {others}."
        )
    outline = Outline.parse(merged(defaults, asked, {"learner": {"name": name}}))
    learner = parse_learner(outline.learner)
    if kind not in LEARNERS[name].takes:
        raise InputError(
            f"The learner {name} does not fit {environment.name}, whose actions are a {space} "
            f"space. Use {others}."
        )
    if isinstance(learner, GradientLearner) and learner.updates:
        note("[learner] updates is for logs. Live, --steps and [live] updates_per_step decide.")
    return learner, with_defaults(outline)


def _agent(learner: Learner, chosen: LiveConfig, problem: Problem) -> Agent:
    if isinstance(learner, LiveLearner):
        return learner.agent(problem, chosen.seed)
    assert isinstance(learner, GradientLearner)
    return (EpisodeAgent if learner.on_policy else ReplayAgent)(learner, problem, chosen)

"""The live loop: a random warm-up, then training steps, with trials and checkpoints between them.

Each training episode has its own seed, so a checkpoint needs only its actions to replay it. A trial
is some evaluation episodes, played by the exported policy just as it would be served.
"""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nextbest.data.actions.amounts import Amounts
from nextbest.errors import InputError
from nextbest.learners.learner import Fitted
from nextbest.learners.problem import Problem
from nextbest.policy.export import export
from nextbest.policy.features.encoder import Encoder
from nextbest.policy.loading import assemble
from nextbest.policy.manifest import Manifest
from nextbest.policy.policy import Policy
from nextbest.policy.run_folder import Arrays, Workspace, opened_checkpoint, save_checkpoint
from nextbest.policy.samplers import Sampler
from nextbest.progress import advance, note
from nextbest.rl.agent import Agent, Step
from nextbest.rl.live.config import Live, LiveConfig
from nextbest.rl.live.environment import Environment, EnvironmentFaultError, Observation, Reaction
from nextbest.rl.live.play import Player, log_columns
from nextbest.rl.live.scales import RewardScale, encoder_for, reward_scale


@dataclass
class Trail:
    """How far a run has come, as JSON."""

    steps: int = 0
    episodes: int = 0  # finished
    actions: list[Any] = field(default_factory=list)  # of the open episode
    earned: float = 0.0
    chosen: Any = None  # an action that the environment has not answered yet
    values: list[Any] = field(default_factory=list)  # the newest observation
    recent: list[float] = field(default_factory=list)  # returns since the last report


class Walk:
    """Actions are an agent's: an index, or amounts between -1 and 1."""

    def __init__(self, environment: Environment, first_seed: int, trail: Trail) -> None:
        self.environment, self._first_seed, self.trail = environment, first_seed, trail
        self.observation: Observation | None = None  # None between episodes
        actions = environment.actions
        if isinstance(actions, Amounts):
            low, half = np.array(actions.low), np.subtract(actions.high, actions.low) / 2
            self._in_units: Any = lambda amounts: low + half * (np.asarray(amounts, float) + 1)
            self._everything = None
        else:
            self._in_units = actions.labels.__getitem__
            self._everything = np.ones(len(actions.labels), bool)

    def available(self, observation: Observation) -> Any:
        return self._everything if observation.mask is None else observation.mask

    def begin(self) -> Observation:
        """Start an episode, or come back to where a checkpoint left it."""
        trail = self.trail
        observation, ended = self.environment.reset(self._first_seed + trail.episodes), False
        for action in trail.actions:
            if not ended:
                observation, _, _, ended = self.environment.step(self._in_units(action))
        if (trail.actions or trail.chosen is not None) and (
            ended or observation.values != trail.values
        ):
            note(f"{self.environment.name} does not repeat itself, so a new episode starts.")
            trail.actions, trail.earned, trail.chosen = [], 0.0, None
            return self.begin()
        self.observation, trail.values = observation, observation.values
        return observation

    def choose(self, action: Any) -> None:
        self.trail.chosen = action.tolist() if self._everything is None else int(action)

    def take(self) -> Reaction:
        return self.environment.step(self._in_units(self.trail.chosen))

    def count(self, outcome: Reaction) -> None:
        trail = self.trail
        trail.steps += 1
        trail.earned += outcome.reward
        trail.actions.append(trail.chosen)
        self.observation = outcome.observation
        trail.values, trail.chosen = outcome.observation.values, None
        if outcome.last:
            trail.recent.append(trail.earned)
            trail.episodes += 1
            self.observation, trail.actions, trail.earned = None, [], 0.0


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


def play_trial(
    policy: Policy, environment: Environment, first_seed: int, live: Live
) -> list[float]:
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


AGENT, BEST = "['agent']", "['best']"  # how the names of their arrays start


class Saved(NamedTuple):
    trail: Trail
    encoder: Encoder
    scale: RewardScale
    agent: Arrays
    evaluated: int  # the step of the last trial
    best: Trial | None


def save_live(path: Path, saved: Saved) -> None:
    arrays = {f"{AGENT}[{name!r}]": array for name, array in saved.agent.items()}
    note: dict[str, Any] = {
        "trail": asdict(saved.trail),
        "encoder": saved.encoder.model_dump(mode="json"),
        "scale": saved.scale._asdict(),
        "evaluated": saved.evaluated,
        "shapes": {name: np.shape(array) for name, array in saved.agent.items()},
    }
    if best := saved.best:
        arrays[BEST] = np.frombuffer(best.policy.model, np.uint8)
        manifest = best.policy.manifest.model_dump(mode="json")
        note["best"] = {"step": best.step, "score": best.score, "manifest": manifest}
    save_checkpoint(path, arrays, note)


def load_live(path: Path) -> Saved:
    with opened_checkpoint(path) as (arrays, note):
        agent = {name: arrays[f"{AGENT}[{name!r}]"] for name in note["shapes"]}
        if best := note.get("best"):
            policy = assemble(Manifest.model_validate(best["manifest"]), arrays[BEST].tobytes())
            best = Trial(policy, best["step"], best["score"])
        encoder, scale = Encoder.model_validate(note["encoder"]), RewardScale(**note["scale"])
        return Saved(Trail(**note["trail"]), encoder, scale, agent, note["evaluated"], best)


REPORTS = 100  # lines of metrics in a run
CHECKPOINT_SECONDS = 5.0
CHECKPOINT_SHARE = 0.05  # of the time, at most, since a replay can be large
SHOW_SECONDS = 0.2


class Loop:
    def __init__(
        self,
        environment: Environment,
        config: LiveConfig,
        workspace: Workspace,
        make_agent: Callable[[Problem], Agent],
        publish: Callable[[Policy], None],
    ) -> None:
        self.environment, self.config, self._workspace = environment, config, workspace
        self._make_agent, self._publish = make_agent, publish
        self._random = np.random.default_rng(config.seed)
        # Far from the small seeds that `rollout` uses, and from each other.
        first, self._trial_seed, self._final_seed = self._random.integers(2**20, 2**30, 3).tolist()
        self.walk = Walk(environment, first, Trail())
        self.best: Trial | None = None
        self._evaluated = 0
        self._whole = False  # whether the agent and the walk agree, as a checkpoint needs
        self._place = ""  # for messages, during a trial
        self._save_at = self._show_at = 0.0

    def run(self) -> tuple[Trial, list[float]]:
        """The best policy, and its returns in episodes that had no part in choosing it."""
        try:
            self._start()
            self._learn()
            best = self._try_out()
            self._publish(best.policy)
            return best, self._play(best.policy, self._final_seed)
        except EnvironmentFaultError as fault:
            place = self._place or f"step {self.walk.trail.steps + 1:,}"
            kept = ", and go on from the checkpoint with --resume" if self._whole else ""
            if self._whole and self.best is None:
                self._publish(self._export())
            raise InputError(
                f"{self.environment.name}, {place}: {fault}. Correct the environment{kept}."
            ) from fault.__cause__
        finally:
            if self._whole:
                self._save()

    def _start(self) -> None:
        if (path := self._workspace.checkpoint()) and path.exists():
            kept = load_live(path)
            if kept.trail.steps > self.config.steps:
                raise InputError(
                    f"--steps is {self.config.steps:,}, but the run has made {kept.trail.steps:,}. "
                    "Ask for more, or start again with --overwrite."
                )
            self.walk.trail, self.best, self._evaluated = kept.trail, kept.best, kept.evaluated
            self._set_up(kept.encoder, kept.scale)
            self.agent.restore(kept.agent)
        else:
            self._warm_up()
        self._whole = True

    def _warm_up(self) -> None:
        walk, taken = self.walk, []
        while walk.trail.steps < min(self.config.live.warmup, self.config.steps):
            observation = walk.observation or walk.begin()
            walk.choose(action := self._at_random(walk.available(observation)))
            taken.append((observation, action, outcome := walk.take()))
            walk.count(outcome)
            self._tick()
        columns = self.environment.columns
        seen = np.array([observation.values for observation, *_ in taken], float)
        flow = np.array([outcome[1:] for *_, outcome in taken], float).reshape(-1, 3)
        scale = reward_scale(flow[:, 0], flow[:, 1] > 0, flow[:, 2] > 0, self.config.gamma)
        self._set_up(encoder_for(columns, seen.reshape(-1, len(columns))), scale)
        for observation, action, outcome in taken:
            self.agent.observe(self._step(observation, self._encode(observation), action, outcome))

    def _at_random(self, available: Any) -> Any:
        if available is not None:
            return int(self._random.choice(np.flatnonzero(available)))
        return self._random.uniform(-1, 1, self.environment.action_count).astype(np.float32)

    def _set_up(self, encoder: Encoder, scale: RewardScale) -> None:
        gamma = self.config.gamma
        actions, self._scale = self.environment.actions, scale
        self.problem = Problem(encoder, actions, gamma, one_step=gamma == 0, **scale._asdict())
        self.agent = self._make_agent(self.problem)

    def _encode(self, observation: Observation) -> NDArray[np.float32]:
        return self.problem.encoder.encode_row(self.environment.cells(observation))

    def _step(
        self, observation: Observation, state: NDArray[np.float32], action: Any, after: Reaction
    ) -> Step:
        available, following = self.walk.available, self._encode(after.observation)
        ahead = following, available(after.observation), after.terminal, after.last
        return Step(state, available(observation), action, after.reward, *ahead)

    def _learn(self) -> None:
        walk, trail, agent, config = self.walk, self.walk.trail, self.agent, self.config
        every = config.live.evaluate_every
        state = walk.observation and self._encode(walk.observation)
        while trail.steps < config.steps:
            if (observation := walk.observation) is None or state is None:
                # One environment serves for trials too, so they wait for an episode to end.
                idle = not trail.actions and trail.chosen is None
                if idle and trail.steps // every > self._evaluated // every:
                    self._try_out()
                state = self._encode(observation := walk.begin())
            if trail.chosen is None:
                self._whole = False
                action = agent.act(
                    state, walk.available(observation), config.exploration.at(trail.steps)
                )
            else:
                action = np.asarray(trail.chosen)[()]  # an index, or an array
            walk.choose(action)
            self._whole = True
            step = self._step(observation, state, action, outcome := walk.take())
            self._whole = False
            agent.observe(step)
            walk.count(outcome)
            state, self._whole = step.next_state, True
            self._tick()

    def _tick(self) -> None:
        trail, now = self.walk.trail, time.monotonic()
        if self._whole and trail.steps % max(1, self.config.steps // REPORTS) == 0:
            self._workspace.record(
                "update",
                steps=trail.steps,
                episodes=trail.episodes,
                exploration=self.config.exploration.at(trail.steps),
                mean_return=fmean(trail.recent) if trail.recent else None,
                **self.agent.figures(),
            )
            trail.recent = []
        if now > self._show_at:
            best = f" (best return {self.best.score:,.4g})" if self.best else ""
            advance(f"Learning in {self.environment.name}{best}", trail.steps, self.config.steps)
            self._show_at = now + SHOW_SECONDS
        if self._whole and now > self._save_at:
            self._save()
            spent = time.monotonic() - now
            self._save_at = now + max(CHECKPOINT_SECONDS, spent / CHECKPOINT_SHARE)

    def _export(self) -> Policy:
        return exported(self.agent.export(), self.problem, self.environment, self.config.sampler)

    def _play(self, policy: Policy, first_seed: int) -> list[float]:
        self._place = f"in an evaluation episode after step {self.walk.trail.steps:,}"
        returns = play_trial(policy, self.environment, first_seed, self.config.live)
        self._place = ""
        return returns

    def _try_out(self) -> Trial:
        """A tie goes to the later policy, which has learned more."""
        step, policy = self.walk.trail.steps, self._export()
        if self.best and step == self._evaluated:
            return self.best
        returns = self._play(policy, self._trial_seed)
        trial = Trial(policy, step, fmean(returns))
        if self.best is None or trial.score >= self.best.score:
            self.best = trial
            self._publish(policy)
        self._evaluated = step
        figures = {"mean_return": trial.score, "episodes": len(returns), "best": self.best is trial}
        self._workspace.record("evaluation", steps=step, **figures)
        return self.best

    def _save(self) -> None:
        if path := self._workspace.checkpoint():
            self._whole = False  # a diverged agent refuses, and must not be asked again
            agent = self.agent.snapshot()
            kept = self.walk.trail, self.problem.encoder, self._scale, agent
            save_live(path, Saved(*kept, self._evaluated, self.best))
            self._whole = True

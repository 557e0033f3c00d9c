"""The settings of a live run."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field

from nextbest.policy.samplers import Sampler
from nextbest.settings import Settings

FAINTEST = 1e-3  # an exponential fall never reaches 0


class Exploration(Settings):
    """For choices, the share made at random. For amounts, the noise, in halves of the range."""

    start: float = Field(1.0, ge=0, le=1)
    end: float = Field(0.05, ge=0, le=1)
    steps: int = Field(ge=0)
    shape: Literal["linear", "exponential"] = "linear"
    hold: int = Field(1, ge=1)  # steps that share a random draw, so that exploring gains momentum

    def at(self, step: int) -> float:
        if step >= self.steps:
            return self.end
        share = step / self.steps
        if self.shape == "linear":
            return self.start + (self.end - self.start) * share
        return float(self.start ** (1 - share) * max(self.end, FAINTEST) ** share)


class Live(Settings):
    warmup: int = Field(ge=0)  # random steps, from which observations and rewards are scaled
    replay: int | None = Field(None, ge=1)  # steps remembered; by default, as many as fit
    train_every: int = Field(16, ge=1, le=100_000)
    updates_per_step: float = Field(0.5, ge=1e-4, le=1000)
    evaluate_every: int = Field(ge=1)
    evaluate_episodes: int | None = Field(None, ge=1)  # by default, more where they are short
    max_steps: int | None = Field(None, ge=1)  # of an episode, beside the environment's own limit


class Outline(Settings):
    """A config file before its sections are read."""

    steps: int = Field(50_000, ge=1, lt=2**31)
    gamma: float = Field(0.99, ge=0, le=1)
    seed: int = Field(0, ge=0, lt=2**31)
    learner: Mapping[str, Any] = {}
    live: Mapping[str, Any] = {}
    exploration: Mapping[str, Any] = {}
    sampler: Mapping[str, Any] = {}


class LiveConfig(Settings):
    """Every setting but the learner's, with the defaults filled in."""

    steps: int
    gamma: float
    seed: int
    live: Live
    exploration: Exploration
    sampler: Sampler


def with_defaults(outline: Outline) -> LiveConfig:
    steps = outline.steps
    live = {"warmup": min(1000, -(-steps // 10)), "evaluate_every": max(1000, steps // 10)}
    return LiveConfig(
        steps=steps,
        gamma=outline.gamma,
        seed=outline.seed,
        live=Live.parse({**live, **outline.live}, "live"),
        exploration=Exploration.parse({"steps": steps // 5, **outline.exploration}, "exploration"),
        sampler=Sampler.parse(outline.sampler, "sampler"),
    )

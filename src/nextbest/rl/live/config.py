"""The settings of a live run."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field

from nextbest.policy.samplers import Sampler
from nextbest.settings import Settings

FAINTEST = 1e-3  # an exponential fall never reaches 0


class Exploration(Settings):
    """For choices, the share made at random. For amounts, the noise, in halves of the range.

    Attributes:
        start: How much there is at first. `sac` and `reinforce` draw from their own policy instead.
        end: How much there is in the end.
        steps: Over how many it falls; by default, a fifth of the run.
        shape: "linear" or "exponential".
        hold: Steps for which a random draw is kept. It helps where progress needs momentum.
    """

    start: float = Field(1.0, ge=0, le=1)
    end: float = Field(0.05, ge=0, le=1)
    steps: int = Field(ge=0)
    shape: Literal["linear", "exponential"] = "linear"
    hold: int = Field(1, ge=1)

    def at(self, step: int) -> float:
        if step >= self.steps:
            return self.end
        share = step / self.steps
        if self.shape == "linear":
            return self.start + (self.end - self.start) * share
        return float(self.start ** (1 - share) * max(self.end, FAINTEST) ** share)


class Live(Settings):
    """The loop of a live run.

    Attributes:
        warmup: Random steps at the start; by default a tenth of the run, up to 1,000.
        replay: Steps remembered; by default 1,000,000, or what fits in 128 MB.
        train_every: Steps between bursts of updates. `reinforce` also waits for an episode's end.
        updates_per_step: How many updates are made, on average.
        evaluate_every: Steps between evaluations; by default a tenth of the run, at least 1,000.
        evaluate_episodes: By default 10; more if they are short, and fewer if very long.
        max_steps: Cuts an episode off; by default, the environment's own limit does.
    """

    warmup: int = Field(ge=0)
    replay: int | None = Field(None, ge=1)
    train_every: int = Field(16, ge=1, le=100_000)
    updates_per_step: float = Field(0.5, ge=1e-4, le=1000)
    evaluate_every: int = Field(ge=1)
    evaluate_episodes: int | None = Field(None, ge=1)
    max_steps: int | None = Field(None, ge=1)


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

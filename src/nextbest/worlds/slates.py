"""A feed shows three of eight videos, and the user watches one or none.

Clickbait is taken most and pays as well as anything, but it tires users, and tired users leave.
Calm videos rest them. So ranking by clicks earns the most now and the least in the end.
"""

from collections.abc import Callable
from functools import cache
from itertools import permutations, product
from typing import Any

import numpy as np
import polars as pl
from scipy.special import softmax

from nextbest.arrays import Floats, Indices
from nextbest.data.layout import AVAILABLE
from nextbest.policy.items import SlatePolicy
from nextbest.policy.samplers import Sampler, sample_index

COLUMNS: dict[str, Any] = {
    "episode": "user",
    "time": "page",
    "action": "slate",
    "clicked": "clicked",
    "reward": "minutes",
    "available": "candidates",
    "propensity": "chance",
}
TOPICS = ("food", "music", "sport", "travel")
STYLES = ("bait", "shock", "news", "chat", "guide", "story")
DEVICES = ("phone", "laptop")  # it changes nothing
VIDEOS = np.array([f"{topic}-{style}" for topic in TOPICS for style in STYLES])
APPEAL = np.tile([0.5, 0.2, -0.7, -0.9, -1.2, -1.5], len(TOPICS))  # as a logit
MINUTES = np.tile([5.0, 5.0, 4.0, 3.0, 5.0, 6.0], len(TOPICS))
TIRING = np.tile([2, 2, 0, 0, -1, -1], len(TOPICS))
FAVOURITE = 1.2  # is added to the logit of a video on the user's own topic
NOTICE = np.array([0.0, -0.2, -0.4])  # and this, by its place
LEAVING = np.array([0.2, 0.22, 0.27, 0.35, 0.45, 0.55])  # after a page, by fatigue
FIRST_FATIGUE = np.array([0.4, 0.3, 0.2, 0.1, 0, 0])
OFFERED, SIZE = 8, len(NOTICE)
# Each page offers one of these sets of candidates, so that true values are finite sums.
SHELVES = np.sort(np.random.default_rng(0).random((48, len(VIDEOS))).argsort()[:, :OFFERED])

# From rows as the log has them and their candidates, to scores and the sampler that serves them.
Rule = Callable[[pl.DataFrame, Indices], tuple[Floats, Sampler]]


def appeal(rows: pl.DataFrame, videos: Indices) -> Floats:
    taste = rows["taste"].cast(pl.Enum(TOPICS)).to_physical().to_numpy()
    return np.asarray(APPEAL[videos] + FAVOURITE * (videos // len(STYLES) == taste[:, None]))


def outcomes(rows: pl.DataFrame, slates: Indices) -> Floats:
    """The chance of each place being taken, and then that of none."""
    logits = np.column_stack([appeal(rows, slates) + NOTICE, np.zeros(len(rows))])
    return np.asarray(softmax(logits, axis=1))


def tired(fatigue: Indices, videos: Indices) -> Indices:
    return np.asarray(np.clip(fatigue + TIRING[videos], 0, len(LEAVING) - 1))


def logging_rule(rows: pl.DataFrame, videos: Indices) -> tuple[Floats, Sampler]:
    """Leans towards what is clicked, and is quite random."""
    return appeal(rows, videos), Sampler(name="softmax", temperature=3)


def random_rule(rows: pl.DataFrame, videos: Indices) -> tuple[Floats, Sampler]:
    return np.zeros(videos.shape), Sampler(name="top-k", epsilon=1)


def click_rule(rows: pl.DataFrame, videos: Indices) -> tuple[Floats, Sampler]:
    """Ranks by the true chance of a click."""
    return appeal(rows, videos), Sampler(name="top-k")


def rule_of(policy: Any) -> Rule:
    """A policy as it is served. Its log must have had every video."""
    assert isinstance(policy, SlatePolicy)
    places = np.array([policy.catalogue.indices[name] for name in VIDEOS], np.int32)

    def rule(rows: pl.DataFrame, videos: Indices) -> tuple[Floats, Sampler]:
        listed = pl.Series(AVAILABLE, places[videos]).arr.to_list()
        scores = np.empty(videos.shape)
        for some, _, outputs in policy.scored(
            policy.typed(rows).with_columns(listed), policy.catalogue
        ):
            scores[some] = outputs["scores"]
        return scores, policy.manifest.sampler

    return rule


def _listed(videos: Indices) -> pl.Series:
    return pl.Series(VIDEOS).gather(videos.ravel()).reshape(videos.shape).arr.join("|")


def simulate(episodes: int, seed: int = 0, rule: Rule = logging_rule) -> pl.DataFrame:
    random = np.random.default_rng(seed)
    users = pl.DataFrame(
        {
            "user": np.arange(1, episodes + 1),
            "taste": random.choice(TOPICS, episodes),
            "device": random.choice(DEVICES, episodes),
            "fatigue": random.choice(len(LEAVING), episodes, p=FIRST_FATIGUE),
        }
    )
    pages: list[pl.DataFrame] = []
    while len(users):
        videos = SHELVES[random.integers(len(SHELVES), size=len(users))]
        scores, sampler = rule(users, videos)
        places, chance = sampler.select_slates(scores, np.ones(videos.shape, bool), SIZE, random)
        slates = np.take_along_axis(videos, places, axis=1)
        place = sample_index(outcomes(users, slates), random)
        watched, video = place < SIZE, slates[np.arange(len(users)), place % SIZE]
        minutes = watched * MINUTES[video] * random.gamma(4, 1 / 4, len(users))
        pages.append(
            users.with_columns(
                page=len(pages) + 1,
                candidates=_listed(videos),
                slate=_listed(slates),
                chance=chance,
                clicked=pl.when(pl.Series(watched)).then(pl.Series(VIDEOS).gather(video)),
                minutes=minutes.round(2),
            )
        )
        fatigue = users["fatigue"].to_numpy()
        fatigue = np.where(watched, tired(fatigue, video), fatigue)
        users = users.with_columns(fatigue=fatigue).filter(
            random.random(len(users)) >= LEAVING[fatigue]
        )
    return pl.concat(pages).select("user", "page", pl.exclude("user", "page")).sort("user", "page")


@cache
def _pages() -> tuple[pl.DataFrame, Indices, Indices, Floats]:
    """Every page that can occur, its candidates, every slate of places, and their outcomes."""
    states = product(TOPICS, DEVICES, range(len(LEAVING)), range(len(SHELVES)))
    rows = pl.DataFrame(list(states), ["taste", "device", "fatigue", "shelf"], orient="row")
    videos, slates = SHELVES[rows["shelf"]], np.array(list(permutations(range(OFFERED), SIZE)))
    chances = np.stack([outcomes(rows, videos[:, slate]) for slate in slates], axis=1)
    return rows.drop("shelf"), videos, slates, chances


def true_value(rule: Rule | None, gamma: float = 0.99) -> float:
    """A rule's mean return, by solving its Bellman equations. None is the optimum."""
    rows, videos, slates, chances = _pages()
    if rule is not None:
        scores, sampler = rule(rows, videos)
        everything = np.ones(videos.shape, bool)
        each = (np.broadcast_to(slate, (len(rows), SIZE)) for slate in slates)
        served = np.column_stack([sampler.slate_probabilities(scores, everything, s) for s in each])
        return _start(_values(served, gamma))
    values = np.zeros(len(rows) // len(SHELVES))
    while True:  # policy iteration
        minutes, after, staying = _consequences()
        q = (minutes + gamma * staying * values[after])[:, _with_none(slates)]
        best = np.eye(len(slates))[(chances * q).sum(axis=2).argmax(axis=1)]
        before, values = values, _values(best, gamma)
        if np.allclose(before, values):
            return _start(values)


def _with_none(slates: Indices) -> Indices:
    return np.column_stack([slates, np.full(len(slates), OFFERED)])


def _consequences() -> tuple[Floats, Indices, Floats]:
    """For each page's candidates, then for none: minutes, next state, and the chance of staying."""
    rows, videos, _, _ = _pages()
    fatigue, state = rows["fatigue"].to_numpy()[:, None], np.arange(len(rows)) // len(SHELVES)
    after = np.column_stack([tired(fatigue, videos), fatigue])
    minutes = np.column_stack([MINUTES[videos], np.zeros(len(rows))])
    return minutes, state[:, None] - fatigue + after, 1 - LEAVING[after]


def _values(served: Floats, gamma: float) -> Floats:
    """Of each state, before its candidates are drawn, given each slate's chance on each page."""
    _, _, slates, chances = _pages()
    minutes, after, staying = _consequences()
    spread = np.eye(OFFERED + 1)[_with_none(slates)].reshape(-1, OFFERED + 1)
    taken = (served[..., None] * chances).reshape(len(served), -1) @ spread / len(SHELVES)
    state = np.arange(len(served)) // len(SHELVES)
    moves = np.zeros((state.max() + 1,) * 2)
    np.add.at(moves, (state[:, None], after), taken * staying)
    rewards = np.bincount(state, (taken * minutes).sum(axis=1))
    return np.asarray(np.linalg.solve(np.eye(len(moves)) - gamma * moves, rewards), float)


def _start(values: Floats) -> float:
    return float(values.reshape(-1, len(LEAVING)).mean(axis=0) @ FIRST_FATIGUE)


def gain(rule: Rule, gamma: float = 0.99) -> float:
    """0 for the logging rule, and 1 for the optimum."""
    logged = true_value(logging_rule, gamma)
    return (true_value(rule, gamma) - logged) / (true_value(None, gamma) - logged)

"""Do two commits give the same predictions, verdicts and losses?

Every learner and kind of action runs on fixed seeds. A move or a rename must change nothing.
"""

import json
from functools import partial

import numpy as np
import polars as pl

import nextbest
from benchmarks.jobs import Case
from benchmarks.table import markdown
from benchmarks.worlds.generated import Generated
from nextbest.worlds import lending, pricing, slates

PARTS = ("predictions", "verdict", "losses")
NETWORK = {"updates": 250, "hidden": [16]}
ESTIMATED = {"propensity": None, "ignore": "chance"}
ITEMS = pl.DataFrame({"funder": lending.FUNDERS, "pays": lending.MARGINS})
LOGS = {
    "lending": (lending, 600, {}),
    "estimated": (lending, 600, ESTIMATED),
    "items": (lending, 600, {"action_features": ITEMS}),
    "estimated-items": (lending, 600, ESTIMATED | {"action_features": ITEMS}),
    "pricing": (pricing, 1500, {}),
    "estimated-pricing": (pricing, 1500, {"propensity": None, "ignore": "density"}),
    "slates": (slates, 400, {}),
}
SCRIPTED = {"horizon": 4, "rule": "script", "straying": 0.5, "propensities": True, "useless": 2}
GENERATED = {
    "one-step": Generated.draw(0, one_step=True, actions=3, noise=0.5, tails="normal", useless=2),
    "scripted": Generated.draw(1, noise=0.5, late=False, **SCRIPTED),
    "hidden": Generated.draw(1, noise=0.5, late=False, hidden=True, tiring=0.4, **SCRIPTED),
}
PRIORITISED = NETWORK | {"name": "dqn", "priorities": True, "n_step": 3, "conservative": 0.1}
# Each log, and the keywords of `train`.
TRAINED = {
    **{
        f"lending/{name}": {"learner": name}
        for name in ("blend", "rules", "trees", "table", "lspi", "single", "clone")
    },
    **{
        f"{log}/{name}": {"learner": NETWORK | {"name": name}}
        for log, names in {
            "lending": ("dqn", "c51", "qr-dqn", "reinforce"),
            "estimated": ("reinforce",),
            "items": ("dqn",),
            "pricing": ("ddpg", "td3", "sac"),
            "slates": ("slate-q",),
        }.items()
        for name in names
    },
    "lending/prioritised": {"learner": PRIORITISED},
    "lending/limits": {"limit": ["atlas=0.1", "birch=0.2"]},
    "estimated/auto": {},
    "pricing/blend": {"learner": "blend"},
    "one-step/blend": {"learner": "blend"},
    "one-step/rules": {"learner": "rules"},
    "one-step/limits": {"costs": {1: 0.1, 2: 0.2}, "budget": 0.05},
    "hidden/history": {"history": True},
    "scripted/cautious": {"cautious": True},
}
RULES = [
    *((log, {"uniform": True}) for log in LOGS),
    *((log, {"always": "north"}) for log in ("lending", "estimated", "items")),
    ("lending", {"choice": "funder"}),
    ("pricing", {"always": 55}),
    ("pricing", {"choice": "rival_price"}),
    ("slates", {"choice": "slate"}),
]
LIVE = {"dqn": "CartPole-v1", "reinforce": "CartPole-v1", "sac": "Pendulum-v1"}
LIVE |= {"lspi": "nextbest/Chain4-v0"}


def read(name, first_rounds=False):
    if name in GENERATED:
        table = GENERATED[name].simulate(1500)
        return table, nextbest.read_log(table, **GENERATED[name].columns)
    world, episodes, columns = LOGS[name]
    table = world.simulate(episodes, 1)
    if first_rounds and world is lending:  # the surest funder is open to everyone then
        table = table.filter(round=1)
    return table, nextbest.read_log(table, **world.COLUMNS | columns)


def losses(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [line["loss"] for line in lines if "loss" in line]


def trained(name, settings, _, folder):
    table, log = read(name)
    run = nextbest.train(log, folder, **settings)
    rows, policy = table.head(40), nextbest.load(folder, seed=0)
    decisions = [policy.decide(row) for row in rows.to_dicts()]
    return {
        "predictions": [policy.predict(rows).rows(), [[*d.scores.values()] for d in decisions]],
        "verdict": run.evaluation.to_dict(),
        "losses": losses(folder),
    }


def judged(name, rule, *_):
    return {"verdict": nextbest.evaluate(read(name, "always" in rule)[1], **rule).to_dict()}


def played(learner, _, folder):
    run = nextbest.online(LIVE[learner], folder, learner=learner, steps=600)
    return {"predictions": run.returns, "losses": losses(folder)}


CASES = {
    **{
        f"train/{name}": Case(partial(trained, name.split("/")[0], settings))
        for name, settings in TRAINED.items()
    },
    **{
        f"evaluate/{log}/{next(iter(rule))}": Case(partial(judged, log, rule))
        for log, rule in RULES
    },
    **{f"online/{learner}": Case(partial(played, learner)) for learner in LIVE},
}


def leaves(value, path=""):
    """Each plain value within, by its path."""
    if not isinstance(value, dict | list):
        return {path: value}
    inner = value.items() if isinstance(value, dict) else enumerate(value)
    return {at: leaf for key, each in inner for at, leaf in leaves(each, f"{path}/{key}").items()}


def difference(old, new):
    """In words. Of the new answer, only the fields that the old one had are compared."""
    if isinstance(old, dict):
        new = {key: new.get(key) for key in old}
    if old == new:
        return "same"
    old, new = leaves(old), leaves(new)
    paths = [at for at in old | new if old.get(at, ...) != new.get(at, ...)]
    numbers = [at for at in paths if all(isinstance(x.get(at), float) for x in (old, new))]
    if others := [at for at in paths if at not in numbers]:
        return f"differs in {len(paths)} places, such as {others[0]}"
    size = np.mean([abs(x) for x in old.values() if isinstance(x, float)] or [1]) or 1
    gap = max((abs(old[at] - new[at]) for at in numbers), default=0)
    return f"differs by up to {gap / size:.1g} of the mean figure"


def differences(jobs):
    """For each job of another contender: the job, and how each part of this checkout's differs."""
    own = {job.name: job.result() for job in jobs if job.who == jobs[0].who}
    for job in (job for job in jobs if job.who != jobs[0].who):
        if (old := job.result()) and (new := own[job.name]):
            yield job, [difference(old[part], new[part]) if part in old else "" for part in PARTS]


def comparison(jobs):
    rows = ([job.name, job.who.label, *parts] for job, parts in differences(jobs))
    return markdown(["case", "beside", *PARTS], rows)


def are_same(jobs):
    return all(part in ("same", "") for _, parts in differences(jobs) for part in parts)

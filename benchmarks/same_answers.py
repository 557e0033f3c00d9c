"""Do this checkout and a release give the same predictions, verdicts and losses?

Every learner and kind of action runs on fixed seeds, through the public interface alone. A move or
a rename must change nothing. The release's answers are recorded once, in .peers/.
"""

import argparse
import json
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

import nextbest
from benchmarks.common import PEER_HOME, RELEASE, ROOT, measure, print_table, release
from nextbest.worlds import lending, pricing, slates

NETWORK = {"updates": 250, "hidden": [16]}
ESTIMATED = {"propensity": None, "ignore": "chance"}
ITEMS = pl.DataFrame({"funder": lending.FUNDERS, "pays": lending.MARGINS})
LOGS = {
    "lending": (lending, 600, {}),
    "estimated": (lending, 600, ESTIMATED),
    "items": (lending, 600, {"action_features": ITEMS}),
    "estimated items": (lending, 600, ESTIMATED | {"action_features": ITEMS}),
    "pricing": (pricing, 1500, {}),
    "estimated pricing": (pricing, 1500, {"propensity": None, "ignore": "density"}),
    "slates": (slates, 400, {}),
}
LEARNERS = [
    *(("lending", {"name": name}) for name in ("trees", "table", "lspi", "single", "clone")),
    *(("lending", NETWORK | {"name": name}) for name in ("dqn", "c51", "qr-dqn", "reinforce")),
    ("lending", NETWORK | {"name": "dqn", "priorities": True, "n_step": 3, "conservative": 0.1}),
    ("estimated", {"name": "auto"}),
    ("estimated", NETWORK | {"name": "reinforce"}),
    ("items", NETWORK | {"name": "dqn"}),
    *(("pricing", NETWORK | {"name": name}) for name in ("ddpg", "td3", "sac")),
    ("slates", NETWORK | {"name": "slate-q"}),
]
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
    world, episodes, columns = LOGS[name]
    table = world.simulate(episodes, 1)
    if first_rounds and world is lending:  # the surest funder is open to everyone then
        table = table.filter(round=1)
    return table, nextbest.read_log(table, **world.COLUMNS | columns)


def losses(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [line["loss"] for line in lines if "loss" in line]


def trained(name, learner, folder):
    table, log = read(name)
    run = nextbest.train(log, folder, learner=learner, overwrite=True)
    rows, policy = table.head(40), nextbest.load(folder, seed=0)
    decisions = [policy.decide(row) for row in rows.to_dicts()]
    return {
        "predictions": [policy.predict(rows).rows(), [[*d.scores.values()] for d in decisions]],
        "verdict": run.evaluation.to_dict(),
        "losses": losses(folder),
    }


def played(learner, folder):
    run = nextbest.online(LIVE[learner], folder, learner=learner, steps=600, overwrite=True)
    return {"predictions": run.returns, "losses": losses(folder)}


def answers(words):
    """Of the cases whose names hold any of these words."""
    with TemporaryDirectory() as scratch:
        folder, cases = Path(scratch), {}
        for log, learner in LEARNERS:
            name = f"train {log}: {learner['name']}" + ", prioritised" * ("priorities" in learner)
            cases[name] = lambda log=log, learner=learner: trained(log, learner, folder)
        for log, rule in RULES:
            cases[f"evaluate {log}: {next(iter(rule))}"] = lambda log=log, rule=rule: {
                "verdict": nextbest.evaluate(read(log, "always" in rule)[1], **rule).to_dict()
            }
        for learner in LIVE:
            cases[f"online: {learner}"] = lambda learner=learner: played(learner, folder)
        return {name: case() for name, case in cases.items() if any(w in name for w in words)}


def leaves(value):
    if isinstance(value, dict | list):
        inner = value.values() if isinstance(value, dict) else value
        return [leaf for each in inner for leaf in leaves(each)]
    return [value]


def difference(old, new):
    """In words. Of the new answer, only the fields that the release had are compared."""
    if isinstance(old, dict):
        new = {key: new.get(key) for key in old}
    if old == new:
        return "same"
    pairs = zip(leaves(old), leaves(new), strict=False)
    numbers = np.array([pair for pair in pairs if all(isinstance(x, float) for x in pair)])
    gaps = np.abs(np.diff(numbers)) / (np.abs(numbers).mean() or 1) if len(numbers) else [0]
    return f"differs by up to {np.max(gaps):.1g} of the mean figure"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=[""], help="run only cases with one of these")
    parser.add_argument("--release", default=RELEASE, metavar="COMMIT")
    parser.add_argument("--print", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.print:
        print(json.dumps(answers(options.words)))
        return
    script = "-m", "benchmarks.same_answers", "--print"
    record = PEER_HOME / f"{options.release}-answers.json"
    if not record.exists():
        record.write_text(json.dumps(measure(*script, checkout=release(options.release)).result))
    old, new = (
        json.loads(record.read_text()),
        measure(*script, *options.words, checkout=ROOT).result,
    )
    parts = ["predictions", "verdict", "losses"]
    rows = (
        [name, *(difference(old[name][part], now[part]) if part in now else "" for part in parts)]
        for name, now in new.items()
    )
    print_table(["case", *parts], rows)


if __name__ == "__main__":
    main()

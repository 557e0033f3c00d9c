"""How good the value learners' policies are, from logs whose answers are known.

python -m benchmarks.value_quality [--seeds 5] [--learners dqn,c51,qr-dqn] [--tasks lending]
"""

import argparse
import tempfile
from statistics import median

import nextbest
from benchmarks.common import DATA, ROOT, print_table
from nextbest.runs.config import read_toml
from nextbest.worlds import lending

CARTPOLE = ROOT / "examples/cartpole_log.toml"


def trained(log, learner, seed, config=None):
    """As a user would: 30% of the episodes are held out for the verdict."""
    with tempfile.TemporaryDirectory() as folder:
        return nextbest.train(log, folder, learner=learner, seed=seed, config=config).policy


def lending_gain(learner, seed):
    log = nextbest.read_log(lending.simulate(20_000, seed), **lending.COLUMNS)
    return lending.gain(lending.rule_of(trained(log, learner, seed)))


def cartpole_return(learner, seed):
    columns = read_toml(CARTPOLE)["columns"]
    log = nextbest.read_log(DATA / "reagent/cartpole_discrete.jsonl.gz", **columns)
    policy, order = trained(log, learner, seed, CARTPOLE), [f"state_features.{n}" for n in range(4)]
    return nextbest.rollout(policy, "CartPole-v1", observation=order, episodes=20).mean_return


TASKS = {
    "lending": ("lending, 20,000 episodes, default settings: gain", 0.9, lending_gain),
    "cartpole": ("ReAgent's CartPole log, with a config file: return", 300, cartpole_return),
}


def results(tasks, learners, seeds):
    for title, goal, score in map(TASKS.get, tasks):
        for learner in learners:
            scores = [score(learner, seed) for seed in range(seeds)]
            yield (
                title,
                learner,
                f"{median(scores):.3g}",
                goal,
                ", ".join(f"{s:.3g}" for s in scores),
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--learners", default="dqn")
    parser.add_argument("--tasks", default=",".join(TASKS))
    given = parser.parse_args()
    rows = results(given.tasks.split(","), given.learners.split(","), given.seeds)
    print_table(["task", "learner", "median", "goal", "each seed"], rows)

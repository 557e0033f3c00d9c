"""Returns of live learning on Gymnasium's classic tasks: the median over seeds of 100 episodes."""

import argparse
import sys
import time
from statistics import median
from tempfile import TemporaryDirectory

import nextbest
from benchmarks.common import ROOT, print_table

# For each task: the environment, the keywords of `online`, and the goal.
TASKS = {
    "dqn": ("CartPole-v1", {"learner": "dqn"}, 475),
    "c51": ("CartPole-v1", {"learner": "c51"}, 475),
    "qr-dqn": ("CartPole-v1", {"learner": "qr-dqn"}, 475),
    "reinforce": ("CartPole-v1", {"learner": "reinforce"}, 475),
    "acrobot": ("Acrobot-v1", {"config": ROOT / "examples/acrobot.toml"}, -80),
    "mountain-car": ("MountainCar-v0", {"config": ROOT / "examples/mountain_car.toml"}, -110),
    "ddpg": ("Pendulum-v1", {"learner": "ddpg", "steps": 20_000}, -170),
    "td3": ("Pendulum-v1", {"learner": "td3", "steps": 20_000}, -170),
    "sac": ("Pendulum-v1", {"learner": "sac", "steps": 20_000}, -170),
}


def row(task, seeds, episodes):
    env, settings, goal = TASKS[task]
    returns, seconds = [], []
    for seed in seeds:
        with TemporaryDirectory() as out:
            started = time.process_time()
            run = nextbest.online(env, out, seed=seed, **settings)
            seconds.append(time.process_time() - started)
            returns.append(nextbest.rollout(out, env, episodes=episodes).mean_return)
        found = f"{returns[-1]:.1f}, from step {run.best_step:,}, in {seconds[-1]:.0f} CPU seconds"
        print(f"{task}, seed {seed}: {found}", file=sys.stderr)
    each = ", ".join(f"{value:.1f}" for value in returns)
    learner = run.policy.manifest.learner
    return env, learner, f"{run.steps:,}", goal, f"{median(returns):.1f}", each


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5))
    parser.add_argument("--episodes", type=int, default=100)
    given = parser.parse_args()
    rows = [row(task, given.seeds, given.episodes) for task in given.tasks]
    print_table(["environment", "learner", "steps", "goal", "median", "each seed"], rows)


if __name__ == "__main__":
    main()

"""How good the default policy is, from column flags alone, and beside d3rlpy.

Each figure is the median over seeds, each with a log of its own where logs are simulated.
d3rlpy gets the same training episodes, already encoded and scaled, and its choices are masked.
"""

import argparse
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

import nextbest
from benchmarks import sepsis
from benchmarks.common import DATA, ROOT, measure, peer, print_table
from benchmarks.worlds import WORLDS
from nextbest.api.holdout import hold_out
from nextbest.features.graph import ROWS
from nextbest.learners.baselines import Single
from nextbest.learners.registry import parse_learner
from nextbest.maths.returns import scaled_reward
from nextbest.runs.config import Config
from nextbest.tables.layout import ACTION, EPISODE, LEARNED, REWARD, TERMINAL
from nextbest.training.dataset import prepare
from nextbest.training.fit import fit, to_policy
from nextbest.training.learner import Fitted
from nextbest.training.task import Task
from nextbest.worlds import lending

PEERS = ("DoubleDQN", "BCQ", "CQL")
FLEXIBILITY = 0.3  # d3rlpy's default: BCQ allows what is this likely, beside the likeliest


class Case(NamedTuple):
    log: Callable  # from a seed
    score: Callable  # from a policy
    goal: float | None = None
    gamma: float = 0.99


def simulated(world, episodes, seed):
    return nextbest.read_log(world.simulate(episodes, seed), **world.COLUMNS)


def cartpole(seed):
    return nextbest.read_log(
        DATA / "reagent" / "cartpole_discrete.jsonl.gz",
        episode="mdp_id",
        time="sequence_number",
        action="action",
        reward="reward",
        available="possible_actions",
        features="state_features*",
        max_steps=200,
    )


def balanced(policy):
    return nextbest.rollout(policy, "CartPole-v1", observation="0,1,2,3", episodes=30).mean_return


def lending_case(episodes, goal):
    return Case(
        partial(simulated, lending, episodes), lambda p: lending.gain(lending.rule_of(p)), goal
    )


def sepsis_case(episodes, goal, gamma):
    def score(policy):
        return sepsis.gain(sepsis.chances_of(policy), gamma)

    return Case(partial(simulated, sepsis, episodes), score, goal, gamma)


def world_case(world):
    return Case(
        lambda seed: nextbest.read_log(world.simulate(seed), **world.columns),
        lambda policy: world.gain(world.rule_of(policy)),
    )


def cases(sepsis_gamma):
    return {
        "lending 5,000": lending_case(5_000, 0.90),
        "lending 20,000": lending_case(20_000, 0.95),
        "sepsis 20,000": sepsis_case(20_000, 0.35, sepsis_gamma),
        "sepsis 100,000": sepsis_case(100_000, 0.70, sepsis_gamma),
        "cartpole": Case(cartpole, balanced, 300),
    } | {f"other: {name}": world_case(world) for name, world in WORLDS.items()}


def training_data(case, seed):
    """What `train` learns from. The verdict is not needed, since the truth is known."""
    return prepare(hold_out(case.log(seed), Config(seed=seed)).learned, case.gamma)


def d3rlpy_policies(data, updates, seed):
    rows, problem = data.log.sample(data.log.size.rows), data.problem
    ends = (rows[EPISODE] != rows[EPISODE].shift(-1)).fill_null(True).to_numpy()
    terminal = rows[TERMINAL].to_numpy()
    with TemporaryDirectory() as folder:
        path = Path(folder) / "log.npz"
        np.savez(
            path,
            observations=problem.encoder.encode(rows),
            actions=rows[ACTION].fill_null(0).to_numpy(),
            rewards=scaled_reward(
                rows[REWARD].to_numpy(), problem.gamma * ~terminal, problem.offset, problem.scale
            )
            * rows[LEARNED].to_numpy(),
            terminals=terminal,
            timeouts=ends & ~terminal,
            gamma=problem.gamma,
            action_size=problem.action_count,
        )
        measure(ROOT / "benchmarks/auto_d3rlpy.py", path, updates, seed, python=peer("d3rlpy"))
        nets = {n: list(np.load(f"{path}.{n}.npz").values()) for n in (*PEERS, "imitator")}

    def network(graph, tensor, name):
        for at in range(0, len(nets[name]), 2):
            tensor = graph.op("Relu", tensor) if at else tensor
            tensor = graph.op("Gemm", tensor, *nets[name][at : at + 2], transB=1)
        return tensor

    def to_onnx(name, graph, state):
        scores = network(graph, state, name)
        if name == "BCQ":
            logits = network(graph, state, "imitator")
            behind = graph.op("Sub", logits, graph.op("ReduceMax", logits, graph.integers([1])))
            allowed = graph.op("Greater", behind, np.log(FLEXIBILITY))
            scores = graph.op("Where", allowed, scores, graph.op("Sub", scores, 100))
        return {"scores": (scores, (ROWS, "actions"))}

    return {n: to_policy(Fitted(Single(name=n), partial(to_onnx, n)), data) for n in PEERS}


def row(name, case, options):
    scores, winners, seconds, peers = [], Counter(), [], {each: [] for each in PEERS}
    for seed in range(options.seeds):
        data, started = training_data(case, seed), time.process_time()
        fitted = fit(parse_learner({"name": options.learner}), Task(data, seed))
        seconds.append(time.process_time() - started)
        scores.append(case.score(to_policy(fitted, data)))
        winners[fitted.learner.name] += 1
        if seed < options.peer_seeds:
            for each, policy in d3rlpy_policies(data, options.peer_updates, seed).items():
                peers[each].append(case.score(policy))
    return [
        name,
        case.goal or "",
        f"{np.median(scores):.3g} ({min(scores):.3g} to {max(scores):.3g})",
        ", ".join(f"{winner} {count}" for winner, count in winners.most_common()),
        f"{np.median(seconds):.1f}",
        *(f"{np.median(found):.3g}" if found else "" for found in peers.values()),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", nargs="*", default=["lending", "sepsis", "cartpole"])
    parser.add_argument("--learner", default="auto")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--peer-seeds", type=int, default=0, help="how many also run d3rlpy")
    parser.add_argument("--peer-updates", type=int, default=8000)
    parser.add_argument("--sepsis-gamma", type=float, default=0.99, help="to learn and to score")
    options = parser.parse_args()
    chosen = {
        name: case
        for name, case in cases(options.sepsis_gamma).items()
        if name.startswith(tuple(options.logs))
    }
    header = ["log", "goal", options.learner, "winners", "CPU seconds", *PEERS]
    print_table(header, (row(name, case, options) for name, case in chosen.items()))


if __name__ == "__main__":
    main()

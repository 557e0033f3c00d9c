"""Logs of the clinicians' policy in ICU-Sepsis, and the exact value of any policy there.

The model is by Choudhary, Gupta and Thomas (2024). A policy is a [713, 25] matrix of chances.
"""

from functools import cache

import numpy as np
import polars as pl

from benchmarks.common import DATA

STATES, ACTIONS, SURVIVAL = 713, 25, 714
FEATURES = [f"x{index}" for index in range(47)]
COLUMNS = {
    "episode": "patient",
    "action": "treatment",
    "reward": "survived",
    "propensity": "chance",
}


@cache
def model():
    with np.load(DATA / "icu_sepsis" / "dynamics.npz") as stored:
        return {name: stored[name] for name in stored if name != "r_mat"}


@cache
def _cumulative():
    return model()["tx_mat"][:STATES].cumsum(axis=2)


def clinicians():
    return model()["expert_policy"][:STATES]


def features(states=slice(STATES)):
    """The rows of these states; by default, one row for each."""
    return pl.DataFrame(model()["state_cluster_centers"][states], schema=FEATURES)


def simulate(episodes, seed=0, with_state=False):
    """`with_state` adds each row's state number, which a learner should not see."""
    random = np.random.default_rng(seed)

    def draw(totals):
        return (totals > random.random((len(totals), 1)) * totals[:, -1:]).argmax(axis=1)

    start = model()["d_0"]
    state = random.choice(len(start), episodes, p=start / start.sum())
    patient, steps = np.arange(episodes), []
    while len(patient):
        action = draw(clinicians()[state].cumsum(axis=1))
        after = draw(_cumulative()[state, action])
        row = {"patient": patient, "state": state, "treatment": action}
        outcome = {"chance": clinicians()[state, action], "survived": 1.0 * (after == SURVIVAL)}
        steps.append(pl.DataFrame(row | outcome))
        patient, state = patient[after < STATES], after[after < STATES]
    log = pl.concat(steps).sort("patient", maintain_order=True)
    log = log.hstack(features(log["state"].to_numpy()))
    return log if with_state else log.drop("state")


def action_values(policy, gamma=1.0):
    """Q of a policy, by solving its Bellman equation."""
    moves = model()["tx_mat"][:STATES]
    flow = np.einsum("sa,sat->st", policy, moves)
    values = np.linalg.solve(np.eye(STATES) - gamma * flow[:, :STATES], flow[:, SURVIVAL])
    return moves[:, :, SURVIVAL] + gamma * moves[:, :, :STATES] @ values


def true_value(policy, gamma=1.0):
    return float(model()["d_0"][:STATES] @ (policy * action_values(policy, gamma)).sum(axis=1))


@cache
def optimum(gamma=1.0):
    policy = clinicians()
    for _ in range(12):
        policy = np.eye(ACTIONS)[action_values(policy, gamma).round(10).argmax(axis=1)]
    return policy


def chances_of(policy):
    """A nextbest policy as it is served, as a matrix."""
    chances = np.zeros((STATES, ACTIONS))
    available = np.ones((STATES, len(policy.labels)), bool)
    chances[:, list(policy.labels)] = policy.probabilities(policy.typed(features()), available)
    return chances


def gain(chances, gamma=1.0):
    """0 for the clinicians, and 1 for the optimum."""
    logged = true_value(clinicians(), gamma)
    return (true_value(chances, gamma) - logged) / (true_value(optimum(gamma), gamma) - logged)

"""Are intervals as short as they can be? Beside exact bounds, and beside plain means on trials."""

import argparse

import numpy as np
import pandas as pd
import polars as pl
from scipy.special import ndtri, softmax
from scipy.stats import norm

import nextbest
from benchmarks.common import DATA, print_table
from nextbest.policies.samplers import sample_index

STATES, ACTIONS, GAMMA = 4, 3, 0.99
ROLES = {"action": "action", "reward": "reward"}
TRIALS = {
    "ACTG175": ("trials/ACTG175.txt", "arms", "cd420", 1),
    "NSW": ("trials/nsw_mixtape.dta", "treat", "re78", 1),
    "Hillstrom": ("hillstrom/hillstrom.csv.gz", "segment", "spend", "Mens E-Mail"),
}
AFTERWARDS = {
    "ACTG175": "pidnum,treat,offtrt,cd496,r,cd820,cens,days",
    "NSW": "data_id",
    "Hillstrom": "visit,conversion",
}


def half_width(found):
    return (found.high - found.low) / 2


class FewStates:
    """A Markov process with unit noise, an old rule and a policy, all drawn from a seed."""

    def __init__(self, seed, steps):
        random, self.steps = np.random.default_rng([seed, steps]), steps
        self.moves = random.dirichlet(np.ones(STATES), (STATES, ACTIONS))
        self.rewards = random.normal(size=(STATES, ACTIONS))
        self.usual = softmax(random.normal(0, 0.5, (STATES, ACTIONS)), axis=1)
        self.pick = random.integers(ACTIONS, size=STATES)

    def log(self, episodes, seed):
        random, frames = np.random.default_rng(seed), []
        state = random.integers(STATES, size=episodes)
        for _ in range(self.steps):
            action = sample_index(self.usual[state], random)
            rows = {"id": np.arange(episodes), "state": state, "pick": self.pick[state]}
            rows |= {"action": action, "chance": self.usual[state, action]}
            rows["reward"] = self.rewards[state, action] + random.normal(size=episodes)
            frames.append(pl.DataFrame(rows))
            state = sample_index(self.moves[state, action], random)
        return pl.concat(frames).sort("id", maintain_order=True)

    def values(self, rule):
        """V before each step, and after the last."""
        found = [np.zeros(STATES)]
        for _ in range(self.steps):
            found.insert(0, (rule * (self.rewards + GAMMA * self.moves @ found[0])).sum(axis=1))
        return found

    def exact(self):
        """The lift, and the variance of its efficient influence function, step by step."""
        policy = np.eye(ACTIONS)[self.pick]
        new, old = self.values(policy), self.values(self.usual)
        met = reached = np.full(STATES, 1 / STATES)
        variance = np.var(new[0] - old[0])
        for step in range(self.steps):
            logged, wanted = met[:, None] * self.usual, reached[:, None] * policy
            ratio = wanted / logged
            following = GAMMA * (ratio[..., None] * new[step + 1] - old[step + 1])
            spread = (self.moves * following**2).sum(2) - (self.moves * following).sum(2) ** 2
            chosen = self.rewards + GAMMA * self.moves @ old[step + 1] - old[step][:, None]
            variance += (
                GAMMA ** (2 * step) * (logged * ((ratio - 1) ** 2 + spread + chosen**2)).sum()
            )
            met, reached = (np.einsum("sa,san", each, self.moves) for each in (logged, wanted))
        return float(np.mean(new[0] - old[0])), float(variance)


def efficiency(seeds, episodes=4000):
    for steps in (1, 3, 6, 12):
        ratios, held = [], 0
        for seed in seeds:
            world = FewStates(seed, steps)
            truth, variance = world.exact()
            roles = ROLES | {"episode": "id", "propensity": "chance"}
            lift = nextbest.evaluate(world.log(episodes, seed), choice="pick", **roles).lift
            ratios.append(half_width(lift) / (1.96 * (variance / episodes) ** 0.5))
            held += lift.low <= truth <= lift.high
        yield steps, f"{np.mean(ratios):.2f}", f"{max(ratios):.2f}", f"{held} of {len(seeds)}"


def confounded(odds, seed, count):
    """The action does nothing. What is hidden moves its odds just as far as it may, and with the
    reward's noise, so the true lift of 0 lies at the lower end of the sharp bound."""
    random = np.random.default_rng(seed)
    x, noise = random.normal(size=(2, count))
    spread, level = np.where(x > 0, 2.0, 1.0), 1 / (1 + odds)
    # Among the rows that were acted on, the noise is normal. Among the others it is tilted.
    acted = random.random(count) < 0.5
    low = random.random(count) < odds * level
    tilted = ndtri(np.where(low, *random.uniform([0, level], [level, 1], (count, 2)).T))
    reward = x + spread * np.where(acted, noise, tilted)
    sharp = 0.5 * 1.5 * (odds - 1 / odds) * norm.pdf(ndtri(level))
    return pl.DataFrame({"x": x, "action": acted, "reward": reward}), sharp


def hidden_bias(seeds, count=20_000):
    for odds in (1.5, 2, 4):
        ratios, held = [], 0
        for seed in seeds:
            rows, sharp = confounded(odds, seed, count)
            lift = nextbest.evaluate(rows, always=True, hidden_bias=odds, **ROLES).lift
            ratios.append(half_width(lift) / sharp)
            held += lift.low <= 0 <= lift.high
        yield odds, f"{np.mean(ratios):.2f}", f"{max(ratios):.2f}", f"{held} of {len(seeds)}"


def trials():
    for name, (path, action, reward, always) in TRIALS.items():
        source = pd.read_stata(DATA / path) if path.endswith(".dta") else DATA / path
        log = nextbest.read_log(source, action=action, reward=reward, ignore=AFTERWARDS[name])
        rows = log.sample(log.size.rows)
        took = (rows["@action"] == log.actions.labels.index(always)).to_numpy()
        earned = rows["@reward"].to_numpy()
        variance = sum(earned[side].var(ddof=1) / side.sum() for side in (took, ~took))
        plain = 1.96 * (1 - took.mean()) * variance**0.5
        own = half_width(nextbest.evaluate(log, always=always).lift)
        yield name, f"{own:.4g}", f"{plain:.4g}", f"{own / plain:.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=int, default=5)
    parser.add_argument("--first", type=int, default=1000, help="seed")
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.logs)
    columns = ["half-width over the bound's", "largest", "hold the truth"]
    print_table(["steps", *columns], efficiency(seeds))
    print_table(["hidden odds", *columns], hidden_bias(seeds))
    if DATA.is_dir():
        print_table(["trial", "half-width", "of plain means", "ratio"], trials())


if __name__ == "__main__":
    main()

"""Benchmarks that other people defined. docs/contributing/scoreboard.md credits their data."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import ClassVar

import numpy as np
import polars as pl
from scipy import sparse
from scipy.optimize import minimize
from scipy.special import log_softmax

from benchmarks.processes import DATA
from benchmarks.worlds import ROLES, OneStep, Panel, Rule, World, chances, drawn, frame, share

ENDLESS = 500  # steps, by when all but a trace of episodes have ended


class Acic(OneStep):
    """ACIC 2016 (Dorie and others, 2019): real rows, with ten simulated treatments and outcomes.

    A seed picks one of the ten, and the tenth of the rows on which policies are scored.
    """

    columns: ClassVar = ROLES

    def __init__(self, seed):
        rows, k = pl.read_parquet(DATA / "acic2016/acic2016.parquet"), 1 + seed % 10
        rows = rows[np.random.default_rng(seed).permutation(len(rows))]
        held, self.rows = rows[: len(rows) // 10], rows[len(rows) // 10 :]
        self.rows = self.rows.select("^x_.*$", action=f"z_{k}", reward=f"y_{k}")
        means = held.select(f"mu0_{k}", f"mu1_{k}").to_numpy()
        self.panel = Panel(held.select("^x_.*$"), means, np.eye(2)[held[f"z_{k}"]])

    def log(self, seed, size):
        return self.rows.sample(min(size, len(self.rows)), seed=seed)


class Classes(OneStep):
    """A table with a `class` as a log, after Dudik, Langford and Li (2011): naming it earns 1.

    `table` gives the rows, of which 30% score the policy. With a `skew`, the old rule that often
    takes the class that a logistic model gives. That model learns from 1,000 of the 30%.
    """

    columns: ClassVar = ROLES | {"propensity": "chance"}

    def __init__(self, table, seed, skew=0.0):
        rows = table()
        rows = rows[np.random.default_rng(seed).permutation(len(rows))]
        self.labels = rows["class"].unique().sort().to_list()
        self.right = np.equal.outer(rows["class"].to_numpy(), self.labels).astype(float)
        self.rows, self.logged = rows.drop("class"), int(0.7 * len(rows))
        self.usual, held = np.full(self.right.shape, 1 / len(self.labels)), self.logged
        if skew:
            held += 1000
            guess = logistic_guesses(self.rows.to_numpy(), self.right, slice(self.logged, held))
            self.usual = (1 - skew) * self.usual + skew * np.eye(len(self.labels))[guess]
        self.panel = Panel(self.rows[held:], self.right[held:], self.usual[held:], self.labels)

    def log(self, seed, size):
        size = min(size, self.logged)
        taken = np.arange(size), drawn(self.usual[:size], np.random.default_rng([seed, 1]))
        action = pl.Series(self.labels)[taken[1]]
        return self.rows[:size].with_columns(
            action=action, chance=self.usual[taken], reward=self.right[taken]
        )


def logistic_guesses(x, right, learned):
    """Each row's likeliest class, by a multinomial logistic model of the `learned` rows."""
    x = np.column_stack([np.ones(len(x)), (x - x.mean(axis=0)) / x.std(axis=0)])

    def loss(flat):
        logs = log_softmax(x[learned] @ flat.reshape(x.shape[1], -1), axis=1)
        slope = x[learned].T @ (np.exp(logs) - right[learned])
        return flat @ flat / 2 - (logs * right[learned]).sum(), slope.ravel() + flat

    found = minimize(loss, np.zeros(x.shape[1] * right.shape[1]), jac=True, method="L-BFGS-B")
    return (x @ found.x.reshape(x.shape[1], -1)).argmax(axis=1)


def letters():
    return pl.read_csv(DATA / "letter/letter.csv.gz")


def warfarin():
    """The class is the right weekly dose: under 21 mg, over 49 mg, or between them."""
    rows = pl.read_csv(DATA / "warfarin/warfarin.csv.gz", null_values="NA", infer_schema=False)
    dose = pl.col("Therapeutic Dose of Warfarin").cast(float)
    return rows.filter(dose.is_not_null()).select(
        ((dose >= 21).cast(int) + (dose > 49)).alias("class"),
        decade=pl.col("Age").str.head(1).cast(int),
        height=pl.col("Height (cm)").cast(float),
        weight=pl.col("Weight (kg)").cast(float),
        amiodarone=pl.col("Amiodarone (Cordarone)").cast(float),
        gender="Gender",
        race="Race",
        cyp2c9="CYP2C9 consensus",
        vkorc1="VKORC1 -1639 consensus",
    )


@cache
def stored(folder):
    with np.load(DATA / folder / "dynamics.npz") as arrays:
        return {name: arrays[name] for name in arrays if name != "r_mat"}


class Tabular(World):
    """A Markov process with known transitions, whose values come from dynamic programming."""

    columns: ClassVar = ROLES | {"episode": "patient", "propensity": "chance"}
    horizon: int  # steps, after which an episode is cut off
    features: pl.DataFrame  # a row for each state
    start: np.ndarray
    usual: np.ndarray  # the old rule, as [state, action]
    outcomes: sparse.csr_array  # chances, with a row for each state and action
    paid: np.ndarray  # [outcome]; outcomes are the states, and then the ways to end

    def action_values(self, rule, steps=None):
        """Q at an episode's start, under a rule as [state, action], or under the best choices."""
        values = np.zeros(len(self.paid))
        for _ in range(steps or self.horizon):
            q = (self.outcomes @ (self.paid + self.gamma * values)).reshape(len(self.start), -1)
            values[: len(q)] = q.max(axis=1) if rule is None else (rule * q).sum(axis=1)
        return q

    def earned(self, rule):
        return float(self.start @ (rule * self.action_values(rule)).sum(axis=1))

    def value(self, policy):
        return self.earned(chances(policy, self.features, range(self.usual.shape[1])))

    @cached_property
    def old(self):
        return self.earned(self.usual)

    @cached_property
    def optimum(self):
        """For episodes that are never cut off, since no row tells how many steps are left."""
        return np.eye((q := self.action_values(None, ENDLESS)).shape[1])[q.argmax(axis=1)]

    @cached_property
    def best(self):
        return self.earned(self.optimum)

    def log(self, seed, size):
        random, (states, actions) = np.random.default_rng(seed), self.usual.shape
        state = random.choice(states, size, p=self.start / self.start.sum())
        patient, steps = np.arange(size), []
        while len(patient) and len(steps) < self.horizon:
            action = drawn(self.usual[state], random)
            after = drawn(self.outcomes[state * actions + action].toarray(), random)
            done = {
                "action": action,
                "chance": self.usual[state, action],
                "reward": self.paid[after],
            }
            steps.append(self.features[state].with_columns(patient=patient, **done))
            patient, state = patient[after < states], after[after < states]
        return pl.concat(steps).sort("patient", maintain_order=True)

    def looking_up(self, actions):
        """The policy that takes these actions, one for each state."""
        table = self.features.with_columns(chosen=actions)
        return Rule(
            lambda rows: rows.join(table, self.features.columns, maintain_order="left")["chosen"]
        )


@dataclass(frozen=True)
class SepsisSimulator(Tabular):
    """Oberst and Sontag's (2019), under its optimum with a share of `random` actions."""

    columns: ClassVar = Tabular.columns | {"max_steps": 20}
    horizon: ClassVar = 20
    random: float

    @property
    def start(self):
        return stored("sepsis_simulator")["start"]

    @cached_property
    def features(self):
        arrays = stored("sepsis_simulator")
        return pl.DataFrame(arrays["states"], arrays["names"].tolist())

    @cached_property
    def paid(self):
        """Death pays -1, and discharge 1."""
        return np.append(np.zeros(len(self.start)), [-1, 1])

    @cached_property
    def outcomes(self):
        arrays, states = stored("sepsis_simulator"), len(self.start)
        outcome = np.where(arrays["ends"], states + (arrays["reward"] > 0), arrays["to"])
        return sparse.csr_array((arrays["chance"], (arrays["pair"], outcome)))

    @cached_property
    def usual(self):
        return (1 - self.random) * self.optimum + self.random / self.optimum.shape[1]

    def good(self):
        """The optimum, but for one wrong treatment in a tenth of the states."""
        wrong = np.random.default_rng(0).random(len(self.start)) < 0.1
        return self.looking_up(self.optimum.argmax(axis=1) ^ wrong)


@dataclass(frozen=True)
class IcuSepsis(Tabular):
    """ICU-Sepsis (Choudhary, Gupta and Thomas, 2024), under the clinicians' policy."""

    STATES, SURVIVAL = 713, 714
    horizon: ClassVar = ENDLESS

    @property
    def start(self):
        return stored("icu_sepsis")["d_0"][: self.STATES]

    @property
    def usual(self):
        return stored("icu_sepsis")["expert_policy"][: self.STATES]

    @cached_property
    def features(self):
        return frame(stored("icu_sepsis")["state_cluster_centers"][: self.STATES])

    @cached_property
    def paid(self):
        return np.eye(self.outcomes.shape[1])[self.SURVIVAL]

    @cached_property
    def outcomes(self):
        moves = stored("icu_sepsis")["tx_mat"][: self.STATES]
        return sparse.csr_array(moves.reshape(-1, moves.shape[2]))

    def good(self):
        """One step of improvement on the clinicians, among the treatments that they often give."""
        q = np.where(self.usual >= 0.05, self.action_values(self.usual), -np.inf)
        return self.looking_up(q.argmax(axis=1))


@dataclass(frozen=True)
class CartPoleLog(World):
    """ReAgent's one log. Values are plain returns in CartPole-v1, for nextbest's policies alone."""

    columns: ClassVar = ROLES | {
        "episode": "mdp_id",
        "time": "sequence_number",
        "available": "possible_actions",
        "features": "state_features*",
        "max_steps": 200,
    }
    old, best = 157.91, 500.0

    def log(self, seed, size):
        path = DATA / "reagent/cartpole_discrete.jsonl.gz"
        rows = pl.read_ndjson(path, infer_schema_length=None)
        return rows.drop("action_probability", "ds", strict=False)

    def value(self, policy):
        from nextbest import rollout

        return rollout(policy, "CartPole-v1", observation="0,1,2,3", episodes=30).mean_return

    def figures(self, policy, value):
        return {"gain": share(value, self.old, self.best), "return": value}

"""`plan`: the size of a first experiment, and the policy that runs it.

Two actions are compared by their mean rewards, less what the columns predict of those. With p the
chances of the two in a row, the difference has the variance mean(noise * (1 / p_a + 1 / p_b)) / n.
Last year's table gives the noise, whatever its rule was, since no effect is taken from it.
"""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from nextbest.api.read import noted, paths_read, read_source, refuse_columns
from nextbest.arrays import Floats
from nextbest.data.actions.choices import Choices, availability
from nextbest.data.layout import AVAILABLE, EVERY_ACTION
from nextbest.data.log import Log
from nextbest.data.recipe import split_names
from nextbest.data.spellings import label_of
from nextbest.errors import InputError
from nextbest.evaluation.diagnostics.diagnose import diagnosed
from nextbest.evaluation.power import growth_needed
from nextbest.files import PathLike
from nextbest.learners.baselines import Clone
from nextbest.learners.dataset import Dataset, prepare
from nextbest.learners.examples import Examples
from nextbest.learners.learner import Fitted, to_policy
from nextbest.learners.limited.accounts import Accounts
from nextbest.models.behaviour import fit_behaviour
from nextbest.models.outcome import OutcomeModel, Sample
from nextbest.outputs import MANIFEST, MODEL, check_folder
from nextbest.policy.choices import ChoicePolicy
from nextbest.policy.export import parse_actions, start_run
from nextbest.policy.features.graph import ROWS, Graph, Outputs
from nextbest.policy.limits import Costs
from nextbest.policy.samplers import Sampler
from nextbest.significance import FEWEST_EFFECTIVE
from nextbest.spec import Spec, merged, parse_spec, read_toml

MOST_ROWS = 100_000  # tell the noise to within a percent, unless rewards are very rare
FITS = 3  # of a model on as many rows as the experiment's verdict will have, each closer in size
NEVER = 1e-30  # a chance that has a logarithm


@dataclass(frozen=True)
class Plan:
    """What `plan` gives, as `--json` prints it."""

    episodes: int  # that find a difference of `detect` between any two actions four times in five
    detect: float
    shares: dict[str, float]  # of the decisions, that each action gets
    explained: float  # the share of the reward's variance that the columns predict
    unadjusted: int  # the episodes that plain means would need
    folder: str | None
    warnings: list[str] = field(default_factory=list)
    policy: ChoicePolicy | None = field(default=None, repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        return {k: v for k, v in asdict(replace(self, policy=None)).items() if k != "policy"}

    def __str__(self) -> str:
        shares = ", ".join(f"{name} {share:.0%}" for name, share in self.shares.items())
        return (
            f"An experiment on {self.episodes:,} customers finds a difference of {self.detect:g} "
            f"between two actions four times in five. Its shares are: {shares}. The columns "
            f"predict {self.explained:.0%} of the reward's variance; plain means would need "
            f"{self.unadjusted:,}."
        )


def plan(
    log: Any,
    out: PathLike | None = None,
    *,
    detect: float,
    actions: str | Sequence[Any] | None = None,
    explore: float = 1.0,
    costs: Costs | str | None = None,
    budget: float | str | None = None,
    limit: str | Sequence[str] | None = None,
    config: PathLike | None = None,
    overwrite: bool = False,
    **columns: Any,
) -> Plan:
    """Say how many customers a first experiment needs, and make the policy that runs it.

    Args:
        log: Past decisions, even under a fixed rule: a `Log`, or a source as `read_log` takes it.
        out: The run folder to write the policy to, for `decide` or `serve`.
        detect: The least difference between two actions, in the reward's units, that is to show.
        actions: Those to compare, which may be new. By default, the log's.
        explore: The share of decisions that are random. The old rule makes the others.
        costs: What each action costs, as `train` takes it.
        budget: The most that a customer may cost, on average.
        limit: The most times that actions may be taken, on average, as "call=0.3".
        config: A TOML file of settings, which the keywords override.
        overwrite: Whether to replace a run in `out`.
        **columns: The roles of a source's columns, as `read_log` takes them.

    Returns:
        The number of `episodes`, each action's share in `shares`, and the `policy`.

    Example:
        >>> planned = nextbest.plan(offers, detect=0.5, actions="email,call,none", **columns)
        >>> list(planned.shares)
        ['email', 'call', 'none']
    """
    if not 0 < abs(detect) < math.inf:
        raise InputError(f"--detect is {detect:g}, but it is a difference in reward, above 0.")
    if not 0 < explore <= 1:
        raise InputError(f"--explore is {explore:g}, but it is a share above 0 and up to 1.")
    folder = None if out is None else Path(out).expanduser()
    if folder:
        check_folder(folder, [MANIFEST, MODEL], [*paths_read(log), config])
    values = merged(read_toml(config), {"costs": costs, "budget": budget, "limit": limit})
    spec = parse_spec(values | {"columns": {}})
    if isinstance(log, Log):
        refuse_columns("plan", columns)
    else:
        log = noted(read_source(log, merged(values, {"columns": columns})["columns"]))
    if not isinstance(log.actions, Choices):
        raise InputError(
            f"plan compares a few named actions, but this log has {log.actions.noun}. For amounts, "
            "make a random first policy with nextbest init."
        )
    data = prepare(_understood(log), spec.gamma_for(log))
    compared = _named(actions, log.actions)
    policy = _experiment(data, compared, explore, spec)
    examples = Examples.of(data, MOST_ROWS, spec.seed)
    chances = _chances(policy, examples, log.actions)
    places = [at for at, text in enumerate(_texts(policy.choices)) if text in _texts(compared)]
    sizes = _sizes(examples, _spread(chances[:, places]), abs(detect))
    shares = dict(zip(map(label_of, policy.labels), chances.mean(axis=0).tolist(), strict=True))
    if folder:
        start_run(policy, folder, overwrite)
    said = [each.message for each in data.log.diagnosis.decided] + list(log.warnings)
    return Plan(
        sizes[0], abs(detect), shares, *sizes[1:], str(folder) if folder else None, said, policy
    )


def _understood(log: Log) -> Log:
    """Under a fixed rule, a column that gives the action away is the one that the rule went by."""
    found = diagnosed(log, learns=True)
    ruling = [each.column for each in found.diagnosis.decided if each.kind == "leaks_action"]
    if log.has_propensities or not ruling:
        return found
    named = log.columns.model_copy(update={"features": (*found.features, *ruling)})
    return diagnosed(replace(log, columns=named), learns=True)


def _texts(choices: Choices) -> list[str]:
    return [label_of(label) for label in choices.labels]


def _named(actions: str | Sequence[Any] | None, logged: Choices) -> Choices:
    if actions is None and logged.count < 2:
        raise InputError(
            f'The log has only the action "{logged.labels[0]}". Name those to compare in --actions.'
        )
    if actions is None:
        return logged
    named = parse_actions(",".join(map(label_of, split_names(actions))), None)
    assert isinstance(named, Choices)
    own = dict(zip(_texts(logged), logged.labels, strict=True))
    labels = [own.get(logged.text_of(label), label) for label in named.labels]
    is_mixed = len(set(map(type, labels))) > 1
    return Choices(labels=tuple(map(label_of, labels)) if is_mixed else tuple(labels))


def _experiment(data: Dataset, compared: Choices, explore: float, spec: Spec) -> ChoicePolicy:
    """The old rule, as far as the columns tell it, with a random share that keeps the limits."""
    log = data.log
    assert isinstance(log.actions, Choices)
    actions = compared if explore == 1 else log.actions.including(compared)
    if len(set(map(type, actions.labels))) > 1:
        actions = Choices(labels=tuple(_texts(actions)))
    behaviour = explore < 1 and fit_behaviour(log, data.problem.encoder, spec.seed, masked=True)

    at_random = explore * np.isin(_texts(actions), _texts(compared)) / compared.count

    def to_onnx(graph: Graph, state: str) -> Outputs:
        """The logarithms of the chances, which a price then tilts as little as a limit needs."""
        chances = graph.op("Add", graph.zeros(state, actions.count), at_random + NEVER)
        if behaviour:
            usual = behaviour.probabilities_to_onnx(graph, state)
            spread = (1 - explore) * np.eye(log.actions.count, actions.count)
            chances = graph.op("Gemm", usual, spread, chances)
        return {"scores": (graph.op("Log", chances), (ROWS, actions.count))}

    problem = replace(data.problem, actions=actions)
    fitted = Fitted(Clone(name="plan"), to_onnx)
    policy = to_policy(fitted, replace(data, problem=problem), Sampler(name="softmax"))
    assert isinstance(policy, ChoicePolicy)
    accounts = Accounts.of(log, spec.costs or {}, spec.all_limits, actions)
    policy = policy.revised(costs=dict(accounts.costs))
    if accounts.limits:
        if not all(map(accounts.is_certain, accounts.limits)):
            raise InputError(
                "Before an experiment, only limits on the counts and costs of single decisions can "
                "be kept. Leave out the others until train."
            )
        bounds = zip(accounts.limits, accounts.ledger.bounds, strict=True)
        limits = [
            x.model_copy(update={"at_most" if x.sign > 0 else "at_least": b}) for x, b in bounds
        ]
        rows = log.sample(MOST_ROWS).with_columns(EVERY_ACTION.alias(AVAILABLE))
        policy = policy.repriced([rows], limits)
    return policy


def _chances(policy: ChoicePolicy, examples: Examples, logged: Choices) -> Floats:
    """[episode, action], at its first decision. A new action is open in every row."""
    rows = examples.rows[examples.block.here[examples.block.steps["step"] == 0]]
    available = np.pad(
        availability(rows[AVAILABLE], logged.count), ((0, 0), (0, 1)), constant_values=True
    )
    known = {text: at for at, text in enumerate(_texts(logged))}
    return policy.probabilities(
        rows, available[:, [known.get(x, -1) for x in _texts(policy.choices)]]
    )


def _spread(chances: Floats) -> float:
    """mean(1 / p_a + 1 / p_b), for the two actions that are hardest to compare.

    Only the rows in which both are open count, so it grows as those are fewer.
    """
    spreads = []
    for pair in combinations(range(chances.shape[1]), 2):
        both = chances[:, pair][(chances[:, pair] > 1e-9).all(axis=1)]
        if not len(both):
            raise InputError(
                "Two of the actions are never both possible for one customer, within the limits, "
                "so no experiment can compare them. Loosen a limit, or name others in --actions."
            )
        spreads.append((1 / both).sum() / len(both) ** 2 * len(chances))
    return float(max(spreads))


def _sizes(examples: Examples, spread: float, detect: float) -> tuple[int, float, int]:
    """The episodes that are needed, the share of variance explained, and the need without it."""
    first, problem = examples.block.steps["step"] == 0, examples.problem
    sample, returns = examples.sample.where(first), examples.returns[first]
    rewards = problem.offset + problem.scale * returns
    if len(returns) < FEWEST_EFFECTIVE or not np.ptp(returns):
        raise InputError(
            f"The noise of a reward cannot be told from {len(returns):,} episodes that earned "
            f"from {rewards.min():g} to {rewards.max():g}. Name a log with more, and varied ones."
        )
    # Where most earn nothing, a lift makes rewards commoner, and so noisier, in one arm.
    is_rare = np.mean(np.abs(rewards) < 1e-6 * problem.scale) > 0.5 and rewards.mean() > 0
    more = (
        detect * ((rewards**2).mean() / rewards.mean() - 2 * rewards.mean() - detect)
        if is_rare
        else 0
    )

    def needed(noise: float) -> int:
        variance = spread * (noise * problem.scale**2 + max(more, 0) / 2)
        return math.ceil(
            max(
                growth_needed(detect / math.sqrt(variance or 1e-300)), FEWEST_EFFECTIVE * spread / 2
            )
        )

    total = noise = _noise(sample, returns, 0)
    for _ in range(FITS):
        noise = min(_noise(sample, returns, needed(noise) // 2), total)
    return needed(noise), 1 - noise / total if total else 0.0, needed(total)


def _noise(sample: Sample, returns: Floats, rows: int) -> float:
    """The squared error on unseen rows of a model that learns from at most so many.

    With none, it is that of each action's plain mean.
    """
    if not rows:
        counts = np.bincount(sample.taken, sample.weight)
        means = np.bincount(sample.taken, sample.weight * returns) / np.maximum(counts, 1e-12)
        return float(np.average((returns - means[sample.taken]) ** 2, weights=sample.weight))
    errors, draws = np.empty(len(sample)), np.random.default_rng(0).random(len(sample))
    for fold in np.unique(sample.fold):
        others = sample.fold != fold
        kept = others & (draws * others.sum() < rows)
        own = sample.where(kept)
        model = OutcomeModel.fit(own, returns[kept], held=own.fold == own.fold[0])
        errors[~others] = returns[~others] - model(sample.state[~others], sample.taken[~others])
    return float(np.average(errors**2, weights=sample.weight))

"""`rules`: one small decision tree, which a person can read and a database can run."""

from dataclasses import replace

import numpy as np
import polars as pl
from pydantic import Field

from nextbest import memory
from nextbest.arrays import Floats
from nextbest.data.actions.choices import availability
from nextbest.data.layout import ACTION, AVAILABLE, PROPENSITY, TIME, WEIGHT
from nextbest.data.log import Log
from nextbest.errors import counted, listing
from nextbest.learners.blend.learner import Blend
from nextbest.learners.examples import has_long_episodes
from nextbest.learners.learner import Fitted, Learner, Task, fit, to_policy
from nextbest.learners.trees import Trees
from nextbest.models.behaviour import fit_choice_behaviour
from nextbest.models.decisions import Describer
from nextbest.models.effects import MOST_TREE_OUTPUTS
from nextbest.models.outcome import Sample, cross_fit_outcome, out_of_fold
from nextbest.models.rankings import ScoredRows
from nextbest.policy.features.graph import ROWS, Graph, Outputs
from nextbest.policy.reasons.tree import Tree
from nextbest.policy.run_folder import Workspace
from nextbest.progress import advance

MOST_ROWS = 200_000  # with more, a threshold hardly moves
MOST_DEPTH = 4  # each level takes about four times as long, and 16 leaves are enough to read
# Nothing is known of an action that was this much rarer than its fair share in such states, and no
# row counts for more than it would there.
RARE = 0.02
FEWEST_TAKEN = 5  # nor of one that the whole log took less often


class Rules(Learner):
    """One small decision tree.

    Attributes:
        depth: The most conditions on the way to an action, up to 4.
        evidence: Standard errors of gain that a split must add; 0 keeps any that adds something.
    """

    name: str = "rules"
    allows_for_confounding = True
    clips_outliers = True
    depth: int = Field(3, ge=1, le=MOST_DEPTH)
    evidence: float = Field(2.5, ge=0)

    def fit(self, task: Task) -> Fitted:
        scored = self.scored(task)
        advance("Searching for rules")
        search = scored.search(task.data.log.features, task.data.log.named_labels)
        return self.fitted(scored.ranked(search.tree(self.depth, self.evidence)), task)

    def scored(self, task: Task, rows: pl.DataFrame | None = None) -> ScoredRows:
        """Doubly robust scores for one step, and for several the values that a model learns."""
        data, log = task.data, task.data.log
        if rows is None:
            cells = max(data.problem.encoder.width, log.actions.count) + 10
            rows = log.sample(min(MOST_ROWS, memory.SAMPLE // cells), task.seed).drop_nulls(ACTION)
        if data.problem.one_step:
            advance("Scoring each action")
            scores = doubly_robust_scores(log, rows, task.seed)
        else:
            large = has_long_episodes(data) or log.actions.count > MOST_TREE_OUTPUTS
            model = fit(Trees() if large else Blend(), replace(task, workspace=Workspace()))
            scores = to_policy(model, data).outputs(rows)["scores"].astype(np.float64)
        available = availability(rows[AVAILABLE], log.actions.count)
        return ScoredRows(rows, scores, available, rows[WEIGHT].to_numpy())

    def fitted(self, tree: Tree, task: Task) -> Fitted:
        def to_onnx(graph: Graph, state: str) -> Outputs:
            scores = tree.to_onnx(graph, task.data.problem.encoder, state)
            return {"scores": (scores, (ROWS, "actions"))}

        stopped = f"Found a tree of {counted(len(list(tree.leaves())), 'rule')}: see rules.txt."
        log = task.data.log
        labels = (name for name, kind in log.features.items() if kind == "label")
        if unnamed := [name for name in labels if not log.named_labels[name]]:
            stopped += (
                f" It could not ask about {listing(unnamed)}, whose labels may point to customers."
                " If they are groups, such as stores, name the column in --categorical."
            )
        return Fitted(self, to_onnx, stopped, rules=tree)


def doubly_robust_scores(log: Log, rows: pl.DataFrame, seed: int) -> Floats:
    """The score of each action in each one-step decision (Athey and Wager, 2021).

    It is Q(s, a), plus (r - Q(s, a)) / mu(a | s) for the action that was taken. The mean score of
    any policy's actions is unbiased for its value, if either Q or mu is right. Both models also see
    the confounders, and when a row was logged.
    """
    clock = rows.select(pl.col(TIME).rank() / pl.len()).to_numpy()[:, : bool(log.time)]
    describer = Describer(rows, log.features | log.confounders, sequential=False)
    seen = describer(rows, clock, np.empty(0, np.float32), seed)
    count, action = log.actions.count, rows[ACTION].to_numpy().astype(np.intp)
    available, taken = availability(rows[AVAILABLE], count), (np.arange(len(rows)), action)

    weight, groupings = seen.weight / (seen.weight.mean() or 1), log.actions.groupings()
    sample = Sample(seen.state, seen.categorical, weight, seen.fold, action, groupings)
    models = cross_fit_outcome(sample, seen.reward)
    each = (out_of_fold(models, sample, np.full(len(rows), other)) for other in range(count))
    values = np.column_stack(list(each))
    errors = seen.reward - values[taken]

    usual = fit_choice_behaviour(seen, count, rough=True).probabilities(seen, available)
    rare = RARE / available.sum(axis=1)
    propensity = usual[taken] if log.columns.propensity is None else rows[PROPENSITY].to_numpy()
    unknown = (usual < rare[:, None]) | (np.bincount(action, minlength=count) < FEWEST_TAKEN)
    logged = (usual * values).sum(axis=1, keepdims=True)
    values[taken] += errors / np.maximum(propensity, rare)
    return np.where(unknown, logged - errors.std(), values)

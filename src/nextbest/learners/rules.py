"""`rules`: one small decision tree, which a person can read and a database can run."""

from dataclasses import replace

import numpy as np
import polars as pl
from pydantic import Field

from nextbest import memory
from nextbest.actions.choices import availability
from nextbest.errors import counted, listing
from nextbest.features.graph import ROWS, Graph, Outputs
from nextbest.learners.blend.learner import Blend
from nextbest.learners.examples import has_long_episodes
from nextbest.learners.trees import Trees
from nextbest.models.rankings import ScoredRows
from nextbest.models.stack import MOST_TREE_OUTPUTS
from nextbest.progress import advance
from nextbest.reasons.tree import Tree
from nextbest.runs.folder import Workspace
from nextbest.tables.layout import ACTION, AVAILABLE, WEIGHT
from nextbest.training.fit import fit, to_policy
from nextbest.training.learner import Fitted, Learner
from nextbest.training.scores import doubly_robust_scores
from nextbest.training.task import Task

MOST_ROWS = 200_000  # with more, a threshold hardly moves
MOST_DEPTH = 4  # each level takes about four times as long, and 16 leaves are enough to read


class Rules(Learner):
    name: str = "rules"
    allows_for_confounding = True
    depth: int = Field(3, ge=1, le=MOST_DEPTH)  # conditions on the way to an action, at most
    evidence: float = Field(2.5, ge=0)  # standard errors of gain that a split must add to be kept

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

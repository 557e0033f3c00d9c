"""One fit: what it learns from, and how its result becomes a policy."""

import math
from dataclasses import dataclass, field

from nextbest.features.graph import Graph
from nextbest.features.items import draw_items
from nextbest.learners.dataset import Dataset
from nextbest.learners.learner import Fitted
from nextbest.policies.loading import assemble
from nextbest.policies.manifest import Manifest
from nextbest.policies.policy import Policy
from nextbest.policies.samplers import Sampler
from nextbest.policies.shelf import with_catalogue
from nextbest.training.folder import Workspace


@dataclass(frozen=True)
class Task:
    data: Dataset
    seed: int = 0
    workspace: Workspace = field(default_factory=Workspace)
    deadline: float = math.inf  # by time.monotonic; a fit that can will wind down from then on


def to_policy(fitted: Fitted, data: Dataset, sampler: Sampler | None = None) -> Policy:
    """The encoder and the model as one graph, exactly as it will be served."""
    log, problem, graph = data.log, data.problem, Graph()
    state = problem.encoder.draw(graph)
    if problem.items:
        draw_items(graph, problem.items.encoder)
    model = graph.model(fitted.draw(graph, state))
    manifest = Manifest(
        learner=fitted.learner.name,
        gamma=problem.gamma,
        columns=log.columns,
        features=log.features,
        spellings=log.spellings,
        actions=problem.actions,
        sampler=sampler or fitted.sampler,
        encoder=problem.encoder,
    )
    if problem.items:
        manifest = with_catalogue(manifest, log, problem.items.encoder)
    return assemble(manifest, model)

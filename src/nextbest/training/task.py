"""One fit: what it learns from, and how its result becomes a policy."""

import math
from dataclasses import dataclass, field

from nextbest.features.graph import Graph
from nextbest.features.items import items_to_onnx
from nextbest.policies.catalogue import with_catalogue
from nextbest.policies.manifest import Manifest
from nextbest.policies.policy import Policy
from nextbest.policies.samplers import Sampler
from nextbest.runs.folder import Workspace
from nextbest.runs.loading import assemble
from nextbest.training.dataset import Dataset
from nextbest.training.learner import Fitted


@dataclass(frozen=True)
class Task:
    data: Dataset
    seed: int = 0
    workspace: Workspace = field(default_factory=Workspace)
    deadline: float = math.inf  # by time.monotonic; a fit that can will wind down from then on


def to_policy(fitted: Fitted, data: Dataset, sampler: Sampler | None = None) -> Policy:
    """The encoder and the model as one graph, exactly as it will be served."""
    log, problem, graph = data.log, data.problem, Graph()
    state = problem.encoder.to_onnx(graph)
    if problem.items:
        items_to_onnx(graph, problem.items.encoder)
    model = graph.model(fitted.to_onnx(graph, state))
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

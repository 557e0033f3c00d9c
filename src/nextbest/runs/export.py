"""The one way that a model becomes a policy, whether it was learned on a log or live."""

from collections.abc import Callable

from nextbest.features.graph import Graph, Outputs
from nextbest.features.items import items_to_onnx
from nextbest.policies.manifest import Manifest
from nextbest.policies.policy import Policy
from nextbest.runs.loading import assemble


def export(manifest: Manifest, to_onnx: Callable[[Graph, str], Outputs]) -> Policy:
    """The encoders and the model as one graph, exactly as it will be served."""
    graph = Graph()
    state = manifest.encoder.to_onnx(graph)
    if manifest.item_encoder:
        items_to_onnx(graph, manifest.item_encoder)
    return assemble(manifest, graph.model(to_onnx(graph, state)))

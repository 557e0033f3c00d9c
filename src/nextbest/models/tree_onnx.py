"""LightGBM's trees as an ONNX operator. onnxmltools would bring in a second graph to splice."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nextbest.features.graph import Graph

NODE_FIELDS = "treeids", "nodeids", "modes", "featureids", "values", "truenodeids", "falsenodeids"
LEAF_FIELDS = "treeids", "nodeids", "ids", "weights"
FIELD_KINDS = {"nodes_modes": "strings", "nodes_values": "floats", "target_weights": "floats"}

Node = tuple[bytes, int, float, int, int]


def trees_to_onnx(
    graph: Graph, boosters: Sequence[Any], inputs: str, places: NDArray[np.intp] | None = None
) -> str:
    """The boosters' summed raw scores, of inputs that hold no NaN: a column for each class.

    `places` says where each of their inputs is, if they have been moved.
    """
    dumps = [booster.dump_model() for booster in boosters]
    width = dumps[0]["num_tree_per_iteration"]
    trees = [tree["tree_structure"] for dump in dumps for tree in dump["tree_info"]]
    # ONNX Runtime walks trees much faster in an operator that has only one output.
    return graph.join([_summed(graph, trees[n::width], inputs, places) for n in range(width)])


def _summed(
    graph: Graph, trees: Sequence[Mapping[str, Any]], inputs: str, places: NDArray[np.intp] | None
) -> str:
    fields = defaultdict[str, list[Any]](list)
    for index, tree in enumerate(trees):
        nodes, leaves = _flattened(tree)
        of_nodes = [index] * len(nodes), range(len(nodes)), *zip(*nodes, strict=True)
        of_leaves = [index] * len(leaves), leaves, [0] * len(leaves), leaves.values()
        for name, values in zip(NODE_FIELDS, of_nodes, strict=True):
            fields[f"nodes_{name}"] += values
        for name, each in zip(LEAF_FIELDS, of_leaves, strict=True):
            fields[f"target_{name}"] += each
    if places is not None:
        fields["nodes_featureids"] = places[fields["nodes_featureids"]].clip(0).tolist()
    found = graph.op("TreeEnsembleRegressor", inputs, domain="ai.onnx.ml", n_targets=1)
    # onnx.helper would work out the type of every value, which takes longer than growing the trees.
    for name, values in sorted(fields.items()):
        kind = FIELD_KINDS.get(name, "ints")
        graph.nodes[-1].attribute.add(name=name, type=kind.upper(), **{kind: values})
    return found


def _flattened(root: Mapping[str, Any]) -> tuple[list[Node], dict[int, float]]:
    """A tree's nodes, each before its children, and the value at each leaf's place."""
    nodes: list[Node] = []
    leaves: dict[int, float] = {}

    def add(node: Mapping[str, Any]) -> int:
        first = len(nodes)
        if "leaf_value" in node:
            nodes.append((b"LEAF", 0, 0.0, 0, 0))
            leaves[first] = float(node["leaf_value"])
            return first
        if node["decision_type"] == "==":  # a set of labels becomes a chain of tests
            mode, marks = b"BRANCH_EQ", [float(code) for code in str(node["threshold"]).split("||")]
        else:
            mode, marks = b"BRANCH_LEQ", [_rounded_down(node["threshold"])]
        nodes.extend([(b"LEAF", 0, 0.0, 0, 0)] * len(marks))
        yes, no = add(node["left_child"]), add(node["right_child"])
        for place, mark in enumerate(marks, start=first):
            otherwise = place + 1 if place + 1 < first + len(marks) else no
            nodes[place] = (mode, node["split_feature"], mark, yes, otherwise)
        return first

    add(root)
    return nodes, leaves


def _rounded_down(threshold: float) -> float:
    """The float32 that parts float32 inputs just as this double does."""
    threshold = min(threshold, 1e38)
    nearest = np.float32(threshold)
    return float(
        np.nextafter(nearest, np.float32(-np.inf)) if float(nearest) > threshold else nearest
    )

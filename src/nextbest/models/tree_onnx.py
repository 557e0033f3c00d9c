"""LightGBM's trees as an ONNX operator. onnxmltools would bring in a second graph to splice."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nextbest.features.graph import Graph

NODE_FIELDS = "treeids", "nodeids", "modes", "featureids", "values", "truenodeids", "falsenodeids"
LEAF_FIELDS = "treeids", "nodeids", "ids", "weights"
FIELD_KINDS = {"nodes_modes": "strings", "nodes_values": "floats", "target_weights": "floats"}

Node = tuple[bytes, int, float, int, int]


def trees_to_onnx(
    graph: Graph, booster: Any, inputs: str, places: NDArray[np.intp] | None = None
) -> str:
    """The raw scores of inputs that hold no NaN: one column, or one for each class.

    `places` says where each of the booster's inputs is, if they have been moved.
    """
    dump, fields = booster.dump_model(), defaultdict[str, list[Any]](list)
    width = dump["num_tree_per_iteration"]
    for index, tree in enumerate(dump["tree_info"]):
        nodes, leaves = _flattened(tree["tree_structure"])
        of_nodes = [index] * len(nodes), range(len(nodes)), *zip(*nodes, strict=True)
        of_leaves = [index] * len(leaves), leaves, [index % width] * len(leaves), leaves.values()
        for name, values in zip(NODE_FIELDS, of_nodes, strict=True):
            fields[f"nodes_{name}"] += values
        for name, each in zip(LEAF_FIELDS, of_leaves, strict=True):
            fields[f"target_{name}"] += each
    if places is not None:
        fields["nodes_featureids"] = places[fields["nodes_featureids"]].clip(0).tolist()
    found = graph.op("TreeEnsembleRegressor", inputs, domain="ai.onnx.ml", n_targets=width)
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

"""The one wrapper of LightGBM: small, repeatable models, and their trees as an ONNX operator.

onnxmltools could export the trees too, but would bring in a second graph to splice.
"""

import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from nextbest.arrays import Flags, Floats, Indices, Matrix
from nextbest.plugins import import_sparing
from nextbest.policy.features.graph import Graph

if TYPE_CHECKING:
    from lightgbm import Booster

FEWEST_IN_LEAF = 20  # rows; fewer would let one lucky episode make a leaf
# Where losses are log-likelihoods, a split's gain is a chi-squared statistic. Asking for this much
# ends the boosting when only noise is left, with no need for a validation set.
LEAST_GAIN = 6.0
ROWS_A_LEAF = 500  # a larger sample can support deeper trees, from 8 leaves up to 31
BINNED_ROWS = 7_000  # place the bins' edges well; rare labels need more
PATIENCE = 12  # rounds without a gain on the rows held back
# LightGBM keeps its number of threads in a global, so models can only be fitted side by side if all
# ask for the same. With one, no thread of OpenMP's spins while it waits either.
ALONE: dict[str, Any] = {"num_threads": 1}
REPEATABLE = {"verbosity": -1, "deterministic": True, "force_col_wise": True} | ALONE

_thread = threading.local()


@dataclass
class BoostedTrees:
    """Gradient boosting (Friedman, 2001). Without a booster, it gives 0 everywhere.

    `fit` is for a fixed target. `start` and `grow` are for one that moves between rounds.
    """

    booster: "Booster | None"
    outputs: int = 1
    fitted: Floats = field(default_factory=lambda: np.empty(0))  # on the rows that `start` took

    @classmethod
    def fit(
        cls,
        rows: Matrix,
        target: Floats,
        rounds: int,
        held: Flags | None = None,
        categorical: Sequence[int] = (),
        weight: Floats | None = None,
        **settings: Any,
    ) -> Self:
        """Boost for at most `rounds`, stopping early by the `held` rows. No row may hold NaN."""
        settings = {
            **REPEATABLE,
            "boost_from_average": False,
            "use_missing": False,  # the encoder has marked what is missing
            "feature_pre_filter": False,
            "max_bin": 127,
            "min_data_in_bin": 1,
            "cat_smooth": 1,
        } | settings
        data = _lightgbm().Dataset(
            rows, target, weight=weight, categorical_feature=[*categorical], params=settings
        )
        if held is None:
            return cls(_lightgbm().train(settings | {"early_stopping_round": 0}, data, rounds))
        learned, checked = (data.subset(np.flatnonzero(part).tolist()) for part in (~held, held))
        patient = {"early_stopping_round": PATIENCE} | settings
        return cls(_lightgbm().train(patient, learned, rounds, valid_sets=[checked]))

    @classmethod
    def start(
        cls, rows: Matrix, categorical: Sequence[int] = (), outputs: int = 1, **settings: Any
    ) -> Self:
        """A model of no rounds, ready to `grow` on these rows."""
        trees = cls(None, outputs)
        trees.fitted = trees(rows)
        if len(rows) < 2 * FEWEST_IN_LEAF:
            return trees
        settings = {
            **REPEATABLE,
            "objective": "none",
            "num_class": outputs,
            "learning_rate": 0.2,
            "num_leaves": int(np.clip(len(rows) // ROWS_A_LEAF, 8, 31)),
            "min_data_in_leaf": FEWEST_IN_LEAF,
            "min_data_per_group": FEWEST_IN_LEAF,
            "min_gain_to_split": LEAST_GAIN,
            "max_cat_to_onehot": 8,
            "max_bin": 63,
            "bin_construct_sample_cnt": BINNED_ROWS * (3 if len(categorical) else 1),
        } | settings
        data = _lightgbm().Dataset(rows, params=settings, categorical_feature=[*categorical])
        data.construct()
        if any(data.feature_num_bin(column) > 1 for column in range(rows.shape[1])):
            trees.booster = _lightgbm().Booster(settings, data)
        return trees

    def twin(self, seed: int) -> Self:
        """Another model of no rounds on the same binned rows, which saves binning them again."""
        if self.booster is None:
            return self
        settings = self.booster.params | dict.fromkeys(("extra_seed", "bagging_seed"), seed % 2**31)
        return replace(self, booster=_lightgbm().Booster(settings, self.booster.train_set))

    @property
    def rounds(self) -> int:
        return self.booster.current_iteration() if self.booster else 0

    def grow(self, gradient: Floats, curvature: Floats) -> bool:
        """Add a round and bring `fitted` up to date. False if no split was worth making."""
        _hush()
        if self.booster is None or self.booster.update(fobj=lambda *_: (gradient, curvature)):
            return False
        self.booster.eval_train(self._keep)
        return True

    def _keep(self, fitted: Any, _: Any) -> tuple[str, float, bool]:
        """A metric is the one public way to read the scores that LightGBM holds for its rows."""
        self.fitted = fitted
        return "", 0.0, False

    def cut(self, rounds: int) -> Self:
        """Leave the rounds after these out of the export."""
        if self.booster and rounds:
            self.booster.best_iteration = rounds
        else:
            self.booster = None
        return self

    def finish(self) -> Self:
        """Let go of the training rows."""
        self.fitted = np.empty(0)
        if self.booster:
            self.booster.free_dataset()
        return self

    def __call__(self, rows: Matrix, since: int = 0) -> Floats:
        """The sum of the rounds from `since` on, before any link function."""
        if self.booster is None or since >= self.rounds or not len(rows):
            return np.zeros((len(rows), self.outputs) if self.outputs > 1 else len(rows))
        return np.asarray(self.booster.predict(rows, since, raw_score=True, **ALONE))

    def gains(self, inputs: int) -> Floats:
        """How much of the loss the splits on each input removed."""
        if self.booster is None:
            return np.zeros(inputs)
        return np.asarray(self.booster.feature_importance("gain"), np.float64)

    def to_onnx(self, graph: Graph, inputs: str, places: Indices | None = None) -> str:
        """A column for each output. `places` says where each input is, if they have moved."""
        return sum_to_onnx(graph, [self], inputs, places)


@cache
def _lightgbm() -> Any:
    """Imported on first use, by when it is known whether a user's own code shares the process."""
    return import_sparing("lightgbm")


def _hush() -> None:
    """Each thread has a log level of its own, and prints to stdout until it is given settings."""
    if not getattr(_thread, "hushed", False):
        _lightgbm().Dataset(np.zeros((1, 1)), params=REPEATABLE).construct()
        _thread.hushed = True


def sum_to_onnx(
    graph: Graph, models: Sequence[BoostedTrees], inputs: str, places: Indices | None = None
) -> str:
    if grown := [each.booster for each in models if each.booster is not None and each.rounds]:
        return trees_to_onnx(graph, grown, inputs, places)
    return graph.zeros(inputs, models[0].outputs)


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

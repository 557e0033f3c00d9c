"""EconML's learners and one LightGBM model, on arrays. This runs in EconML's own environment."""

import json
import sys
import time
import warnings

import numpy as np
from econml.dml import CausalForestDML, LinearDML
from econml.dr import DRLearner
from lightgbm import LGBMClassifier, LGBMRegressor

TREES = {"n_estimators": 60, "num_leaves": 12, "min_child_samples": 40, "verbosity": -1}


def effects(model, x, action, reward, panel):
    model.fit(reward, action, X=x, inference=None)
    return np.pad(model.const_marginal_effect(panel).reshape(len(panel), -1), ((0, 0), (1, 0)))


def one_model(x, action, reward, panel):
    def inputs(x, action):
        return np.column_stack([x, np.eye(count)[action]])

    count = action.max() + 1
    model = LGBMRegressor(verbosity=-1).fit(inputs(x, action), reward)
    each = [model.predict(inputs(panel, np.full(len(panel), a))) for a in range(count)]
    return np.column_stack(each)


def main(path):
    warnings.simplefilter("ignore")
    data = list(np.load(path).values())
    outcome, treatment = LGBMRegressor(**TREES), LGBMClassifier(**TREES | {"n_estimators": 25})
    dml = {"model_y": outcome, "model_t": treatment, "discrete_treatment": True, "random_state": 0}
    robust = {"model_regression": outcome, "model_propensity": treatment, "model_final": outcome}
    learners = {
        "CausalForestDML": lambda: effects(CausalForestDML(**dml), *data),
        "LinearDML": lambda: effects(LinearDML(**dml), *data),
        "DRLearner": lambda: effects(DRLearner(**robust, random_state=0), *data),
        "LightGBM": lambda: one_model(*data),
    }
    found = {}
    for name, learner in learners.items():
        started = time.process_time()
        found[name] = learner().argmax(axis=1).tolist(), time.process_time() - started
    print(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1])

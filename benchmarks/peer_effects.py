"""EconML's effects for each row, in the peer's own environment."""

from benchmarks.peer_models import SMALL_TREES, fit, scores


def effects(name, log, x):
    """[row, action], over the first action; and their standard errors, from the causal forest."""
    if name != "causal-forest":
        fit(name, log)
        return scores(x)[:, 1:], None
    from econml.dml import CausalForestDML
    from lightgbm import LGBMClassifier, LGBMRegressor

    treatment = LGBMClassifier(**SMALL_TREES | {"n_estimators": 25})
    models = {"model_y": LGBMRegressor(**SMALL_TREES), "model_t": treatment}
    forest = CausalForestDML(**models, discrete_treatment=True, random_state=0, n_jobs=1)
    found = forest.fit(log.reward, log.action, X=log.x).const_marginal_effect_inference(x)
    return found.point_estimate.reshape(len(x), -1), found.stderr.reshape(len(x), -1)

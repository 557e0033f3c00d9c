"""The estimators that a verdict reports, in the order that it shows them."""

from nextbest.evaluation.estimators.doubly_robust import DR, FQE, WDR, MarginalDR
from nextbest.evaluation.estimators.estimator import Estimator, MeanEstimator
from nextbest.evaluation.estimators.importance import IPS, SNIPS

ESTIMATORS: tuple[Estimator, ...] = (IPS(), SNIPS(), FQE(), DR(), WDR(), MarginalDR())

# Those that may decide. Each assumes less than the one before, and is noisier.
LADDER: tuple[MeanEstimator, ...] = (MarginalDR(), DR(), IPS())

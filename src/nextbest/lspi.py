"""Least-squares policy iteration on arrays, for those who bring their own basis."""

from nextbest.learners.lspi.basis import Custom
from nextbest.learners.lspi.batch import Model, fit, lstdq
from nextbest.learners.lspi.incremental import Incremental
from nextbest.learners.lspi.labels import OneHot
from nextbest.learners.lspi.numbers import Polynomial, Radial, Tiles
from nextbest.learners.lspi.rmax import RMax, Tracker
from nextbest.learners.lspi.samples import Samples
from nextbest.learners.lspi.solve import Solution

__all__ = [
    "Custom",
    "Incremental",
    "Model",
    "OneHot",
    "Polynomial",
    "RMax",
    "Radial",
    "Samples",
    "Solution",
    "Tiles",
    "Tracker",
    "fit",
    "lstdq",
]

"""The settings of `lspi`, on a log and live."""

from abc import ABC
from typing import Literal

from pydantic import Field

from nextbest.learners.lspi.columns import BasisKind
from nextbest.learners.lspi.solve import Solver
from nextbest.training.learner import Learner


class LSPISettings(Learner, ABC):
    name: str = "lspi"
    basis: BasisKind = "auto"
    degree: int = Field(2, ge=0, le=20)  # of a polynomial
    resolution: int | None = Field(None, ge=1)  # centres or tiles along each column
    tilings: int = Field(8, ge=1)
    damping: float | None = Field(None, ge=0)
    iterations: int | None = Field(None, ge=1)
    solver: Solver = "auto"
    workers: int | None = Field(None, ge=1, le=1024)
    rmax: float | None = None  # on a log, giving it turns R-max on
    visits: int | None = Field(None, ge=1)  # after which R-max knows a state and action
    explore: Literal["rmax", "epsilon"] = "rmax"  # live only

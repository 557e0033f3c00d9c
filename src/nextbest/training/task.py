"""What one fit is given."""

import math
from dataclasses import dataclass, field

from nextbest.runs.folder import Workspace
from nextbest.training.dataset import Dataset


@dataclass(frozen=True)
class Task:
    data: Dataset
    seed: int = 0
    workspace: Workspace = field(default_factory=Workspace)
    deadline: float = math.inf  # by time.monotonic; a fit that can will wind down from then on
    ranks_rows: bool = False  # limits need scores that say where an action gains most

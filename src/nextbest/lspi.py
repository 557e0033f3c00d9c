"""Least-squares policy iteration on arrays, for those who bring their own basis.

Here there are two states. Action 0 ends the episode with a reward of 1. In state 0, action 1
leads to state 1, where it ends the episode with a reward of 4.

>>> from nextbest import lspi
>>> samples = lspi.Samples(
...     state=[0, 0, 1, 1],
...     action=[0, 1, 0, 1],
...     reward=[1, 0, 1, 4],
...     discount=[0, 0.5, 0, 0],
...     next_state=[0, 1, 1, 1],
... )
>>> basis = lspi.OneHot(2)
>>> lspi.fit(samples, basis, actions=2).values([0, 1]).round(3).tolist()
[[1.0, 2.0], [1.0, 4.0]]

The example on each name in this module goes on from this one.
"""

from nextbest.rl.lspi.basis import Custom, OneHot
from nextbest.rl.lspi.batch import Incremental, Model, fit, lstdq
from nextbest.rl.lspi.numbers import Polynomial, Radial, Tiles
from nextbest.rl.lspi.rmax import RMax, Tracker
from nextbest.rl.lspi.samples import Samples
from nextbest.rl.lspi.system import Solution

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

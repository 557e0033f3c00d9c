"""Vowpal Wabbit's SquareCB with its default settings, in the peer's own environment."""

import numpy as np

_kept = {}


def start():
    from vowpalwabbit import Workspace

    _kept["model"] = Workspace("--cb_explore_adf --squarecb -q UA --quiet")


def _lines(row, count, taken=None, label=""):
    shared = "shared |U one " + " ".join(f"x{at}:{value:.4f}" for at, value in enumerate(row))
    return [shared, *(f"{label * (action == taken)} |A a{action}" for action in range(count))]


def chances(x, count):
    _kept["count"] = count
    return np.array([_kept["model"].predict(_lines(row, count)) for row in x])


def learn(x, taken, chance, reward):
    for row, action, own, earned in zip(x, taken.tolist(), chance, reward, strict=True):
        _kept["model"].learn(_lines(row, _kept["count"], action, f"0:{-earned}:{own}"))

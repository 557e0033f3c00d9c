import json

import numpy as np
import polars as pl
import pytest

import nextbest
from nextbest.data.layout import EPISODE
from nextbest.policy.features.profile import fit_profile


def profiled(cells, kind, episodes=None):
    rows = pl.DataFrame({"x": cells, EPISODE: episodes or range(len(cells))})
    return fit_profile(rows, {"x": kind}).columns["x"]


def test_numbers_are_kept_as_the_means_of_slices_and_never_as_one_row_had_them():
    found = profiled([float(n) for n in range(40)] + [None] * 10, "number")
    assert found.missing == 0.2
    assert found.quantiles == pytest.approx((4.5, 14.5, 24.5, 34.5))


def test_a_flag_keeps_its_two_values():
    assert profiled([0.0] * 27 + [1.0] * 13, "boolean").quantiles == (0, 0, 0, 1)


def test_rare_labels_and_those_of_one_episode_are_left_out():
    cells = ["web"] * 50 + ["Ann"] * 20 + ["fax"] * 5 + [None] * 25
    found = profiled(cells, "label", [*range(50), *[50] * 20, *range(51, 81)])
    assert (found.shares, found.missing) == ({"web": 0.5}, 0.25)


def test_ids_are_left_out_even_where_they_repeat():
    assert profiled([f"c{n % 200}" for n in range(4000)], "label").shares == {}


def test_lists_and_maps_keep_the_share_of_rows_that_hold_each_id():
    found = profiled([["a", "b"]] * 10 + [["a"]] * 20 + [[]] * 10, "list")
    assert (found.shares, found.missing) == ({"a": 0.75, "b": 0.25}, 0.25)
    found = profiled([[{"key": "a", "value": float(n % 2)}] for n in range(20)], "map")
    assert (found.shares, found.scores) == ({"a": 1}, {"a": 0.5})


def test_a_run_keeps_its_profile_in_policy_json_and_out_of_its_id(tmp_path):
    x = np.random.default_rng(0).normal(size=200)
    log = pl.DataFrame({"x": x, "a": ["p", "q"] * 100, "r": x**2})
    run = nextbest.train(log, tmp_path, action="a", reward="r", learner="trees", holdout=0)
    stored = json.loads((tmp_path / "policy.json").read_text())
    assert not set(stored.pop("profile")["columns"]["x"]["quantiles"]) & set(x)
    (tmp_path / "policy.json").write_text(json.dumps(stored))
    assert nextbest.load(tmp_path).id == run.policy.id

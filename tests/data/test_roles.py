import json

import polars as pl
import pytest

import nextbest
from nextbest.api.read import read_source, with_outcomes
from nextbest.data.columns import Columns
from nextbest.policy.limits import Limit

ROWS = pl.DataFrame(
    {
        "who": [1, 1, 1, 2, 3, 4],
        "store": ["b", "b", None, "a", "b", "c"],
        "x": [1.0, 2, 3, 4, 5, 6],
        "a": ["u", "v", None, "u", "v", "u"],
        "r": [1, 2, 4, 8, 16, 32],
        "late": [0, None, 1, 1, 0, 1],
    }
)
ROLES = {"action": "a", "reward": "r", "episode": "who"}


def test_units_metrics_and_a_minimised_reward_are_held_beside_the_features():
    log = nextbest.read_log(ROWS, **ROLES, unit="store", metrics="late", minimize=True)
    (part,) = log.parts
    assert list(log.features) == ["x"]
    assert part["@reward"].to_list() == [-1, -6, -8, -16, -32]
    assert part["@metric late"].to_list() == [0, 1, 1, 0, 1]
    assert part["@unit"].to_list() == [0, 0, 3, 0, 5]
    assert not log.warnings  # the closing row holds what its decision left blank


@pytest.mark.parametrize("by", ["random", "time"])
def test_a_split_keeps_units_whole(by):
    rows = pl.DataFrame({"store": list(range(10)) * 7, "a": [0, 1] * 35, "r": 1})
    log = nextbest.read_log(rows, action="a", reward="r", unit="store")
    learned, held = (set(side.parts.select("@unit")["@unit"]) for side in log.split(0.3, by))
    assert (len(learned), len(held), learned & held) == (7, 3, set())


def test_a_unit_that_splits_an_episode_is_refused_by_name():
    with pytest.raises(nextbest.InputError, match='row 2: "x" changes within an episode'):
        nextbest.read_log(ROWS, **ROLES, unit="x")


def test_a_metric_that_is_also_a_feature_is_refused_by_name():
    with pytest.raises(nextbest.InputError, match='"late" is both a metric and a feature'):
        nextbest.read_log(ROWS, **ROLES, metrics="late", features="x,late")


def test_new_roles_show_in_a_manifest_only_where_they_are_used():
    assert list(Columns().model_dump())[-1] == "encoding"
    assert Columns(minimize=True).model_dump()["minimize"] is True


@pytest.mark.parametrize("outcome", ["harm", "after.harm"])
def test_the_outcome_that_a_limit_names_is_no_feature_and_costs_no_second_reading(outcome):
    harm = [0, 1, 1, 0]
    cells = {"after": [json.dumps({"harm": n}) for n in harm]} if "." in outcome else {"harm": harm}
    table = pl.DataFrame({"x": [1, 2, 3, 4], "a": list("pqpq"), "r": [1, 0, 1, 0], **cells})
    limits = [Limit(of=outcome, at_most=0.5)]
    log = read_source(table, {"action": "a", "reward": "r"}, limits)
    assert list(log.features) == ["x"]
    assert pl.concat(log.parts)[f"@metric {outcome}"].to_list() == harm
    assert with_outcomes(log, limits) is log

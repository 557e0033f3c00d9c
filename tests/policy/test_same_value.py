"""One value gets one decision, whatever its case or its precision."""

import numpy as np
import polars as pl
import pytest

import nextbest

ROLES = {"action": "a", "reward": "r", "propensity": 0.5, "holdout": 0}


def paying(table, where):
    """Each row twice. Action 1 gains 1 where the condition holds, and loses 1 elsewhere."""
    both = pl.concat([table.with_columns(a=0), table.with_columns(a=1)])
    return both.with_columns(r=pl.col("a") * pl.when(where).then(1.0).otherwise(-1.0))


def test_labels_match_whatever_their_case_unless_two_differ_only_in_that(tmp_path):
    cities = ["Zürich", "Gießen", "la paz", "Nice", "NICE", "Faro"]
    table = paying(pl.DataFrame({"city": cities * 10}), pl.col("city").is_in(cities[:4]))
    policy = nextbest.train(table, tmp_path, learner="table", **ROLES).policy
    asked = {
        "ZÜRICH": "Zürich",
        "GIESSEN": "Gießen",
        "La\xa0 Paz": "la paz",
        "FARO": "Faro",
        "nice": "new",
    }
    for text, known in asked.items():
        assert policy.decide({"city": text}).scores == policy.decide({"city": known}).scores
    assert len({policy.decide({"city": c}).scores[1] for c in ("Nice", "NICE", "new")}) == 3
    for copies in (1, 500):  # a large table takes another path
        found = policy.predict(
            pl.DataFrame({"city": [*cities[:3], "Faro"] * copies}).select(
                pl.all().str.to_uppercase()
            )
        )
        assert found["action"].to_list() == [1, 1, 1, 0] * copies


def test_so_do_the_ids_of_a_list(tmp_path):
    table = paying(
        pl.DataFrame({"tags": [["tea"], ["golf"]] * 20}), pl.col("tags").list.contains("tea")
    )
    policy = nextbest.train(table, tmp_path, learner="table", **ROLES).policy
    assert [policy.decide({"tags": [tag]}).action for tag in ("TEA", "Golf")] == [1, 0]


@pytest.mark.parametrize("logged", [pl.Float32, pl.Float64])
@pytest.mark.parametrize("learner", ["rules", "trees"])
def test_a_single_precision_07_is_07(learner, logged, tmp_path):
    """Its mean is 0.7 too, which is where trees like to split. `stamp` needs double precision."""
    values = [0.5, 0.6, 0.7, 0.8, 0.9]
    table = pl.DataFrame({"x": values * 40, "stamp": 1e9 + np.arange(200) // 5 % 2})
    table = paying(table, pl.col("x") >= 0.7).cast({"x": logged})
    policy = nextbest.train(table, tmp_path, learner=learner, **ROLES).policy
    for dtype in (pl.Float32, pl.Float64):
        asked = pl.DataFrame({"x": values, "stamp": 1e9}).cast({"x": dtype})
        assert policy.predict(asked)["action"].to_list() == [0, 0, 1, 1, 1]
    ways = (0.7, np.float32(0.7), float(np.float32(0.7)))
    assert len({policy.decide({"x": x, "stamp": 1e9}).scores[1] for x in ways}) == 1
    if learner == "rules":
        assert "0.7\n" in (tmp_path / "rules.txt").read_text().replace(",", "\n")

"""A near-copy of a protected column is no feature, and a column that merely goes with it is."""

import numpy as np
import polars as pl

import nextbest
from tests.serving.runs import Step, indifferent, journal

ROLES = {"action": "a", "reward": "r", "propensity": 0.5}


def people(count=1000):
    """Treating gains 1 for men and loses 1 for women. One title in twelve is Dr."""
    random = np.random.default_rng(0)
    man, treat = random.random((2, count)) < 0.5
    age = random.integers(20, 80, count)
    title = np.where(man, "Mr", random.choice(["Ms", "Mrs"], count))
    return pl.DataFrame(
        {
            "sex": np.where(man, "m", "f"),
            "title": np.where(random.random(count) < 1 / 12, "Dr", title),
            "male_flag": man ^ (random.random(count) < 0.02),
            "height": random.normal(165 + 12 * man, 7),
            "likes_golf": man ^ (random.random(count) < 0.2),
            "age": age,
            "born": 2025 - age,
            "income": age + random.normal(0, 15, count),
            "order": [f"no. {n}" for n in range(count)],
            "a": treat,
            "r": treat * np.where(man, 1.0, -1.0),
        }
    )


def test_near_copies_are_left_out_and_ordinary_columns_stay():
    found = nextbest.read_log(people(), **ROLES, protected="sex,age").summary()
    assert list(found["features"]) == ["height", "likes_golf", "income"]  # "order" is an id
    copies = [
        each.split('"')[1:4:2] for each in found["warnings"] if "all but a copy of the" in each
    ]
    assert copies == [["title", "sex"], ["male_flag", "sex"], ["born", "age"]]


def test_only_its_full_name_in_features_keeps_one():
    log = nextbest.read_log(people(), **ROLES, protected="sex", features="Title,m*,height")
    assert list(log.summary()["features"]) == ["title", "height"]


def test_the_run_says_so_and_treats_the_sexes_alike(tmp_path):
    rows = people().select("sex", "title", "income", "a", "r")
    run = nextbest.train(rows, tmp_path, **ROLES, protected="sex", learner="table", holdout=0)
    assert any('"title" is all but a copy' in each for each in run.evaluation.warnings)
    as_men, as_women = (rows.with_columns(title=pl.lit(each)) for each in ("Mr", "Ms"))
    assert run.policy.predict(as_men).equals(run.policy.predict(as_women))


def test_it_stays_out_where_requests_send_it_without_the_protected_column(tmp_path):
    log = nextbest.read_log(
        people().select("sex", "title", "age", "a", "r"), **ROLES, protected="sex"
    )
    journal(path := tmp_path / "j.sqlite", [Step({"title": "Mr", "age": 30})] * 3, indifferent(log))
    assert list(nextbest.read_log(path).summary()["features"]) == ["age"]

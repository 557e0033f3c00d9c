import json
from datetime import date

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nextbest
from nextbest.data.groups import groups_of
from nextbest.evaluation.diagnostics.proxies import proxies
from tests.serving.runs import Step, indifferent, journal

ROLES = {"action": "offer", "reward": "paid", "propensity": 0.5}


def visits(count=4000, seed=0):
    """Mail gains 4 on the web and loses 2 in a shop. Only height follows gender."""
    random = np.random.default_rng(seed)
    web, mail, man = random.random((3, count)) < [[0.75], [0.5], [0.5]]
    return pl.DataFrame(
        {
            "channel": np.where(web, "web", "shop"),
            "age": np.arange(count) % 40 + 21,
            "gender": np.where(man, "m", "f"),
            "height": random.normal(165 + 10 * man, 7),
            "shoe": random.normal(size=count),
            "postcode": random.integers(3000, size=count).astype(str).astype(object) + "x",
            "offer": np.where(mail, "mail", "none"),
            "paid": mail * np.where(web, 4, -2) + random.normal(size=count),
        }
    )


def sizes(values):
    cells = pl.Series("x", values)
    counts = {n: cells.to_frame().select(e.sum()).item() for n, e in groups_of(cells).items()}
    return {name: count for name, count in counts.items() if count}


def test_segments_hold_the_true_lift_and_the_actions(command, tmp_path):
    visits().write_csv(tmp_path / "log.csv")
    flags = ["log.csv", "--action", "offer", "--reward", "paid", "--propensity", "0.5"]
    flags += ["--always", "mail", "--segments", "channel,age", "--ignore", "channel,postcode"]
    found = json.loads(command("evaluate", *flags, "--json").stdout)["segments"]
    # Half were mailed already. The models ignore the channel and expect mail to gain 2.5, so a
    # row's lift is off by 0.5 on the web and by 3.5 in a shop, beside noise of 1.
    for name, share, lift, off in (("web", 0.75, 2, 0.5), ("shop", 0.25, -1, 3.5)):
        own = found["channel"][name]
        assert own["share"] == pytest.approx(share, abs=0.02)
        assert own["lift"]["value"] == pytest.approx(lift, abs=0.15)
        width = 3.92 * ((1 + off**2) / (4000 * share)) ** 0.5
        assert own["lift"]["high"] - own["lift"]["low"] == pytest.approx(width, rel=0.2)
        assert own["actions"]["mail"] == {"logged": pytest.approx(0.5, abs=0.05), "policy": 1}
    quarters = ["up to 30", "over 30, up to 40", "over 40, up to 50", "over 50"]
    assert {name: own["share"] for name, own in found["age"].items()} == dict.fromkeys(
        quarters, 0.25
    )


def test_groups_are_values_or_quarters_and_many_labels_are_taken_together():
    assert sizes([True, False, None, True]) == {"false": 1, "true": 2, "(blank)": 1}
    assert sizes([1.0, 2.5, float("nan")]) == {"1": 1, "2.5": 1, "(blank)": 1}
    assert sizes([19.99, 2718.2818]) == {"19.99": 1, "about 2720": 1}
    assert sizes(["common"] * 10 + [f"id {n}" for n in range(5000)]) == {
        "common": 10,
        "(the others)": 5000,
    }
    days = pl.datetime_range(date(2025, 1, 1), date(2025, 1, 12), "1d", eager=True)
    assert next(iter(sizes(days).items())) == ("up to 2025-01-03", 3)


@given(st.lists(st.none() | st.floats(), min_size=1) | st.lists(st.text(max_size=2), min_size=1))
def test_every_value_is_in_one_group(values):
    values = [*values, "a" if isinstance(values[0], str) else 1.0]
    assert sum(sizes(values).values()) == len(values)


def test_a_protected_column_is_no_feature_whatever_the_flags_say(tmp_path):
    flags = {"features": "gender,height,shoe,channel", "protected": "Gender"}
    run = nextbest.train(visits(), tmp_path, learner="table", holdout=0.3, **ROLES, **flags)
    assert list(run.policy.manifest.features) == ["height", "shoe", "channel"]
    assert list(run.evaluation.segments["gender"]) == ["f", "m"]
    [warning] = [each for each in run.evaluation.warnings if "protected" in each]
    assert warning.startswith('"height" stands in for the protected column "gender"')
    assert not nextbest.evaluate(visits(200, 1).drop("gender"), run.policy).segments


def test_it_stays_out_of_every_policy_that_is_trained_on_the_journals(tmp_path):
    """The second journal never sees the column, and the third does again."""
    log = nextbest.read_log(
        visits(50).select("age", "gender", "offer", "paid"), **ROLES, protected="gender"
    )
    for turn, row in enumerate(
        [{"age": 30, "gender": "f"}, {"age": 30}, {"age": 3, "gender": "m"}]
    ):
        journal(path := tmp_path / f"{turn}.sqlite", [Step(row)] * 3, indifferent(log))
        log = nextbest.read_log(path)
        assert (list(log.features), log.columns.protected) == (["age"], ("gender",))


@pytest.mark.parametrize("seed", range(2))
def test_proxies_are_named_alone_or_together_and_unrelated_columns_are_not(seed):
    rows, random = visits(3000, seed), np.random.default_rng(seed + 10)
    wage = random.uniform(0, 10, 3000)
    rows = rows.with_columns(wage=wage, years=pl.col("age") - 18 + random.normal(0, 4, 3000))
    rows = rows.with_columns(bonus=pl.col("wage") + 0.8 * (pl.col("gender") == "m"))
    found = proxies(nextbest.read_log(rows, **ROLES, protected="gender,age"))
    assert [(each.protected, sorted(each.columns)) for each in found] == [
        ("gender", ["height"]),
        ("gender", ["bonus", "wage"]),
        ("age", ["years"]),
    ]


def test_an_outcome_or_a_list_is_refused_as_a_group():
    with pytest.raises(nextbest.InputError, match='--segments names "paid", which is known only'):
        nextbest.read_log(visits(50), **ROLES, segments="paid")
    with pytest.raises(nextbest.InputError, match='"tags" holds lists'):
        nextbest.read_log(visits(50).with_columns(tags=["a"]), **ROLES, protected="tags")

import re

import numpy as np
import polars as pl
import pytest

from nextbest import InputError, evaluate, read_log
from nextbest.evaluation.kinds import items as item_kind
from nextbest.worlds import slates as world

ITEMS = pl.DataFrame({"item": range(6), "worth": np.arange(6.0)})


def item_log(chances, rows=2000, **columns):
    random = np.random.default_rng(0)
    item = random.choice(6, rows, p=chances)
    table = pl.DataFrame(
        {"item": item, "r": item + random.normal(size=rows), "p": np.take(chances, item)}
    )
    columns = columns or {"propensity": "p"}
    return read_log(table, action="item", reward="r", action_features=ITEMS, **columns)


@pytest.mark.parametrize("columns", [{}, {"ignore": "p"}])
def test_a_rule_on_items_is_valued_with_logged_or_estimated_propensities(columns):
    log = item_log([0.3, 0.2, 0.2, 0.1, 0.1, 0.1], **columns)
    always, uniform = evaluate(log, always=4), evaluate(log, uniform=True)
    assert always.verdict == "better"
    assert always.policy.value == pytest.approx(4, abs=0.2)
    assert uniform.policy.value == pytest.approx(2.5, abs=0.1)


def test_items_that_were_never_logged_rest_on_a_model():
    found = evaluate(item_log([0.25, 0.25, 0.25, 0.25, 0, 0]), uniform=True)
    assert found.verdict == "unclear"
    assert found.unsupported == pytest.approx(1 / 3, abs=0.03)
    assert any(re.match("3[2-4]% of the policy's choices", each) for each in found.warnings)


def test_a_rule_must_name_an_item():
    with pytest.raises(InputError, match='row 1: --always is "9"'):
        evaluate(item_log([1 / 6] * 6, 50), always=9)


def test_a_verdict_on_too_many_pairs_takes_a_sample(monkeypatch):
    monkeypatch.setattr(item_kind, "MOST_PAIRS", 3000)
    found = evaluate(item_log([1 / 6] * 6), uniform=True)
    assert found.episodes == pytest.approx(500, abs=60)
    assert any("rows were judged" in warning for warning in found.warnings)


@pytest.mark.parametrize("rule", [world.random_rule, world.logging_rule])
def test_slates_are_judged_item_by_item(rule):
    rows = world.simulate(4000, 0, rule)
    listed = (
        rows["candidates"]
        .str.split("|")
        .list.eval(pl.element().cast(pl.Enum(world.VIDEOS)).to_physical())
    )
    videos = listed.list.to_array(world.OFFERED).to_numpy().astype(int)
    best = np.argsort(-world.appeal(rows, videos), axis=1, kind="stable")[:, : world.SIZE]
    wanted = ["|".join(names) for names in world.VIDEOS[np.take_along_axis(videos, best, axis=1)]]
    log = read_log(rows.with_columns(wanted=pl.Series(wanted)), **world.COLUMNS)
    # With gamma 0.5 the rule differs from the log by far more than the interval is wide.
    found = evaluate(log, choice="wanted", gamma=0.5)
    lift = world.true_value(world.click_rule, 0.5) - world.true_value(rule, 0.5)
    assert 0 < found.lift.low < lift < found.lift.high
    assert found.propensities == ("logged" if rule is world.random_rule else "estimated")
    assert any("not on the rest of the slate" in each for each in found.assumptions)

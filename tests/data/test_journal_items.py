import polars as pl
import pytest

from nextbest import read_log
from nextbest.data.layout import ACTION, AVAILABLE, CLICKED, PROPENSITY
from tests.serving.runs import Step, at_random, by_first_feature, journal, shop

KINDS = {"price": "number", "size": "label", "new": "boolean", "since": "date"}
NEW = {"sku": 9, "price": 90, "size": 8, "new": False, "since": "2025-03-01"}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "journal"


def prices(log, column):
    """In place of the indices that the column holds."""
    known = log.items["price"]
    cells = pl.concat(log.parts)[column].to_list()
    return [
        known[c].to_list() if isinstance(c, list) else c if c is None else known[c] for c in cells
    ]


def test_a_journal_carries_its_catalogue(path):
    journal(path, [Step({"x": 1}), Step({"x": 2})], shop())
    log = read_log(path)
    assert (log.actions.key, log.actions.features) == ("sku", KINDS)
    assert (prices(log, ACTION), prices(log, AVAILABLE)) == ([30, 30], [None, None])
    journal(path, [Step(available=[2, 1])], shop())
    assert prices(read_log(path), AVAILABLE) == [[10, 20, 30], [10, 20, 30], [20, 10]]


def test_candidates_are_read_as_each_request_had_them(path):
    steps = [
        Step(candidates=[NEW, {"sku": 2}]),
        Step(candidates=[NEW | {"price": 5}, {"sku": 2}, {"sku": 3}], available=[9, 2]),
        Step(),
    ]
    policy = shop()
    for _ in range(2):  # the next policy takes the same requests
        journal(path, steps, policy)
        log = read_log(path)
        assert log.actions.features == KINDS
        assert prices(log, ACTION)[:3] == [90, 20, 30]
        assert prices(log, AVAILABLE)[:3] == [[90, 20], [5, 20], [10, 20, 30]]
        policy = by_first_feature(log)
    assert set(policy.decide({}, candidates=[NEW, {"sku": 2}]).scores) == {9, 2}


def test_slates_and_their_clicks(path):
    steps = [Step(click=1, episode="e"), Step(reward=None, episode="e"), Step(available=[1])]
    decisions = journal(path, steps, shop(slates=True, name="epsilon", epsilon=1))
    log = read_log(path)
    shown = [10 * item for item in decisions[0].action]
    assert (log.actions.kind, log.actions.size) == ("slates", 2)
    assert prices(log, ACTION) == [shown, None, [10]]
    assert prices(log, CLICKED) == [shown[1], None, None]
    assert pl.concat(log.parts)[PROPENSITY][0] == pytest.approx(1 / 6)


def test_items_that_are_nothing_but_their_features(path):
    both = [{"price": 1.0}, {"price": 2.0}]
    rows = pl.DataFrame({"push": both, "pushes": [both] * 2, "paid": 0})
    policy = by_first_feature(read_log(rows, action="push", reward="paid", available="pushes"))
    steps = [Step(), Step(candidates=[{"price": 7}, both[0]]), Step({"pushes": both[:1]})]
    journal(path, steps, policy)
    log = read_log(path)
    assert (log.actions.key, log.features, prices(log, ACTION)) == (None, {}, [2, 7, 1])
    assert prices(log, AVAILABLE) == [[1, 2], [7, 1], [1]]


def test_a_journal_of_labels_can_be_given_an_item_table(path):
    decisions = journal(path, [Step()] * 4, at_random("1,2"))
    items = pl.DataFrame({"sku": [1, 2], "price": [10, 20]})
    log = read_log(path, action_features=items)
    assert prices(log, ACTION) == [10 * decision.action for decision in decisions]

"""The caller's own ids, and rewards that are revised."""

import sqlite3
from contextlib import closing

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.shop import Shop
from nextbest import InputError, read_log
from nextbest.api.read import read_source
from nextbest.journal.records import Outcome
from nextbest.policy.limits import Limit
from nextbest.serving.messages import RefusalError, parse, status_of
from tests.serving.runs import at_random


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    at_random("call,email,none").save(folder := tmp_path_factory.mktemp("live"))
    return Shop(folder, explore=0)


def stored(shop, query, *values):
    with closing(sqlite3.connect(shop.live / "journal.sqlite")) as journal:
        return journal.execute(query, values).fetchall()


def stands(shop, name):
    tables = "decisions JOIN rewards USING (number) LEFT JOIN metrics USING (number)"
    return stored(shop, f"SELECT reward, metrics FROM {tables} WHERE id = ?", name)[0]


def refusal(act, *arguments):
    with pytest.raises((RefusalError, InputError)) as refused:
        act(*arguments)
    return status_of(refused.value), str(refused.value)


def test_a_repeat_gets_the_stored_answer_and_decides_nothing(shop):
    request = {"id": "order-1", "features": {"a": 1, "b": 2.0}, "available": ["call", "none"]}
    at_once = shop.decide([request] * 20)
    later = shop.decide([request | {"features": {"b": 2, "a": 1}}])
    assert at_once + later == [at_once[0]] * 21
    assert at_once[0]["id"] == "order-1"
    assert stored(shop, "SELECT count(*) FROM decisions WHERE id = 'order-1'") == [(1,)]
    for field, other in (("features", {"a": 2}), ("available", ["call"]), ("episode", "e")):
        status, detail = refusal(shop.decide, [request | {field: other}])
        assert (status, f'"{field}"' in detail) == (409, True)


def test_own_ids_may_be_numbers_or_look_like_the_services(shop):
    (given_out,) = shop.decide([{"features": {}}])
    assert refusal(shop.decide, [{"features": {}, "id": given_out["id"]}])[0] == 409
    shop.decide({"features": {}, "id": name} for name in (1, "1-abc"))
    assert shop.reward([{"id": 1, "reward": 3}, {"id": "1-abc", "reward": 4}]) == [False] * 2
    assert [stands(shop, name)[0] for name in ("1", "1-abc")] == [3, 4]


def test_a_loan_that_defaults_later(shop):
    shop.decide([{"features": {}, "id": "loan"}])
    first = {"id": "loan", "reward": 100, "metrics": {"accepted": 1, "defaulted": 0}}
    default = {"id": "loan", "reward": -900, "metrics": {"defaulted": True}, "mode": "replace"}
    recovered = {"id": "loan", "reward": 250, "mode": "add", "event": "sale"}
    sent = [first, default, default, recovered, recovered, first]
    assert shop.reward(sent) == [False, False, True, False, True, True]
    assert stands(shop, "loan") == (-650, '{"accepted":1.0,"defaulted":1.0}')
    earlier = "SELECT mode, reward FROM revisions JOIN own_ids USING (number) WHERE id = 'loan'"
    assert stored(shop, earlier + " ORDER BY time") == [
        ("first", 100),
        ("replace", -900),
        ("add", 250),
    ]
    assert refusal(shop.reward, [recovered | {"reward": 260}])[0] == 409
    assert '"mode": "replace"' in refusal(shop.reward, [first | {"reward": 1}])[1]


def test_a_late_retry_of_a_correction_with_a_key_undoes_nothing(shop):
    shop.decide([{"features": {}, "id": "bill"}])
    one, two = ({"id": "bill", "reward": n, "mode": "replace", "event": n} for n in (1, 2))
    assert shop.reward([one, two, one]) == [False, False, True]
    assert stands(shop, "bill")[0] == 2


@given(st.lists(st.integers(-9, 9), min_size=1, max_size=5), st.randoms(use_true_random=False))
def test_additions_count_once_in_any_order_with_any_retries(shop, amounts, random):
    name = shop.decide([{"features": {}}])[0]["id"]
    modes = [{}, *({"mode": "add", "event": n} for n in range(1, len(amounts)))]
    each = [
        {"id": name, "reward": amount, "metrics": {"payments": 1}, **mode}
        for amount, mode in zip(amounts, modes, strict=True)
    ]
    random.shuffle(sent := each + random.choices(each, k=4))
    assert shop.reward(sent).count(False) == len(amounts)
    assert stands(shop, name) == (sum(amounts), f'{{"payments":{len(amounts)}.0}}')


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ('"mode": "add"', "event"),
        ('"event": "e"', "event"),
        ('"mode": "sum"', "mode"),
        ('"metrics": {"a": "1"}', "metrics"),
        ('"metrics": {"a": 1e40}', "metrics"),
        ('"metrics": [1]', "metrics"),
    ],
)
def test_a_bad_revision_is_refused_by_its_field(fields, name):
    status, detail = refusal(parse, Outcome, f'{{"id": "a", "reward": 1, {fields}}}'.encode())
    assert (status, detail.split()[0]) == (422, f'"{name}"')


def test_metrics_are_outcomes_of_the_log_and_never_features(tmp_path):
    at_random().save(tmp_path)
    shop = Shop(tmp_path, explore=0)
    shop.decide({"features": {"amount": n}, "id": n} for n in range(4))
    shop.reward({"id": n, "reward": 1, "metrics": {"sold": n, "amount": -n}} for n in range(4))
    shop.reward([{"id": 3, "reward": 5, "metrics": {"late": 1}, "mode": "add", "event": "e"}])
    log = read_log(tmp_path)
    assert log.features == {"amount": "number"}
    assert set(log.columns.metrics) == {"sold", "metric_amount", "late"}
    rows = pl.concat(log.parts).select("amount", "@reward", "@metric sold", "@metric late").rows()
    assert rows == [(0, 1, 0, 0), (1, 1, 1, 0), (2, 1, 2, 0), (3, 6, 3, 1)]
    assert read_log(tmp_path, metrics="sold").features == {"amount": "number"}


def test_a_limit_on_one_metric_of_a_journal_keeps_the_others(tmp_path):
    at_random().save(tmp_path)
    shop = Shop(tmp_path, explore=0)
    shop.decide({"features": {"amount": n}, "id": n} for n in range(4))
    shop.reward({"id": n, "reward": 1, "metrics": {"sold": n, "late": 0}} for n in range(4))
    log = read_source(tmp_path, {}, [Limit(of="Late", at_most=1)])
    assert log.columns.metrics == ("sold", "late")

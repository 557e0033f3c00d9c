import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nextbest import InputError, read_log
from nextbest.data.actions.catalogue import Listed, taken_first
from nextbest.data.layout import ACTION, AVAILABLE, CLICKED, LOGGED

ITEMS = "a,price,shop\n1,2.5,7\n2,3.5,8\n3,,7\n"


@pytest.fixture
def described(read, tmp_path):
    def read_both(text, items=ITEMS, **columns):
        (tmp_path / "items.csv").write_text(items)
        return read(text, action_features=tmp_path / "items.csv", **columns)

    return read_both


def cells(log, *names):
    return pl.concat(log.parts).select(names).rows()


def test_actions_index_the_item_table_which_may_hold_more(described):
    log = described("a,r,open\n2,1,3|2|2\n1.0,0,1\n", available="open")
    assert cells(log, ACTION, AVAILABLE) == [(1, [2, 1]), (0, [0])]
    assert log.items[LOGGED].to_list() == [1, 1, 0]
    assert log.summary()["actions"] == {"1": 1, "2": 1}


def test_flags_reach_the_item_table(described):
    log = described("a,r,x,y\n1,1,5,6\n", categorical="shop", ignore="price,y")
    assert (log.actions.features, log.features) == ({"shop": "label"}, {"x": "number"})
    with pytest.raises(InputError, match='no column "nowhere"'):
        described("a,r\n1,1\n", ignore="nowhere")


@pytest.mark.parametrize(
    ("text", "items", "columns", "message"),
    [
        ("a,r\n1,0\n9,0\n", ITEMS, {}, 'log.csv, row 3: "a" names "9", which the item table lacks'),
        ("a,r,o\n1,0,1\n1,0,1|9\n", ITEMS, {"available": "o"}, 'row 3: "o" names "9"'),
        ("a,r\n1,0\n", ITEMS + "2,1,1\n", {}, 'items.csv, row 5: "a" is "2" again'),
        ("a,r\n1,0\n", ITEMS + ",1,1\n", {}, 'items.csv, row 5: "a" is blank'),
        ("a,r\n1,0\n", "id,price\n1,2\n", {}, 'items.csv has no column "a"'),
        ("a,r\n1,0\n", "a,price\n", {}, "items.csv has no rows"),
        (
            "a,r,c\n1|2,0,\n1|2,0,3\n",
            ITEMS,
            {"clicked": "c"},
            'row 3: "c" is "3", which "a" did not',
        ),
        ("a,r,c\n1|2|1,0,\n", ITEMS, {"clicked": "c"}, 'row 2: "a" holds "1" twice'),
        ("a,r,c\n1|9,0,\n", ITEMS, {"clicked": "c"}, 'row 2: "a" names "9"'),
        ("a,r\n1,0\n", ITEMS, {"continuous": True}, "--continuous is for amounts"),
    ],
)
def test_bad_input_is_refused_with_its_row(described, text, items, columns, message):
    with pytest.raises(InputError, match=message):
        described(text, items, **columns)


def test_slates_need_no_item_table(read):
    log = read("a,r,c,o\nq|p,1,p,p|q|s\nq,0,,q\n", clicked="c", available="o")
    assert cells(log, ACTION, CLICKED, AVAILABLE) == [([1, 0], 0, [0, 1, 2]), ([1], None, [1])]
    assert (log.actions.size, log.features) == (2, {})


def test_an_action_that_is_a_record_is_matched_by_value():
    offered = [{"q": 0, "p": 1}, {"q": 1, "p": 0}]
    table = pl.DataFrame({"a": [{"p": 0.0, "q": 1.0}], "o": [offered], "r": [1]})
    log = read_log(table, action="a", reward="r", available="o")
    assert log.items.select("p", "q").row(cells(log, ACTION)[0][0]) == (0, 1)
    assert (len(log.items), log.warnings) == (2, ())


def test_records_with_keys_override_the_item_table_row_by_row():
    offered = [[{"a": 1, "price": 9.0}, {"a": 2, "price": None}], [{"a": 1, "price": 8.0}]] * 2
    table = pl.DataFrame({"a": [2, 1, 1, 1], "o": offered, "r": [0] * 4})
    items = pl.DataFrame({"a": [1, 2], "price": [1.0, 2.0], "size": [[5.0], [6.0]]})
    log = read_log(table, action="a", reward="r", available="o", action_features=items)
    taken = log.items[pl.concat(log.parts)[ACTION]]
    assert taken.select("price", "size.0").rows() == [(2, 6), (8, 5), (9, 5), (8, 5)]
    with pytest.raises(InputError, match='row 2: "a" names "2", which "o" lacks'):
        read_log(table.with_columns(a=2), action="a", reward="r", available="o")


@given(st.lists(st.none() | st.lists(st.integers(0, 11), unique=True), min_size=1, max_size=6))
def test_groups_hold_every_candidate_and_samples_hold_no_repeat(lists):
    listed = Listed(pl.Series(lists, dtype=pl.List(pl.Int32)), 12)
    whole = [list(range(12)) if items is None else items for items in lists]
    found = {
        r: p[p >= 0].tolist() for rs, ps in listed.groups(10) for r, p in zip(rs, ps, strict=True)
    }
    assert found == dict(enumerate(whole))
    for items, places in zip(whole, listed.sample(5, np.random.default_rng(0)), strict=True):
        assert len(set(places) & set(items)) == (places >= 0).sum() == min(5, len(items))


def test_what_was_taken_comes_first():
    places = taken_first(np.array([[7, 2], [4, -1]]), np.array([[1, 2, 3], [3, 4, -1]]))
    assert places.tolist() == [[7, 2, 1], [4, 3, -1]]

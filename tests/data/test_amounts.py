import polars as pl
import pytest

from nextbest import InputError, read_log

PRICES = "x,a,dose,r\n1,10.5,1,0\n2,30,2,1\n3,20,4,1\n"


def test_bounds_default_to_the_logged_range(read):
    summary = read(PRICES, action="a,dose", continuous=True).summary()
    assert summary["actions"] == {"a": {"low": 10.5, "high": 30}, "dose": {"low": 1, "high": 4}}
    assert summary["features"] == {"x": "number"}


@pytest.mark.parametrize(("bounds", "high"), [("0,50", (50, 50)), ("0,50,0,5", (50, 5))])
def test_bounds_are_given_once_or_for_each_amount(read, bounds, high):
    assert read(PRICES, action="a,dose", continuous=True, bounds=bounds).actions.high == high


def test_a_structs_fields_are_amounts():
    frame = pl.DataFrame({"a": [{"up": 1.0, "on": 5.0}, {"up": 2.0, "on": 6.0}], "r": [0, 1]})
    actions = read_log(frame, action="a", reward="r", continuous=True).actions
    assert (actions.names, actions.struct) == (("up", "on"), True)


def test_amounts_outside_the_bounds_are_kept_and_counted(read):
    log = read(PRICES, continuous=True, bounds="0,15")
    assert log.size.transitions == 3
    assert '2 rows had a "a" outside --bounds 0,15, first at' in log.warnings[0]


def test_an_amount_with_one_value_or_few_is_pointed_out(read):
    assert "never varies" in read("a,r\n5,0\n5,1\n", continuous=True).warnings[0]
    assert "only 2 values" in read("a,r\n" + "5,0\n9,1\n" * 10, continuous=True).warnings[0]


@pytest.mark.parametrize(
    ("text", "columns", "message"),
    [
        (PRICES, {"bounds": "5,1"}, "LOW below HIGH"),
        (PRICES, {"bounds": "1,2,3"}, "once or for each"),
        (PRICES, {"bounds": "0,1"}, "no value of"),
        (PRICES, {"available": "x"}, "--bounds instead"),
        ("a,r\n1,0\ninf,1\n", {}, "finite number"),
        ("a,b,r\n1,2,0\n3,,1\n", {"action": "a,b"}, "finite number"),
    ],
)
def test_bad_amounts_are_refused(read, text, columns, message):
    with pytest.raises(InputError, match=message):
        read(text, continuous=True, **columns)

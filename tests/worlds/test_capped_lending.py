import polars as pl

from nextbest.worlds import capped_lending


def sent_a_day(rows, funder):
    return rows.filter(funder=funder).group_by(pl.col("sent_at").dt.date()).len()["len"]


def test_a_funder_closes_when_it_is_full_and_not_before():
    rows = capped_lending.simulate(1000, caps={"north": 20, "atlas": 0})
    assert sent_a_day(rows, "north").to_list() == [20] * 5
    assert sent_a_day(rows, "atlas").is_empty()
    north = pl.col("funder") == "north"
    full = (north.cum_sum() - north).over(pl.col("sent_at").dt.date()) == 20
    first = rows.with_columns(full=full).filter(round=1)  # north takes anyone whom it has not seen
    assert (first["open_funders"].str.contains("north") == ~first["full"]).all()
    assert first["applicant"].to_list() == list(range(1, 1001))


def test_only_an_accepted_loan_earns_or_defaults():
    rows = capped_lending.simulate(1000)
    assert ((rows["margin"] > 0) == (rows["accepted"] == 1)).all()
    assert rows.filter(defaulted=1)["accepted"].min() == 1
    assert rows.filter(funder="decline")["accepted"].max() == 0

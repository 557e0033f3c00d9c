import polars as pl
import pytest

from nextbest.worlds import offers


@pytest.mark.parametrize(
    ("who", "chances"),
    [
        ("days_since_order < 60 AND member", [0.3, 0.5, 0.22]),
        ("days_since_order > 120 AND NOT member", [0.2, 0.15, 0.45]),
    ],
)
def test_offers_are_even_and_earn_what_the_story_says(who, chances):
    rows = offers.simulate(100_000).filter(pl.sql_expr(who))
    for offer, chance in zip(offers.OFFERS, chances, strict=True):
        profits = rows.filter(offer=offer)["profit"]
        assert len(profits) / len(rows) == pytest.approx(1 / 3, abs=0.015)
        assert profits.mean() == pytest.approx(40 * chance, abs=1.2)

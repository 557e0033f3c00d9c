import numpy as np
import pytest

from nextbest.worlds import pricing


def test_no_price_on_a_grid_beats_the_best_one():
    rows, grid = pricing.panel().head(50), np.arange(15, 120, 0.01)[:, None]
    profits = (grid - pricing.COST) * pricing.buying(rows, grid)
    np.testing.assert_allclose(
        pricing.best_prices(rows), grid[profits.argmax(axis=0), 0], atol=0.01
    )


def test_the_log_earns_the_old_rules_value_and_has_true_densities():
    log = pricing.simulate(50_000)
    assert log["profit"].mean() == pytest.approx(pricing.logged_value(), abs=0.3)
    assert (1 / log["density"]).mean() == pytest.approx(
        2 * pricing.REACH * pricing.JITTER, rel=0.02
    )

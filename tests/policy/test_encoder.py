from datetime import date, datetime

import numpy as np
import onnxruntime
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nextbest import read_log
from nextbest.data.features import CellReader
from nextbest.policy.features.encoder import fit_encoder
from nextbest.policy.features.graph import ROWS, Graph, Session


class Fitted:
    """An encoder fitted to some columns, with each way of running it."""

    def __init__(self, **columns):
        log = read_log(pl.DataFrame(columns).with_columns(a=1, r=0), action="a", reward="r")
        rows = pl.concat(log.parts)
        self.encoder = fit_encoder(rows, log.features)
        self.states = self.encoder.encode(rows)
        self.cells = CellReader(log.features, log.spellings)
        graph = Graph()
        self.model = graph.model(
            {"state": (self.encoder.to_onnx(graph), (ROWS, self.encoder.width))}
        )
        self.session = Session(self.model)

    def row(self, **cells):
        state = self.session.run(self.encoder.pack_row(self.cells.read(cells)))["state"][0]
        return dict(zip((slot.name for slot in self.encoder.slots), state.tolist(), strict=True))


def test_numbers_are_standardised():
    assert Fitted(x=[90, 110]).row(x=105) == {"x": 0.5}


@pytest.mark.parametrize("pair", [(1e20, 3e20), (1e300, 3e300), (1e-20, 3e-20), (1e9, 1e9 + 1)])
def test_extreme_numbers_stay_finite_and_apart(pair):
    assert Fitted(x=list(pair)).states[:, 0] == pytest.approx([-1, 1])


def test_an_outlier_does_not_flatten_the_rest():
    states = Fitted(x=[*map(float, range(200)), 1e12]).states[:, 0]
    assert states[199] - states[0] > 1
    assert np.all(np.diff(states) > 0)


def test_a_constant_column_has_no_effect():
    assert Fitted(x=[5, 5]).row(x=900) == {"x": 0}


def test_missing_is_not_zero():
    fitted = Fitted(x=[-1.0, 1.0, None])
    assert fitted.row(x=0) == {"x": 0, "x missing": 0}
    assert fitted.row(x=None) == fitted.row() == {"x": 0, "x missing": 1}


def test_an_unseen_label_is_none_of_the_known_ones():
    fitted = Fitted(c=["u", "v"])
    assert fitted.row(c="v") == {"c = u": 0, "c = v": 1}
    assert fitted.row(c="new") == {"c = u": 0, "c = v": 0}


def test_a_list_is_multi_hot():
    fitted = Fitted(f=[["u"], ["v", "w"], []])
    assert list(fitted.row(f=["w", "u", "new"]).values()) == [1, 0, 1]
    assert fitted.row(f="w|u") == fitted.row(f=["u", "w"])


def test_a_later_date_is_not_out_of_range():
    fitted = Fitted(d=pl.date_range(date(2025, 1, 1), date(2025, 12, 31), eager=True))
    # 2031 has the calendar of 2025.
    assert fitted.row(d="2031-03-04") == pytest.approx(fitted.row(d=date(2025, 3, 4)), abs=0.03)
    assert fitted.row(d="2025-03-04") != fitted.row(d="2025-03-05")


def test_plain_onnx_runtime_takes_the_raw_columns():
    fitted = Fitted(x=[1.0, None, 4.0], c=["u", "v", None], f=[["p"], ["p", "q"], []])
    feed = {
        "x": np.array([1.0, np.nan, 4.0]),
        "c": np.array(["u", "v", ""], object),
        "f": np.array([["p", ""], ["p", "q"], ["", ""]], object),
    }
    (states,) = onnxruntime.InferenceSession(fitted.model).run(None, feed)
    np.testing.assert_array_equal(states, fitted.states)


CELLS = {
    "x": st.floats(allow_infinity=True),
    "b": st.booleans(),
    "c": st.sampled_from(["u", " v", "7", "7.0", "é", "N/A"]),
    "d": st.datetimes(datetime(1950, 1, 1), datetime(2100, 1, 1)),
    "f": st.lists(st.sampled_from(["p", "q", "r"]), max_size=3),
}


@given(st.lists(st.fixed_dictionaries({k: st.none() | v for k, v in CELLS.items()}), max_size=6))
def test_one_row_encodes_as_it_does_in_a_table(rows):
    rows = [{"x": 1.0, "b": True, "c": "w", "d": datetime(2025, 1, 1), "f": ["p"]}, *rows]
    fitted = Fitted(**{name: [row[name] for row in rows] for name in CELLS})
    assert np.isfinite(fitted.states).all()
    for row, state in zip(rows, fitted.states, strict=True):
        assert list(fitted.row(**row).values()) == pytest.approx(state, abs=1e-5)

"""What a run was told to leave out stays out, from journal to journal."""

import polars as pl
import pytest

from nextbest import InputError, read_log
from tests.serving.runs import Step, indifferent, journal

OLD = pl.DataFrame(
    {
        "score": [1, 2],
        "gender": ["f", "m"],
        "store": [1, 2],
        "w": 1,
        "late": 0,
        "a": ["p", "q"],
        "r": 0,
    }
)
SENT = {"score": 3, "gender": "f", "store": 1, "w": 1, "late": 1, "r": 5}
TOLD = [
    {"features": "score"},
    {"ignore": "g*,store,w,late"},
    {"ignore": "gender", "unit": "store", "weight": "w", "metrics": "late"},
    {"protected": "gender", "confounders": "store,w,late"},
]


def served(log, path, sent):
    journal(path, [Step(sent)] * 2, indifferent(log))
    return path


@pytest.mark.parametrize("flags", TOLD)
def test_a_column_stays_out_though_callers_only_begin_to_send_it(tmp_path, flags):
    log = read_log(OLD, action="a", reward="r", **flags)
    for week, sent in enumerate([{"score": 3}, SENT, SENT]):
        log = read_log(served(log, tmp_path / str(week), sent))
        assert list(log.features) == ["score"]


@pytest.mark.parametrize("sent", [{"score": 3}, SENT])
@pytest.mark.parametrize("flags", [*TOLD, {"features": "score", "query": "SELECT 1"}])
def test_the_settings_of_a_run_work_on_its_journal(tmp_path, flags, sent):
    first = read_log(OLD, action="a", reward="r", categorical="store", **flags | {"query": None})
    path = served(first, tmp_path / "j", sent)
    assert list(read_log(path, **first.columns.given() | flags).features) == ["score"]


def test_a_note_says_what_stays_out_and_a_flag_lets_it_in(tmp_path):
    first = read_log(OLD, action="a", reward="r", features="score", minimize=True)
    path = served(first, tmp_path / "j", {"score": 3, "gender": "f"})
    log = read_log(path)
    assert any('kept from "gender"' in note for note in log.notes)
    assert log.columns.minimize
    assert list(read_log(path, features="score,gender").features) == ["score", "gender"]
    with pytest.raises(InputError, match='Did you mean "gender"'):
        read_log(path, ignore="gendre")

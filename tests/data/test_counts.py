"""--count gives the same answers as repeating the row."""

import polars as pl
import pytest

from benchmarks.worlds.unseen import COIN, Visitors
from nextbest import InputError, evaluate, memory, read_log, train

FLAGS = {"action": "a", "reward": "r", "count": "n"}


def repeated(rows, name):
    return rows.select(pl.exclude(name).repeat_by(name).explode())


def test_48_rows_that_count_240_000_visitors():
    """With equal arms, the lift is half the difference of two rates, and so is its error."""
    cells = [
        (f"segment {n}", action, reward, sold if reward else 10_000 - sold)
        for n in range(12)
        for action, sold in enumerate((3000, 3426))
        for reward in (0, 1)
    ]
    rows = pl.DataFrame(cells, ["segment", "action", "reward", "visitors"], orient="row")
    found = evaluate(rows, always=1, **COIN, count="visitors")
    error = ((0.3 * 0.7 + 0.3426 * 0.6574) / 120_000) ** 0.5 / 2
    assert (found.verdict, found.episodes, found.decided) == ("better", 240_000, [])
    assert found.lift.value == pytest.approx(0.0213, abs=1e-4)
    assert found.lift.half_width == pytest.approx(1.96 * error, rel=0.06)


def test_a_run_learns_and_is_judged_as_from_repeated_rows():
    rows = Visitors().log(0, 2000)
    counted = train(rows, learner="table", count="visitors", **COIN)
    plain = train(repeated(rows, "visitors"), learner="table", **COIN)
    assert counted.evaluation.lift == plain.evaluation.lift
    assert list(counted.policy.manifest.features) == ["segment"]
    assert evaluate(Visitors(clean=True).log(1, 500), counted.policy).episodes == 500


@pytest.mark.parametrize("batch", [memory.BATCH, 12])
def test_whole_episodes_are_repeated(monkeypatch, batch):
    monkeypatch.setattr(memory, "BATCH", batch)
    rows = pl.DataFrame({"e": [1, 2, 1], "a": ["p", "q", "q"], "r": [1, 5, 2], "n": [3, 2, 3]})
    episodes = pl.concat(read_log(rows, **FLAGS, episode="e").parts).group_by("@episode")
    assert sorted(episodes.agg("@reward")["@reward"].to_list()) == [[1, 2]] * 3 + [[5]] * 2
    with pytest.raises(InputError, match='row 3: "n" changes within an episode'):
        read_log(rows.with_columns(n=pl.Series([3, 2, 1])), **FLAGS, episode="e")


@pytest.mark.parametrize("cell", ["0", "-1", "2.5", "", "inf"])
def test_a_count_must_be_a_whole_number_above_0(tmp_path, cell):
    (path := tmp_path / "log.csv").write_text(f"a,r,n\np,1,40\nq,0,{cell}\n")
    with pytest.raises(InputError, match=r'row 3: "n" is .*whole number above 0'):
        read_log(path, **FLAGS)


def test_messages_name_the_files_own_row_and_too_many_are_refused(tmp_path):
    (path := tmp_path / "log.csv").write_text("a,r,n\np,1,40\n\nq,,7\n")
    with pytest.raises(InputError, match='row 4: "r" is blank'):
        read_log(path, **FLAGS)
    path.write_text("a,r,n\np,1,9000000000\n")
    with pytest.raises(InputError, match="past the limit"):
        read_log(path, **FLAGS)

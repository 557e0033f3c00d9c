import tomllib

import polars as pl
import pytest

from nextbest import InputError, evaluate, read_log, train
from nextbest.api.read import with_features
from nextbest.sources.pieces import shown
from tests.serving.runs import Step, at_random, indifferent, journal, shop
from tests.sources.same import ROLES, assert_same_log

FLAGS = {"action": "a", "reward": "r"}
OLD = pl.DataFrame(
    {"who": [7, 7, 8], "x": [1.5, 2.5, 3.5], "a": ["p", "q", "p"], "r": [1, 2, 3], "chance": 0.25}
)
STEPS = [
    Step({"x": 4.5}, 4, None, "7"),
    Step({"x": 5.5}, 5, True, "7"),
    Step({"x": 6.5}, 6, None, "9"),
    Step({"x": 7.5}, None, None, "9"),
]


def rows_of(log, *names):
    return pl.concat(log.parts).sort("@row").select(names).rows()


@pytest.fixture
def live(tmp_path):
    journal(tmp_path / "j", STEPS, at_random("p,q"))
    return tmp_path / "j"


def test_files_and_frames_of_several_formats_are_one_log(tmp_path, mailing, command):
    mailing[:100].write_csv(tmp_path / "1.csv", separator=";", decimal_comma=True)
    mailing[100:200].write_parquet(tmp_path / "2.parquet")
    mailing[200:300].rename(str.upper).write_csv(tmp_path / "3.csv")
    files = sorted(tmp_path.iterdir())
    assert_same_log([*files, mailing[300:]], mailing)
    assert '"rows": 300' in command("inspect", *files, "--action=a", "--reward=r", "--json").stdout
    with pytest.raises(InputError, match="named twice"):
        read_log([files[0], files[0]], **ROLES)


def test_a_label_is_one_whichever_file_spells_it(tmp_path):
    (tmp_path / "1.csv").write_text("size,version,a,r\n2.50,1.10,9.90,1\n2.50,1.1,9.90,1\n")
    later = pl.DataFrame({"size": 2.5, "version": "1.10", "a": 9.9, "r": 1})
    log = read_log([tmp_path / "1.csv", later], **FLAGS, categorical="size,version")
    assert rows_of(log, "size", "version") == [("2.50", "1.10"), ("2.50", "1.1"), ("2.50", "1.10")]
    assert log.actions.labels == ("9.90",)


@pytest.mark.parametrize(
    ("more", "flags", "second_ends", "third_ends"),
    [
        ({}, {}, True, True),
        ({"done": ["no", "yes", "no"]}, {"terminal": "done"}, True, False),
        ({"cut": [0, 1, 0]}, {"truncated": "cut"}, False, True),
        ({}, {"truncated": "all"}, False, False),
        ({"then": ["q", None, "q"]}, {"next_action": "then"}, True, False),
    ],
)
def test_each_source_ends_its_episodes_its_own_way(live, more, flags, second_ends, third_ends):
    table = OLD.hstack(pl.DataFrame(more)) if more else OLD
    log = read_log([table, live], **FLAGS, episode="who", propensity="chance", **flags)
    assert rows_of(log, "x", "@episode", "@reward", "@propensity", "@terminal", "@learned") == [
        (1.5, 0, 1, 0.25, False, True),
        (2.5, 0, 2, 0.25, second_ends, second_ends),
        (3.5, 2, 3, 0.25, third_ends, third_ends),
        (4.5, 3, 4, 0.5, False, True),
        (5.5, 3, 5, 0.5, True, True),
        (6.5, 5, 6, 0.5, False, True),
        (7.5, 5, 0, 0.5, False, False),  # it waits, so it is only a state
    ]
    assert (list(log.features), log.summary()["rows"], log.summary()["waiting"]) == (["x"], 6, 1)
    again = read_log([table, live], **log.columns.given())  # as config.toml does
    assert pl.concat(again.parts).equals(pl.concat(with_features(log, {"x": "number"}, {}).parts))


@pytest.mark.parametrize("times", [[1, 2, 28], ["01/04/2020", "02/04/2020", "25/04/2020"], None])
def test_the_journal_comes_after_the_table(live, times):
    table = OLD.with_columns(day=pl.Series(times)) if times else OLD
    log = read_log([live, table], **FLAGS, time=times and "day", ignore="who,chance")
    order = [time for (time,) in rows_of(log, "@time")]
    assert order == sorted(order)
    assert log.size.episodes == 5


def test_what_only_one_of_them_has(tmp_path):
    journal(tmp_path / "j", [Step({"X": 1, "new": 2}, available=["z"])], at_random("p,z"))
    table = OLD.with_columns(w=20)
    log = read_log([table, tmp_path / "j"], **FLAGS, weight="w", ignore="chance")
    assert log.actions.labels == ("p", "q", "z")
    assert rows_of(log, "x", "who", "new", "@available", "@weight", "@propensity")[2:] == [
        (3.5, 8, None, [0, 1], 20, None),
        (1, None, 2, [2], 1, 1),
    ]
    assert sum("lacks" in w or "no logged probabilities" in w for w in log.warnings) == 3


def test_the_table_takes_its_roles_from_the_policy_that_it_taught(tmp_path):
    OLD.write_csv(tmp_path / "old.csv")
    first = read_log(OLD, **FLAGS, propensity="chance", ignore="who")
    journal(tmp_path / "j", [Step({"x": 1, "who": 3})], indifferent(first))
    for flags in ({}, read_log(tmp_path / "j").columns.given()):
        log = read_log([tmp_path / "old.csv", tmp_path / "j"], **flags)
        assert (list(log.features), log.size.rows, log.columns.reward) == (["x"], 4, "r")


def test_amounts_and_items(tmp_path):
    journal(tmp_path / "j", [Step()], at_random("price,days", "10,30,0,5"))
    table = pl.DataFrame({"days": [9], "price": [40], "r": 1})
    log = read_log([table, tmp_path / "j"], action="days,price", reward="r", continuous=True)
    assert (log.actions.high, log.actions.low[0] < 5, log.actions.low[1] > 10) == ((9, 40), 1, 1)
    with pytest.raises(InputError, match="different kinds of action"):
        read_log([table, tmp_path / "j"], action="days", reward="r")
    journal(tmp_path / "k", [Step({"x": 1}), Step({"x": 2}, available=[1, 2])], shop())
    log = read_log([pl.DataFrame({"x": 3, "sku": 1, "paid": 0}), tmp_path / "k"])
    assert log.summary()["actions"] == {"1": 1, "2": 1, "3": 1}


def test_a_run_is_trained_and_judged_on_both(tmp_path, mailing):
    run = train(mailing, tmp_path / "first", learner="single", holdout=0, **ROLES)
    steps = [Step(row, 1) for row in mailing.drop("a", "r").to_dicts()[:50]]
    journal(tmp_path / "j", steps, run.policy.exploring(0.5))
    both, config = [mailing, tmp_path / "j"], run.folder / "config.toml"
    second = train(both, tmp_path / "second", config=config)
    written = tomllib.loads((second.folder / "config.toml").read_text())["columns"]
    assert ROLES.items() - {("ignore", "n")} <= written.items()
    assert (evaluate(both, run.policy).episodes, len(second.policy.predict(both))) == (50, 450)


@pytest.fixture
def shops(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("g/shop=north", "g/shop=south", "other"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "1.csv").write_text("a,r\np,1\n")
        (tmp_path / folder / "_SUCCESS").touch()
    return ["g/shop=north/1.csv", "g/shop=south/1.csv"]


def test_a_glob_that_the_shell_expanded_keeps_its_folders_column(shops):
    for source in (shops, ["g/shop=north", "g/shop=south/*.csv"], "g/*/*"):
        assert rows_of(read_log(source, **FLAGS), "shop") == [("north",), ("south",)]
    assert not read_log([shops[0], "other/1.csv"], **FLAGS).features


def test_a_delta_tables_files_are_refused_however_they_are_named(shops, tmp_path):
    (tmp_path / "g/_delta_log").mkdir()
    for source in (shops, "g/shop=north", "g/shop=north/*.csv"):
        with pytest.raises(InputError, match="Delta table"):
            read_log(source, **FLAGS)


def test_a_file_that_two_sources_cover_is_refused(shops):
    for source in (["other", "other/1.csv"], [shops[0], f"other/../{shops[0]}"]):
        with pytest.raises(InputError, match="named twice"):
            read_log(source, **FLAGS)


def test_an_action_is_one_in_floats_of_either_width():
    rows = pl.DataFrame({"a": [9.9, 14.95], "r": 1})
    log = read_log([rows.cast({"a": pl.Float32}), rows], **FLAGS)
    assert log.summary()["actions"] == {"9.9": 2, "14.95": 2}


def test_a_folder_named_for_a_key_is_no_secret():
    assert shown("s3://logs/date_key=5/a.csv") == "s3://logs/date_key=5/a.csv"
    assert shown("s3://logs/a.csv?api_key=abc&x=1") == "s3://logs/a.csv?api_key=***&x=1"

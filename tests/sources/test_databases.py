import socket
import sqlite3
import subprocess
import sys
import tomllib
from contextlib import closing
from datetime import date
from pathlib import Path

import polars as pl
import pytest

from harness.postgres import LOOPBACK, PASSWORD, USER, execute, free_ports
from nextbest import InputError, archive, memory, plugins, read_log
from nextbest.sources import databases as reader
from nextbest.sources.pieces import shown
from nextbest.sources.registry import open_table
from tests.serving.runs import indifferent
from tests.sources.same import ROLES, assert_same_log

EVERY_ROW = "SELECT * FROM mailing ORDER BY n;"


def statements(rows):
    values = (f"({n}, {x}, '{c.replace(*QUOTES)}', '{a}', {r})" for n, x, c, a, r in rows.rows())
    table = "CREATE TABLE mailing (n integer, x numeric, city text, a text, r double precision)"
    return table, f"INSERT INTO mailing VALUES {', '.join(values)}"


QUOTES = "'", "''"


@pytest.fixture
def sqlite(tmp_path, mailing):
    with closing(sqlite3.connect(tmp_path / "shop.db")) as database:
        database.executescript(";".join(statements(mailing)))
    return str(tmp_path / "shop.db")


@pytest.fixture(scope="module")
def server(postgres, mailing):
    execute(postgres, "DROP TABLE IF EXISTS mailing", *statements(mailing))
    return postgres


@pytest.fixture(params=["sqlite", "server"])
def database(request):
    return request.getfixturevalue(request.param)


def test_a_query_gives_the_log_and_the_verdict_of_the_file(database, mailing, monkeypatch):
    monkeypatch.setattr(memory, "SMALL_BATCH", 500)
    assert_same_log(database, mailing, verdict=database.startswith("postgres"), query=EVERY_ROW)


def test_predict_reads_a_query(sqlite, mailing, tmp_path, command):
    indifferent(read_log(mailing, **ROLES)).save(tmp_path / "run")
    query = "SELECT * FROM mailing WHERE n < 3 ORDER BY n DESC -- the first"
    printed = command("predict", "run", sqlite, "--query", query, "--keep", "n").stdout
    assert pl.read_csv(printed.encode())["n"].to_list() == [2, 1, 0]


@pytest.mark.parametrize(
    ("query", "message"),
    [
        (None, "--query"),
        ("SELECT * FROM mailing WHERE n < 0", "no rows"),
        ("SELECT * FROM mailng", "mailng.*Correct --query"),
        ("SELECT a, r, a FROM mailing", 'two columns named "a"'),
        ("DELETE FROM mailing RETURNING *", "read-only"),
        ("WITH gone AS (DELETE FROM mailing RETURNING *) SELECT * FROM gone", "--query"),
        ("SELECT * FROM mailing; DROP TABLE mailing", "--query"),
    ],
)
def test_a_query_that_gives_no_log_is_refused_and_changes_nothing(database, query, message):
    with pytest.raises(InputError, match=message):
        read_log(database, **ROLES, query=query)
    assert open_table(database, query=EVERY_ROW).rows == 400


def test_sqlite_writes_no_other_file_either(sqlite, tmp_path):
    with pytest.raises(InputError, match="read-only"):
        open_table(f"sqlite:///{sqlite}", query=f"VACUUM INTO '{tmp_path / 'copy'}'")
    assert not (tmp_path / "copy").exists()


def test_sqlite_cells_of_several_types_keep_every_digit(sqlite, monkeypatch):
    monkeypatch.setattr(memory, "SMALL_BATCH", 6)
    rows = "VALUES (1700000000000000001, 1, NULL), (2, 2, NULL), (1.5, 2.5, 'late')"
    table = open_table(sqlite, query=rows)
    found = table.frame.drop("@row").collect().rows()
    assert found == [("1700000000000000001", 1, None), ("2", 2, None), ("1.5", 2.5, "late")]


def test_a_query_beside_a_file_is_never_passed_over(tmp_path, mailing):
    mailing.write_csv(tmp_path / "log.csv")
    with pytest.raises(InputError, match="is not one"):
        read_log(tmp_path / "log.csv", **ROLES, query=EVERY_ROW)


def test_the_types_of_postgres(server):
    execute(server, "DROP TYPE IF EXISTS mood", "CREATE TYPE mood AS ENUM ('keen', 'cold')")
    query = """SELECT 9.90 AS a, 3::money AS r, 'keen'::mood AS mood, interval '1 day 2 s' AS gap,
        '00000000-0000-0000-0000-00000000000a'::uuid AS id, ARRAY[0.5, 2] AS v, time '14:00' AS at,
        '{"age": 30}'::jsonb AS "the ""user""\", date '2025-04-25' AS day,
        1700000000000000001::numeric AS t"""
    log = read_log(server, action="a", reward="r", time="t", query=query)
    row = pl.concat(log.parts).row(0, named=True)
    assert {name: row[name] for name in log.features} == {
        **{"mood": "keen", "gap": 86_402, "id": "00000000-0000-0000-0000-00000000000a"},
        **{"v.0": 0.5, "v.1": 2, "at": 50_400, 'the "user".age': 30},
        "day": (date(2025, 4, 25) - date(1970, 1, 1)).days,
    }
    assert (log.actions.labels, row["@reward"], row["@time"]) == ((9.9,), 3, 1700000000000000001)


def test_postgres_runs_no_function_that_writes(server):
    execute(server, "CREATE SEQUENCE IF NOT EXISTS tickets")
    with pytest.raises(InputError, match="read-only"):
        open_table(server, query="SELECT nextval('tickets')")


@pytest.mark.parametrize("wrong", ["hunter2", "hun/ter2", "x@hunter2", "hunter2%", "hun#ter2?"])
def test_a_wrong_password_is_named_but_never_shown(server, wrong):
    with pytest.raises(InputError, match=r"authentication failed.*Correct the user") as refusal:
        open_table(server.replace(PASSWORD, wrong), query=EVERY_ROW)
    assert "ter2" not in str(refusal.value)


def test_the_password_reaches_nothing_that_a_run_writes(server, tmp_path, command):
    flags = "--action", "a", "--reward", "r", "--propensity", 0.5, "--learner", "single"
    printed = command("train", server, "--query", EVERY_ROW, *flags, "--out", "run")
    printed.stdout += command(
        "evaluate", server, "--run", "run", "--report", "run/again.html"
    ).stderr
    written = b"".join(f.read_bytes() for f in (tmp_path / "run").rglob("*") if f.is_file())
    assert b"FROM mailing" in written
    assert PASSWORD.encode() not in written + (printed.stdout + printed.stderr).encode()


@pytest.mark.parametrize(
    "source",
    ["mysql://me:hunter2@db/shop", "host=db password=hunter2", "postgresql:/me:hunter2@db/shop"],
)
def test_nor_does_that_of_a_source_which_is_not_read(source):
    with pytest.raises(InputError) as refusal:
        open_table(source, query=EVERY_ROW)
    assert "hunter2" not in str(refusal.value)
    assert shown("postgresql://db/shop?password=hunter2&x=1").endswith("password=***&x=1")


def test_a_server_that_is_down_or_silent(monkeypatch):
    (port,) = free_ports(1)
    url = f"postgresql://me:pw@{LOOPBACK}:{port}/shop"
    with pytest.raises(InputError, match=r"refused.*server is running"):
        open_table(url, query=EVERY_ROW)
    monkeypatch.setitem(reader.PATIENCE, "connect_timeout", 2)
    with socket.create_server((LOOPBACK, port)), pytest.raises(InputError, match="timeout"):
        open_table(url, query=EVERY_ROW)


def test_rows_that_stop_coming_are_not_a_log(server):
    drops = "CASE WHEN n = 300000 THEN pg_terminate_backend(pg_backend_pid()) END"
    query = f"SELECT n, repeat('x', 99) AS a, {drops} AS r FROM generate_series(1, 400000) n"
    with pytest.raises(InputError, match="did not all arrive"):
        open_table(server, query=query)


@pytest.mark.parametrize(
    ("module", "source", "extra"),
    [
        ("adbc_driver_postgresql.dbapi", f"postgresql://me:hunter2@{LOOPBACK}/shop", "postgres"),
        ("boto3", "s3://logs/a.csv", "s3"),
        ("deltalake.exceptions", "delta", "delta"),
        ("pyreadstat", "a.dta", "stats"),
    ],
)
def test_a_missing_extra_names_its_own_library(module, source, extra, monkeypatch, tmp_path):
    (tmp_path / "delta/_delta_log").mkdir(parents=True)
    (tmp_path / "a.dta").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError) as refusal:
        open_table(source, query="SELECT 1" if extra == "postgres" else None)
    assert str(refusal.value).endswith(f'pip install "{plugins.REQUIREMENTS[extra]}"')
    assert "hunter2" not in str(refusal.value)


def test_the_advice_installs_what_the_extra_does_and_never_this_name_from_pypi():
    root = Path(__file__).parents[2]
    declared = tomllib.loads((root / "pyproject.toml").read_text())["project"]
    for extra, requirement in plugins.REQUIREMENTS.items():
        assert declared["optional-dependencies"][extra] == [requirement]
    texts = [*root.glob("*.md"), *root.glob("docs/**/*.md"), *root.glob("src/**/*.py")]
    assert not [path for path in texts if 'install "nextbest' in path.read_text()]


def test_other_clients_of_a_pooler_find_the_session_as_it_was(server, pooled):
    query = "SELECT *, set_config('search_path', 'public, odd', false) FROM mailing"
    assert open_table(pooled, query=query).rows == 400
    table = open_table(pooled, query="SELECT current_setting('search_path') AS path")
    assert "odd" not in table.frame.collect()["path"].item()
    execute(pooled, "CREATE TABLE notes (n integer)", "INSERT INTO notes VALUES (1)")
    with pytest.raises(InputError, match="read-only"):
        open_table(pooled, query="SELECT * FROM notes FOR UPDATE")
    execute(pooled, "DROP TABLE notes")


@pytest.mark.parametrize("through", ["postgres", "pooled"])
def test_a_database_in_another_encoding(postgres, through, request):
    made = f"CREATE DATABASE {through}_1252 ENCODING 'WIN1252' LOCALE 'C' TEMPLATE template0"
    execute(postgres, made)
    url = request.getfixturevalue(through).removesuffix("postgres") + f"{through}_1252"
    cities = "unnest(ARRAY['Z' || chr(252) || 'rich', 'Bern', 'Basel'])"
    execute(url, f"CREATE TABLE shops AS SELECT {cities} AS city")
    table = open_table(
        url, query="SELECT city AS città FROM shops WHERE city IN ('Zürich', 'Bern')"
    )
    assert table.frame.collect()["città"].to_list() == ["Zürich", "Bern"]


def test_infinity_is_missing(server):
    kinds = "date", "timestamp", "timestamptz", "real", "numeric"
    cells = ", ".join(f'v::{kind} AS "{kind}"' for kind in kinds)
    rows = "(VALUES ('infinity'), ('-infinity')) t(v)"
    query = f"SELECT {cells}, ARRAY[v::date] AS days, time '24:00' AS closes FROM {rows}"
    table = open_table(server, query=query)
    found = table.frame.drop("@row").collect()
    assert found.drop("closes").rows() == [(*[None] * len(kinds), [None])] * 2
    assert found["closes"].cast(pl.Int64).to_list() == [0, 0]


def test_a_url_is_read_as_libpq_reads_it(server):
    execute(server, f"CREATE ROLE \"me@corp\" LOGIN PASSWORD '{PASSWORD}'")
    place = server.partition("@")[2]
    port = place.partition(":")[2].partition("/")[0]
    urls = {
        f"postgresql:///postgres?host={LOOPBACK}&port={port}&password={PASSWORD}&user=me@corp",
        f"postgresql://{place}?user=me@corp&password={PASSWORD}",
        f"postgresql://{USER}:{PASSWORD}@{place}?user=me@corp",
        f"postgresql://me%40corp:{PASSWORD}@{place}?",
        f"postgresql://me@corp:{PASSWORD}@{place}",
        f"postgresql://me%40corp:{PASSWORD}@{LOOPBACK}:{port},{place}?application_name=a@b",
    }
    for url in urls:
        table = open_table(url, query="SELECT current_user AS who")
        assert table.frame.collect()["who"].item() == "me@corp"
        assert PASSWORD not in table.name
        assert port in table.name


def count_elsewhere(path):
    """As another process sees it, which also closes the database."""
    code = "import sqlite3, sys; c = sqlite3.connect(sys.argv[1])\n"
    code += "print(*c.execute('SELECT count(*) FROM mailing').fetchone()); c.close()"
    return int(subprocess.check_output([sys.executable, "-S", "-c", code, path]))


def test_a_program_that_has_the_database_open_keeps_its_locks(sqlite, tmp_path):
    with closing(sqlite3.connect(sqlite, isolation_level=None)) as own:
        own.execute("PRAGMA journal_mode = WAL")
        own.execute("DELETE FROM mailing WHERE n >= 100")
        assert open_table(sqlite, query=EVERY_ROW).rows == 100
        for source in (sqlite, tmp_path, tmp_path / "shop*", f"{sqlite}-shm"):
            with pytest.raises(InputError, match=r"shop\.db"):
                open_table(source)
        with pytest.raises(InputError, match="not a nextbest journal"):
            archive(sqlite, "1d")
        assert count_elsewhere(sqlite) == 100
        own.execute("DELETE FROM mailing WHERE n >= 92")
        assert count_elsewhere(sqlite) == 92


@pytest.mark.parametrize("writable", [True, False])
@pytest.mark.parametrize("mode", ["WAL", "DELETE"])
def test_sqlite_is_left_byte_for_byte_with_no_stray_file(sqlite, mode, writable, monkeypatch):
    with closing(sqlite3.connect(sqlite)) as own:
        own.execute(f"PRAGMA journal_mode = {mode}")
    before = Path(sqlite).read_bytes()
    monkeypatch.setattr("os.access", lambda *_: writable)
    assert open_table(sqlite, query=EVERY_ROW).rows == 400
    assert [file.read_bytes() for file in Path(sqlite).parent.iterdir()] == [before]

import gzip
from contextlib import contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, HTTPServer, ThreadingHTTPServer
from threading import Thread
from urllib.parse import parse_qs, urlsplit

import polars as pl
import pytest
from deltalake import DeltaTable, write_deltalake

from harness.postgres import LOOPBACK, free_ports
from nextbest import InputError, read_log
from nextbest.sources.registry import open_table
from tests.servers import pointed_at
from tests.sources.same import ROLES, assert_same_log


def upload(s3, folder, prefix):
    for file in (file for file in folder.rglob("*") if file.is_file()):
        s3.put_object(
            Bucket="logs", Key=f"{prefix}/{file.relative_to(folder)}", Body=file.read_bytes()
        )


@pytest.fixture
def delta(tmp_path, mailing):
    """The mailing, after rows were added and removed again."""
    write_deltalake(
        tmp_path / "delta", pl.concat([mailing, mailing.with_columns(n=-pl.col("n") - 1)])
    )
    DeltaTable(tmp_path / "delta").delete("n < 0")
    return tmp_path / "delta"


def test_an_object_gives_the_log_and_the_verdict_of_the_file(s3, mailing):
    text = mailing.write_csv(separator=";", decimal_comma=True).encode()
    s3.put_object(Bucket="logs", Key="a b.csv.gz", Body=gzip.compress(text))
    assert_same_log("s3://logs/a b.csv.gz", mailing, verdict=True)


def test_a_folder_and_a_glob_with_a_column_in_their_names(s3, mailing, tmp_path):
    mailing.drop("city").write_parquet(tmp_path, partition_by="a")
    (tmp_path / "_SUCCESS").touch()
    upload(s3, tmp_path, "split")
    s3.put_object(Bucket="logs", Key="split-old/x.csv", Body=b"other\n1\n")
    for source in ("s3://logs/split", "s3://logs/split/", "s3://logs/split/*/*.parquet"):
        assert_same_log(source, mailing.drop("city").sort("a", "n"))
    assert open_table("s3://logs/**/a=mail/*.parquet").rows == (mailing["a"] == "mail").sum()


def test_a_delta_table_is_its_current_rows(delta, mailing):
    assert_same_log(delta, mailing)
    for source in (delta / "*.parquet", delta.parent):
        with pytest.raises(InputError, match="Delta table, whose files also hold"):
            read_log(source, **ROLES)
    for file in delta.glob("*.parquet"):
        file.unlink()
    with pytest.raises(InputError, match="copied whole"):
        read_log(delta, **ROLES)


def test_a_delta_table_in_a_bucket(s3, delta, mailing):
    upload(s3, delta, "delta")
    assert_same_log("s3://logs/delta", mailing)
    with pytest.raises(InputError, match="Delta table"):
        open_table("s3://logs/delta/*.parquet")


@pytest.mark.parametrize(
    ("source", "setting", "message"),
    [
        ("s3://lgos/a.csv", {}, "bucket does not exist"),
        ("s3://logs/nothing.csv", {}, "holds no CSV"),
        ("s3://", {}, "names no bucket"),
        ("s3://me:hunter2@logs/a.csv", {}, r"me:\*\*\*@logs.*do not go in the path"),
        ("s3://logs/a.csv", {"AWS_SECRET_ACCESS_KEY": "wrong"}, "secret key is wrong"),
        ("s3://logs/a.csv", {"AWS_ACCESS_KEY_ID": "wrong"}, "access key is unknown"),
    ],
)
def test_refusals_name_the_cause(s3, monkeypatch, source, setting, message):
    with monkeypatch.context() as patch:
        for name, value in setting.items():
            patch.setenv(name, value)
        with pytest.raises(InputError, match=message):
            open_table(source)


def test_a_server_that_is_down():
    (port,) = free_ports(1)
    with pointed_at(f"http://{LOOPBACK}:{port}"), pytest.raises(InputError, match="server is up"):
        open_table("s3://logs/a.csv")


@contextmanager
def in_front_of(endpoint, objection):
    """Passes requests on to the real server, unless `objection` gives a status and a code."""

    class Relay(BaseHTTPRequestHandler):
        def do_GET(self):
            if refusal := objection(self):
                status, body = refusal[0], f"<Error><Code>{refusal[1]}</Code></Error>".encode()
                headers = {"Content-Length": len(body), "x-amz-bucket-region": "eu-west-1"}
            else:
                link = HTTPConnection(urlsplit(endpoint).netloc)
                link.request(self.command, self.path, headers=dict(self.headers))
                answer = link.getresponse()
                status, headers, body = answer.status, dict(answer.headers), answer.read()
                headers.pop("Transfer-Encoding", None)
                link.close()
            self.send_response_only(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        def do_HEAD(self):
            self.do_GET()

    with ThreadingHTTPServer((LOOPBACK, 0), Relay) as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        with pointed_at(f"http://{LOOPBACK}:{server.server_port}"):
            yield
        server.shutdown()


def test_a_delta_table_in_another_region(s3, s3_endpoint, delta):
    def elsewhere(request):
        return "/eu-west-1/" not in request.headers["Authorization"] and (301, "PermanentRedirect")

    upload(s3, delta, "far")
    with in_front_of(s3_endpoint, elsewhere):
        assert open_table("s3://logs/far").rows == 400


def test_a_busy_server_and_a_right_to_list_one_folder(s3, s3_endpoint, mailing, monkeypatch):
    busy = iter([(503, "SlowDown")] * 2)

    def objection(request):
        asked = parse_qs(urlsplit(request.path).query)
        if "list-type" in asked and not asked.get("prefix", [""])[0].startswith("own/"):
            return 403, "AccessDenied"
        return next(busy, None)

    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0)
    s3.put_object(Bucket="logs", Key="own/part-00000.json", Body=b"")
    s3.put_object(Bucket="logs", Key="own/part-00001.json", Body=mailing.write_ndjson().encode())
    with in_front_of(s3_endpoint, objection):
        for source in ("s3://logs/own", "s3://logs/own/*"):
            assert open_table(source).rows == 400


def test_every_object_of_a_folder_is_read_or_named(s3, mailing, tmp_path):
    for name in ("a.parquet", "000000_0"):
        mailing.write_parquet(tmp_path / name)
    (tmp_path / "000001_0").touch()
    upload(s3, tmp_path, "hive/day=1")
    assert open_table("s3://logs/hive").rows == 800
    assert open_table("s3://logs/hive/day=1/000000_0").rows == 400
    s3.put_object(Bucket="logs", Key="hive/day=1/000002_0", Body=b"1\x01mail\n")
    with pytest.raises(InputError, match='holds "day=1/000002_0"'):
        open_table("s3://logs/hive")
    with pytest.raises(InputError, match="matches the folder hive/day=1"):
        open_table("s3://logs/hive/*")
    s3.put_object(Bucket="logs", Key="hive/.hoodie/hoodie.properties", Body=b"x")
    for source in ("s3://logs/hive", "s3://logs/hive/day=1", "s3://logs/hive/*/*.parquet"):
        with pytest.raises(InputError, match="hive/ is a Hudi table"):
            open_table(source)


class Dropping(BaseHTTPRequestHandler):
    """Hangs up after the first rows."""

    def do_HEAD(self):
        self.send_response(200)
        self.send_header("Content-Length", "1000")
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(b"a,r\nmail,1\n")


def test_an_object_that_stops_coming_is_not_a_log():
    with HTTPServer((LOOPBACK, 0), Dropping) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        with (
            pointed_at(f"http://{LOOPBACK}:{server.server_port}"),
            pytest.raises(InputError, match="none of it is used"),
        ):
            open_table("s3://logs/a.csv")
        server.shutdown()

"""What befalls a service while it runs: new runs, a failing journal, and being killed."""

import resource
import shutil
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from threading import Event

import pytest

from harness.service import Client, Server, until
from harness.strain import kill_under_load
from nextbest import read_log
from tests.policy.tanh_run import save_tanh_run
from tests.serving.runs import offers, shop


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    offers().save(folder / "first")
    (folder / "live").symlink_to("first")
    return folder


@pytest.fixture(scope="module")
def server(home):
    with Server(home / "live", "--journal", home / "journal") as started:
        yield started


def serves(server, policy):
    until(lambda: server.ok("/health")["policy"] == policy.id)


def test_a_service_that_never_explores_says_so(server):
    assert "never explores" in server.said


def test_new_runs_are_taken_up_without_dropping_a_request(server, home):
    policies, done = [offers(none=score) for score in (0.25, 1, 2, 3)], Event()
    policies[0].save(home / "live")
    serves(server, policies[0])

    def keep_deciding():
        client, seen = Client(server.port), set()
        while not done.wait(0.005):
            decision = client.decide()
            seen.add((decision["policy"], decision["scores"]["none"]))
        return seen

    early = server.decide()
    with ThreadPoolExecutor(2) as pool:
        loads = [pool.submit(keep_deciding) for _ in range(2)]
        try:
            policies[1].save(home / "live")
            serves(server, policies[1])
            policies[2].save(home / "second")
            (home / "link").symlink_to("second")
            (home / "link").replace(home / "live")
            serves(server, policies[2])
            policies[3].save(home / "third")
            for name in ("policy.json", "policy.onnx"):
                shutil.copy(home / "third" / name, home / "live")
            serves(server, policies[3])
        finally:
            done.set()
    seen = loads[0].result() | loads[1].result()
    assert seen <= {(p.id, score) for p, score in zip(policies, (0.25, 1, 2, 3), strict=True)}
    assert len(seen) >= 3
    server.reward(early, 1)


@pytest.mark.parametrize("fault", ["half swapped", "not finite"])
def test_a_broken_run_leaves_the_old_one_in_service(server, home, fault):
    old = server.decide()["policy"]
    if fault == "half swapped":
        (home / "live/policy.onnx").write_bytes(offers(none=8).model)
    else:
        offers(none=float("nan")).save(home / "live")
    until(lambda: server.ok("/health")["run_broken"])
    assert server.decide()["policy"] == old
    assert f"Policy {old} stays in service" in server.said
    (mended := offers(none=len(fault))).save(home / "live")
    serves(server, mended)
    assert not server.ok("/health")["run_broken"]


def test_a_service_goes_over_to_slates(server, home):
    (policy := shop(slates=True)).save(home / "live")
    try:
        serves(server, policy)
        decision = server.decide(candidates=[{"sku": 1}, {"sku": 2}, {"sku": "new", "price": 50}])
        assert (decision["action"], decision["probability"]) == (["new", 2], 1)
        status, body = server.send("/reward", {"id": decision["id"], "reward": 1, "clicked": 1})
        assert (status, body["detail"].split()[0]) == (422, '"clicked"')
        server.reward(decision, 1, clicked=2)
        assert server.send("/reward", {"id": decision["id"], "reward": 1}).status == 409
        for bad in (
            [],
            [{"price": 1}],
            [{"sku": 1, "price": "dear"}],
            [{"sku": 1, "price": 10**400, "size": 7, "new": True, "since": None}],
        ):
            assert server.send("/decide", {"features": {}, "candidates": bad}).status == 422
        assert (
            "clicked"
            in server.ok("/openapi.json")["components"]["schemas"]["Outcome"]["properties"]
        )
    finally:
        (policy := offers()).save(home / "live")
        serves(server, policy)


def test_a_locked_journal_gives_503_and_a_short_lock_only_a_wait(server, home):
    reward = {"id": server.decide()["id"], "reward": 1}
    with closing(sqlite3.connect(home / "journal")) as other, ThreadPoolExecutor() as pool:
        other.execute("BEGIN IMMEDIATE")
        refused = pool.submit(Client(server.port).send, "/reward", reward)
        assert server.send("/decide", {"features": {}}).status == 503
        assert (refused.result().status, "locked" in refused.result().body["detail"]) == (503, True)
        waiting = pool.submit(Client(server.port).send, "/reward", reward)
        server.ok("/metrics")  # the loop is not held up
        other.rollback()
        assert waiting.result() == (200, {"id": reward["id"], "duplicate": False})


@pytest.mark.skipif(sys.platform != "linux", reason="limits another process's files")
def test_a_full_disk_gives_503_and_never_a_false_200(server, home):
    """A limit on the size of files stands in for the disk."""
    pid, limit = server.process.pid, resource.RLIMIT_FSIZE
    usual = resource.prlimit(pid, limit)
    resource.prlimit(pid, limit, ((home / "journal-wal").stat().st_size + 100_000, usual[1]))
    try:
        answers = [server.send("/decide", {"features": {"note": "x" * 200_000}}) for _ in range(30)]
        resource.prlimit(pid, limit, (4096, usual[1]))
        assert server.send("/decide", {"features": {}}).status == server.send("/health")[0] == 503
    finally:
        resource.prlimit(pid, limit, usual)
    assert server.ok("/health")["status"] == "ok"
    assert answers[-1].status == 503
    with closing(sqlite3.connect(home / "journal")) as journal:
        kept = journal.execute("SELECT id FROM decisions WHERE length(features) > 200000")
        assert [name for (name,) in kept] == [body["id"] for s, body in answers if s == 200]
        assert journal.execute("PRAGMA integrity_check").fetchone() == ("ok",)


def test_a_deleted_journal_is_not_written_to(server, home):
    server.decide()
    (home / "journal").unlink()
    server.reward(server.decide(), 1)
    assert "was deleted" in server.said
    assert read_log(home / "journal").summary()["rows"] == 1


def test_nothing_acknowledged_is_lost_to_a_kill(tmp_path):
    offers().save(tmp_path)
    found = kill_under_load(tmp_path, kills=2, seconds=0.2)
    assert found["decisions"] > 0 < found["rewards"]
    assert found["lost"] == 0


def test_an_amount_over_http_behind_a_token(tmp_path):
    save_tanh_run(tmp_path)
    with Server(tmp_path, token="s3cret") as server:
        body = {"features": {"x": 105}}
        for wrong in ("", "Bearer", "Bearer s3cre", "Basic s3cret", "Bearer é"):
            assert server.send("/decide", body, Authorization=wrong).status == 401
        assert [server.send(path).status for path in ("/metrics", "/health")] == [401, 200]
        status, decision = server.send("/decide", body, Authorization="Bearer s3cret")
        assert (status, decision["action"]) == (200, pytest.approx(24.621172, abs=1e-5))
        counts = server.send("/metrics", Authorization="bearer s3cret").body
        assert ' 24 to 26"} 1.0' in counts
        assert "s3cret" not in server.said

import re
from concurrent.futures import ThreadPoolExecutor

import psutil

from harness.service import Client, Server, until
from harness.strain import kill_with_workers, workers_of


def test_workers_decide_once_add_up_and_end_with_the_service(good):
    row = {"member": True, "spend": 20, "age": 40, "city": "Faro"}

    def decide_all(_):
        client = Client(server.port)
        return [client.decide(row, id=n, control="none") for n in range(30)]

    with Server(good, "--workers", 2, "--explore", 1, "--control", "caller") as server:
        with ThreadPoolExecutor(12) as pool:
            first, *others = pool.map(decide_all, range(12))
        assert others == [first] * 11
        workers_of(psutil.Process(server.process.pid))[0].kill()
        server.wait_for("another takes its place")
        for _ in range(4):
            shown = Client(server.port).ok("/metrics")
            assert re.findall(r"nextbest_decisions_total{.*} (.*)", shown) == ["30.0"]
            assert 'nextbest_requests_total{route="/decide",status="200"} 360.0' in shown
        workers = workers_of(psutil.Process(server.process.pid))
        assert len(workers) == 2
        server.process.kill()
        until(lambda: not any(map(is_running, workers)))


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_kills_lose_nothing_and_count_nothing_twice(good, runs):
    decisions, wrong = kill_with_workers(good, runs / "flat", kills=2)
    assert (decisions > 30, wrong) == (True, 0)

"""One real service, with the policy of `offers` and --explore 0.3."""

import math
import sqlite3
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from harness.service import Client, Server
from nextbest import read_log
from tests.serving.runs import offers


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    offers().save(folder := tmp_path_factory.mktemp("run"))
    return folder


@pytest.fixture(scope="module")
def server(run):
    with Server(run, "--explore", 0.3, "--seed", 0) as started:
        yield started


def stored(run, query, *values):
    with closing(sqlite3.connect(run / "journal.sqlite")) as journal:
        return journal.execute(query, values).fetchall()


def counts(server):
    families = text_string_to_metric_families(server.ok("/metrics"))
    samples = (sample for family in families for sample in family.samples)
    return Counter({(each.name, *each.labels.values()): each.value for each in samples})


def test_a_decision_is_in_the_journal_when_it_is_answered(server, run):
    decision = server.decide({"x": 105, "extra": ["é"]}, available=["email", "none"], episode=7)
    assert list(decision) == ["id", "action", "probability", "scores", "policy", "warnings"]
    assert decision["scores"] == {"email": -0.5, "none": 0.25}
    chance = {"none": 0.85, "email": 0.15}[decision["action"]]
    assert decision["probability"] == pytest.approx(chance)
    columns = "features, available, episode, action, probability, policy"
    assert stored(run, f"SELECT {columns} FROM decisions WHERE id = ?", decision["id"]) == [
        (
            '{"x":105,"extra":["é"]}',
            '["email","none"]',
            "7",
            f'"{decision["action"]}"',
            decision["probability"],
            server.ok("/health")["policy"],
        )
    ]


def test_actions_occur_as_often_as_they_say(server):
    def decide_many(_):
        client = Client(server.port)
        return [client.decide({"x": 105}) for _ in range(125)]

    with ThreadPoolExecutor(8) as pool:
        decisions = [each for some in pool.map(decide_many, range(8)) for each in some]
    assert len({each["id"] for each in decisions}) == 1000
    for action, chance in {"call": 0.8, "email": 0.1, "none": 0.1}.items():
        stated = [each["probability"] for each in decisions if each["action"] == action]
        assert stated == pytest.approx([chance] * len(stated))
        assert abs(len(stated) - 1000 * chance) < 4 * math.sqrt(1000 * chance * (1 - chance))


def test_rewards_come_in_any_order_and_count_once(server, run):
    first, second = server.decide(episode="e"), server.decide(episode="e")
    assert not server.reward(second, 2)["duplicate"]
    assert not server.reward(first, 0, terminal=False)["duplicate"]
    assert server.reward(second, 2.0, terminal=True)["duplicate"]  # the ending is news
    assert server.reward(second, 2)["duplicate"]
    for name, other in (("reward", {"reward": 1}), ("terminal", {"reward": 0, "terminal": True})):
        status, body = server.send("/reward", {"id": first["id"], **other})
        assert (status, body["detail"].split()[0]) == (409, f'"{name}"')
    query = "SELECT reward, terminal FROM decisions JOIN rewards USING (number) WHERE episode = 'e'"
    assert stored(run, query) == [(0, 0), (2, 1)]
    assert read_log(run / "journal.sqlite").summary()["transitions"] >= 2  # while it runs


def test_of_rival_rewards_exactly_one_is_stored(server):
    name = server.decide()["id"]

    def send(reward):
        return Client(server.port).send("/reward", {"id": name, "reward": reward}).status

    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(send, range(8))) == [200] + [409] * 7


def nested(levels):
    return b'{"features": {"deep": ' + b"[" * levels + b"]" * levels + b"}}"


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b'{"features": {', 400, "not valid JSON"),
        (b"", 400, "not valid JSON"),
        (b'{"features": {"city": "\xff"}}', 400, "not valid JSON"),
        (b'{"features": {"city": "\\ud800"}}', 400, "not valid JSON"),
        ([], 422, '"features"'),
        ({}, 422, '"features" is missing'),
        ({"x": 1}, 422, 'inside "features"'),
        ({"features": [1]}, 422, '"features"'),
        ({"features": {"x": "lots"}}, 422, '"x"'),
        ({"features": {"x": 10**400}}, 422, '"x"'),
        ({"features": {"city": ["Faro"]}}, 422, '"city"'),
        ({"features": {"joined": "soon"}}, 422, '"joined"'),
        ({"features": {"tags": {"a": 1}}}, 422, '"tags"'),
        ({"features": {"likes": {"tea": "much"}}}, 422, '"likes"'),
        ({"features": {}, "available": []}, 422, '"available"'),
        ({"features": {}, "available": ["fax"]}, 422, '"available"'),
        ({"features": {}, "available": {"call": 1}}, 422, '"available"'),
        ({"features": {}, "avaliable": ["call"]}, 422, 'Did you mean "available"'),
        ({"features": {}, "episode": 1.5}, 422, '"episode"'),
        ({"features": {}, "candidates": [{"id": 1}]}, 422, '"candidates"'),
        (nested(16), 422, '"features.deep" is nested deeper than the limit of 16'),
        (nested(100_000), 422, "deeper than the limit of 16"),
        ({"features": {"x": "9" * 4_000_000}}, 413, "4,000,000 bytes"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_question_is_refused_by_its_field(server, run, body, status, words):
    before = stored(run, "SELECT count(*) FROM decisions")
    answer = server.send("/decide", body)
    assert (answer.status, words in answer.body["detail"]) == (status, True), answer
    assert stored(run, "SELECT count(*) FROM decisions") == before


def test_ordinary_oddities_are_served(server):
    for body in (nested(15), b'\xef\xbb\xbf{"features": {}}', b'{"features": {"x": NaN}}'):
        assert server.ok("/decide", body)["scores"] == {"call": 0, "email": 0, "none": 0.25}
    assert server.decide(available="email|fax")["action"] == "email"
    assert server.decide({"open": "call"})["probability"] == 1


@pytest.mark.parametrize(
    ("fields", "status", "name"),
    [
        *(({"reward": bad}, 422, "reward") for bad in (math.nan, math.inf, 1e31, "1", None, True)),
        ({"terminal": "yes"}, 422, "terminal"),
        ({"clicked": "call"}, 422, "clicked"),
        ({"id": 1}, 422, "id"),
        *(({"id": bad}, 404, "id") for bad in ("1", "1-00", "9" * 50, "' OR 1 = 1 --")),
    ],
)
def test_a_bad_reward_is_refused_by_its_field(server, fields, status, name):
    decision = server.decide()
    answer = server.send("/reward", {"id": decision["id"], "reward": 1, **fields})
    assert (answer.status, answer.body["detail"].split()[0]) == (status, f'"{name}"')
    assert not server.reward(decision, 5)["duplicate"]


def test_metrics(server):
    before = counts(server)
    row = {"x": 0, "member": False, "joined": "2025-02-01", "tags": [], "likes": {}, "city": "Faro"}
    server.decide(row, available=["call"])
    server.decide(row | {"x": None, "city": "Oslo", "tags": ["new", "a", "b"]}, available=["call"])
    server.send("/decide", {})
    grown = counts(server) - before
    assert {key: n for key, n in grown.items() if "features" in key[0] or "labels" in key[0]} == {
        ("nextbest_missing_features_total", "x"): 1,
        ("nextbest_unseen_labels_total", "city"): 1,
        ("nextbest_unseen_labels_total", "tags"): 2,
    }
    assert grown["nextbest_actions_total", "call"] == 2
    assert grown["nextbest_requests_total", "/decide", "422"] == 1
    assert grown["nextbest_request_seconds_count", "/decide"] == 3


def test_openapi_describes_this_policy(server):
    schemas = server.ok("/openapi.json")["components"]["schemas"]
    columns = schemas["Features"]["properties"]
    assert list(columns) == ["x", "city", "member", "joined", "tags", "likes"]
    assert columns["x"]["type"] == ["number", "null"]
    assert columns["city"]["examples"] == ["Faro", "Porto"]
    assert schemas["Action"]["enum"] == ["call", "email", "none"]


def test_schemathesis_finds_no_fault(server, tmp_path):
    from harness.strain import fuzz

    before = counts(server)
    fuzz(server, tmp_path, examples=15, phases="fuzzing")
    grown = counts(server) - before
    assert grown["nextbest_requests_total", "/decide", "200"] > 0


def test_an_unknown_route_or_method_is_refused_in_json(server):
    assert server.send("/decision", {}) == (404, {"detail": "Not Found"})
    assert server.send("/decide") == (405, {"detail": "Method Not Allowed"})


def test_a_web_page_elsewhere_cannot_write(server):
    assert server.send("/decide", {"features": {}}, Origin="https://example.com").status == 403
    assert server.send("/decide", {"features": {}}, Origin="http://localhost:3000").status == 200


def test_nor_can_a_site_whose_name_points_at_this_machine(server):
    for host in ("example.com", "localhost.example.com:80", "example.com@localhost", "[::"):
        assert server.send("/decide", {"features": {}}, Host=host).status == 403
    for path in ("/health", "/metrics", "/openapi.json"):
        assert '"Host"' in server.send(path, Host="example.com").body["detail"]
    for host in ("LOCALHOST:8000", "127.0.0.1", "[::1]:8000"):
        assert server.send("/health", Host=host).status == 200


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_serving_is_light(server):
    loaded = Path(f"/proc/{server.process.pid}/maps").read_text()
    assert "onnxruntime" in loaded
    assert not [name for name in ("jaxlib", "lightgbm", "scipy") if f"/{name}/" in loaded]


def test_a_port_in_use_gets_one_line(server, run, command):
    printed = command("serve", run, "--port", server.port, status=2).stderr
    assert printed.startswith(f"error: Port {server.port} is in use")
    assert printed.count("\n") == 1

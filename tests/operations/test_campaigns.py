"""`decide` and `reward`: lists in the journal, and their outcomes."""

import errno
import json
import os
import shutil
import sqlite3
from contextlib import closing
from datetime import UTC, datetime

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import nextbest
from harness.postgres import execute
from harness.shop import COLUMNS, OFFERS, Shop, customers, simulate, worth
from nextbest import InputError
from nextbest.journal.journal import Journal
from nextbest.sources.registry import open_table
from nextbest.worlds import slates

TIMED = {"id": "who", "reward": "paid", "time": "at", "within": "14d"}


def people(count, seed=0):
    return customers(count, np.random.default_rng(seed)).with_columns(who=pl.int_range(count))


def decide(live, rows, campaign="May", **more):
    return nextbest.decide(live, rows, id="who", campaign=campaign, **more)


def reward(live, rows, campaign="May", **more):
    rows = pl.DataFrame(rows, ["who", "paid"], orient="row") if isinstance(rows, list) else rows
    return nextbest.reward(live, rows, id="who", reward="paid", campaign=campaign, **more)


def stored(live, query="SELECT count(*) FROM decisions"):
    with closing(sqlite3.connect(live / "journal.sqlite")) as sql:
        return sql.execute(query).fetchall()


def rewards(live):
    """By each decision's day and id."""
    query = """SELECT date(d.time, 'unixepoch'), features ->> 'who', reward
    FROM decisions d LEFT JOIN rewards USING (number) ORDER BY 1, 2"""
    return [earned for *_, earned in stored(live, query)]


def week(live, name, count=600, seed=0, **more):
    rows = people(count, seed)
    listed = decide(live, rows, name, seed=seed, **more)
    means = list(map(worth, rows.to_dicts(), listed["action"]))
    paid = np.random.default_rng(seed).normal(means)
    reward(live, rows.with_columns(paid=paid), name)
    return listed


def test_a_name_gives_the_same_list_and_takes_no_other_rows(good):
    rows = people(200)
    first = decide(good, rows, explore=0.5)
    assert first.columns == ["who", "action", "probability"]
    assert_frame_equal(decide(good, rows.reverse(), explore=0.5), first)
    with pytest.raises(InputError, match='"May" was decided for other rows'):
        decide(good, rows.head(199))
    with pytest.raises(InputError, match='"who" is "0" again'):
        decide(good, pl.concat([rows, rows.head(1)]), "June")
    assert stored(good) == [(200,)]
    query = "SELECT features ->> 'who', action ->> '$', probability FROM decisions ORDER BY 1"
    assert stored(good, query) == first.rows()


def test_rewards_by_name_never_count_twice_and_a_part_wipes_nothing(good):
    decide(good, people(4))
    orders = [(0, 2.0), (0, 3.0), (1, 4.0), (9, 7.0)]
    done = reward(good, orders)
    assert (done.matched, done.unmatched, done.rewarded) == (3, 1, 4)
    for again in (orders, orders[:1], orders[2:3], [(1, None), (9, 1.0)]):
        assert not reward(good, again).revised
        assert rewards(good) == [5, 4, 0, 0]
    assert reward(good, [(2, 6.0), (1, 4.0), (1, -1.0)]).revised == 2  # a late order, and a refund
    assert rewards(good) == [5, 3, 6, 0]


def test_rewards_by_time_go_to_the_latest_decision_once_its_window_has_closed(good):
    for day in ("2025-03-03", "2025-03-10"):
        decide(good, people(2), day, at=day)
    days = ["03-01", "03-04", "03-11", "03-11", "03-18", "03-25"]
    orders = pl.DataFrame(
        {"who": [0, 0, 0, 0, 1, 1], "at": [f"2025-{d}T09:00" for d in days]}
    ).with_columns(paid=pl.Series([1.0, 2, 4, 4, 16, 32]))
    done = nextbest.reward(good, orders.head(5), **TIMED)
    assert (done.unmatched, done.rewarded, done.waiting) == (1, 2, 2)
    assert rewards(good) == [2, 0, None, None]
    for part in (orders.tail(2), orders, orders.slice(2, 1)):
        nextbest.reward(good, part, **TIMED)
        assert rewards(good) == [2, 0, 8, 16]


def paid(*rows):
    return pl.DataFrame(list(rows), ["who", "at", "paid"], orient="row")


def test_new_rows_of_a_day_join_the_stored_ones_and_a_whole_table_corrects_them(good):
    decide(good, people(2), at="2025-03-03")
    first, second = (0, "2025-03-05", 50.0), (0, "2025-03-05", 5.0)
    for rows, total in [
        ([first], 50),
        ([second], 55),
        ([second], 55),
        ([(1, "2025-03-04", 0.0), (0, "2025-03-05", 40.0), second], 45),
    ]:
        nextbest.reward(good, paid(*rows), until="2025-04-01", **TIMED)
        assert rewards(good) == [total, 0]


def test_orders_in_local_time_follow_a_list_that_was_made_in_utc(good):
    for day in ("2025-01-06", "2025-01-13"):
        decide(good, people(1), day, at=f"{day}T14:00Z")
    orders = paid((0, "2025-01-13 08:30", 1.0), (0, "2025-01-13 09:30", 2.0))
    nextbest.reward(good, orders, until="2025-03-01", zone="America/New_York", **TIMED)
    assert rewards(good) == [1, 2]


def test_a_missing_or_wrong_file_gives_nobody_a_reward_of_0(good):
    for day in ("2025-01-06", "2025-03-03"):
        decide(good, people(30), day, at=day)
    old = paid(*((n, "2024-12-01", 1.0) for n in range(30)))
    with pytest.raises(InputError, match="all would earn 0"):
        nextbest.reward(good, old, until="2025-04-01", **TIMED)
    march = paid(*((n, "2025-03-04", 1.0) for n in range(30)))
    nextbest.reward(good, march, until="2025-04-01", **TIMED)
    assert rewards(good) == [None] * 30 + [1] * 30


def test_an_edited_limit_holds_in_the_next_list(good):
    config = good / "config.toml"
    config.write_text('limit = ["call=0.1"]\n' + config.read_text())
    assert (decide(good, people(200))["action"] == "call").sum() == 20


def test_a_limit_that_does_not_bind_leaves_the_service_free_to_explore(good):
    nextbest.load(good).with_limits(people(200), limit="call=0.9").save(good / "loose")
    assert len({answer["action"] for answer in Shop(good / "loose", 0.5).week(100)}) == 3


def test_a_change_leads_to_a_trial_and_a_new_policy(good, monkeypatch, caplog):
    caplog.set_level("INFO", "nextbest")

    def turned(customer, offer):
        return 2 * (offer == "none") + worth(customer, offer) * (offer != "call")

    for number in range(4):
        rows, day = people(1000, number), f"2025-01-{10 + number}"
        listed = decide(good, rows, day, at=day, explore=0.03, seed=0)
        means = list(map(turned if number > 1 else worth, rows.to_dicts(), listed["action"]))
        reward(good, rows.with_columns(paid=np.random.default_rng(number).normal(means)), day)
    assert "on trial" in nextbest.retrain(good).reason
    since = json.loads((good / "history.json").read_text())["events"][-1]["since"]
    assert since == datetime(2025, 1, 12, tzinfo=UTC).timestamp()
    listed = decide(good, people(1000), explore=0.1)
    assert (listed["action"] == "none").mean() == pytest.approx(0.4 * (0.5 + 0.5 / 3), abs=0.06)
    assert "on 1,200 rows" in caplog.text  # both lists since the change, less a holdout of 0.4

    monkeypatch.setattr("nextbest.operations.unseen.latest_change", lambda *_: None)  # it has faded
    nextbest.promote(good / "candidate", good, force=True)
    nextbest.rollback(good)
    assert "on trial" in nextbest.retrain(good).reason
    assert json.loads((good / "history.json").read_text())["events"][-1]["since"] == since


def test_rows_that_lack_the_date_of_the_decision_are_decided_as_of_now(tmp_path, caplog):
    random = np.random.default_rng(0)
    days, offer = np.datetime64("2025-01-06") + random.integers(56, size=2000), random.random(2000)
    log = pl.DataFrame({"sent": days, "age": random.normal(size=2000), "mail": offer < 0.5})
    paid = pl.col("mail") * (4 * (pl.col("sent").dt.weekday() > 5) - 2) + pl.col("age")
    roles = {"action": "mail", "reward": "paid", "propensity": 0.5, "holdout": 0}
    policy = nextbest.train(log.with_columns(paid=paid), tmp_path, **roles).policy
    rows = log.select("age", who=pl.int_range(2000)).head(50)
    assert decide(tmp_path, rows, at="2025-03-08")["action"].all()  # a Saturday
    assert not policy.predict(rows, at="2025-03-05")["action"].any()
    with caplog.at_level("INFO", "nextbest"):
        assert len(policy.predict(rows)) == 50
    assert (
        f'"sent", the time of each decision, so that is taken to be {datetime.now():%Y}'
        in caplog.text
    )


@pytest.mark.parametrize("name", ["signed_up", "last_contact"])
def test_a_customers_own_date_is_never_made_up(name):
    log = simulate(300).with_columns(pl.date(2024, 1 + pl.int_range(300) % 12, 1).alias(name))
    policy = nextbest.train(log, learner="trees", holdout=0, **COLUMNS).policy
    with pytest.raises(InputError, match=f'lacks "{name}"'):
        policy.predict(people(5))


def test_lists_of_slates(tmp_path):
    log = slates.simulate(600)
    settings = {"holdout": 0, "learner": {"name": "slate-q", "updates": 5}}
    nextbest.train(log, tmp_path, **settings, **slates.COLUMNS)
    rows = log.head(40).with_columns(who=pl.int_range(40))
    listed = decide(tmp_path, rows, explore=0.2)
    clicks = listed.select("who", paid=1.0, item=pl.col("action").list.first())
    assert reward(tmp_path, clicks, clicked="item").rewarded == 40
    assert nextbest.read_log(tmp_path).summary()["rows"] == 40


def test_a_week_with_no_orders_and_ids_that_match_nothing(good, tmp_path):
    decide(good, people(40))
    with pytest.raises(InputError, match="share only 0"):
        reward(good, [(f"C{n}", 1.0) for n in range(40)])
    assert rewards(good) == [None] * 40
    (empty := tmp_path / "orders.csv").write_text("who,paid\n")
    assert reward(good, empty).rewarded == 40


def test_campaigns_alone_lead_to_a_better_policy(flat):
    for seed in range(2):
        week(flat, f"week {seed}", seed=seed, explore=0.6)
    assert nextbest.retrain(flat, learner="auto").promoted
    listed = week(flat, "later", seed=2, explore=0.1)
    best = np.where(people(600, 2)["member"], "email", "call")
    assert (listed["action"] == best).mean() > 0.85
    assert not nextbest.monitor(flat).alerts
    nextbest.rollback(flat)
    assert decide(flat, people(50), "last")["action"].n_unique() == 1


@pytest.mark.parametrize("by_column", [False, True])
def test_a_control_is_steady_and_shows_the_lead(good, runs, by_column):
    rows = people(1500).with_columns(ours=pl.lit("none"))
    control = {"control_column": "ours"} if by_column else {"control": runs / "flat"}
    first, second = (decide(good, rows, name, share=0.3, **control) for name in ("May", "June"))
    assert first["arm"].equals(second["arm"])
    assert (first["arm"] == "control").mean() == pytest.approx(0.3, abs=0.04)
    assert first.filter(arm="control")["action"].n_unique() == 1
    paid = rows.with_columns(paid=pl.Series(map(worth, rows.to_dicts(), first["action"])))
    for lists, name in enumerate(("May", "June"), 1):  # a second list does not double the lead
        reward(good, paid, name)
        found = nextbest.monitor(good)
        assert found.decisions_per_id == lists
        assert found.experiment.value == pytest.approx(1, abs=0.1)
        assert found.experiment.low > 0.5


def test_a_control_counts_in_the_log_only_until_its_customers_return(good):
    rows = people(400).with_columns(ours=pl.lit("none"))
    for name in ("May", "June"):
        listed = decide(
            good, rows, name, control_column="ours", share=0.5, explore=0.3, evenly=True
        )
        reward(good, rows.with_columns(paid=1), name)
    log = nextbest.read_log(good).sample(800)
    assert len(log) == 400 + (listed["arm"] == "policy").sum()
    assert set(log["@propensity"].round(9)) == {0.05, 0.4, 0.55} | {0.1, 0.8}


def test_a_limit_is_exact_while_every_action_stays_possible(good):
    listed = decide(good, people(1000), limit="call=0.2", explore=0.2, explain=True)
    assert (listed["action"] == "call").sum() == 200
    assert set(listed["action"]) == set(OFFERS)
    assert listed["probability"].max() < 1
    assert listed["explanation"].str.contains("member").mean() > 0.5


def test_a_cap_counts_the_services_decisions_and_the_service_a_lists(good):
    shop = Shop(good, explore=0, caps=["call=100/1d"])
    served = sum(answer["action"] == "call" for answer in shop.week(60))
    listed = decide(good, people(400), cap="call=100/1d")
    assert served > 10
    assert served + (listed["action"] == "call").sum() == 100
    assert all(answer["action"] != "call" for answer in shop.week(20))


def test_costs_by_row_keep_a_budget(tmp_path):
    terms = {"costs": "call=0.02*spend,email=0.1", "budget": 0.1}
    nextbest.train(simulate(1500), tmp_path, holdout=0, **terms, **COLUMNS)
    rows = people(500).hstack(decide(tmp_path, people(500), explore=0.1).drop("who"))
    cost = (pl.col("action") == "call") * 0.02 * pl.col("spend") + (
        pl.col("action") == "email"
    ) / 10
    assert 46 < rows.select(cost.sum()).item() <= 50
    calls = (
        rows.filter(~pl.col("member")).group_by(pl.col("action") == "call").agg(pl.mean("spend"))
    )
    assert calls.sort("action")["spend"].is_sorted(descending=True)  # the cheap ones are called


def test_a_first_policy_for_amounts_is_learned_from_its_lists(tmp_path, command):
    command("init", "--actions", "price", "--out", "live", "--bounds", "0,10")
    rows = people(1000)
    listed = decide(live := tmp_path / "live", rows)
    assert listed["probability"].to_numpy() == pytest.approx(0.1)
    reward(live, rows.with_columns(paid=-((listed["action"] - 7) ** 2)))
    assert nextbest.retrain(live).promoted
    assert decide(live, rows, "June")["action"].mean() == pytest.approx(7, abs=0.5)


def test_a_list_goes_to_a_table_beside_other_campaigns(good, tmp_path, postgres):
    execute(postgres, "DROP TABLE IF EXISTS lists")
    rows = people(30).with_columns(who=pl.format("O'Neil; {}", "who"))
    for database in (str(tmp_path / "crm.db"), postgres):
        for name in ("May", "June", "May"):
            listed = decide(good, rows, name, out=database, table="lists", explore=0.3)
        table = open_table(database, query="SELECT * FROM lists")
        found = table.collect(table.frame)
        assert len(found) == 60
        own = found.filter(campaign="May").select(listed.columns)
        assert_frame_equal(own, listed, check_row_order=False)


def test_no_list_replaces_a_users_file(good, tmp_path):
    (mine := tmp_path / "mine.csv").write_text("a,b\n1,2\n")
    with pytest.raises(InputError, match="mine"):
        decide(good, people(5), out=mine)
    assert mine.read_text() == "a,b\n1,2\n"
    assert not (good / "journal.sqlite").exists()


def test_a_kill_at_any_statement_leaves_a_campaign_whole_or_absent(good, tmp_path, monkeypatch):
    rows, copies, opened = people(3), [], Journal.__init__

    def copy(_):
        copies.append(shutil.copytree(good, tmp_path / str(len(copies)), ignore=skipped))

    def watched(self, *arguments, **options):
        opened(self, *arguments, **options)
        self.sql.set_trace_callback(copy)

    skipped = shutil.ignore_patterns("*.html", "policies", "*-shm")
    with monkeypatch.context() as patch:
        patch.setattr(Journal, "__init__", watched)
        listed = decide(good, rows, out=good / "list.csv", explore=0.5)
        reward(good, [(0, 1.0), (2, 1.0)])
    states = {(stored(each)[0][0], *rewards(each)) for each in [*copies, good]}
    assert states == {(0,), (3, None, None, None), (3, 1, 0, 1)}
    for each in copies:
        assert stored(each) == [(3,)] or not (each / "list.csv").exists()
    assert_frame_equal(decide(copies[-1], rows), listed)


def test_a_list_that_cannot_be_written_is_in_the_journal_for_the_next_try(good, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", full)
        with pytest.raises(InputError, match="the same command"):
            decide(good, people(20), out=good / "list.csv", explore=0.5)
    listed = decide(good, people(20), out=good / "list.csv")
    assert_frame_equal(pl.read_csv(good / "list.csv"), listed)
    assert listed["probability"].max() < 1
    assert stored(good) == [(20,)]


def test_the_commands(good, tmp_path, command):
    people(30).write_csv(tmp_path / "people.csv")
    named = "--id", "who", "--campaign", "May"
    listed = pl.read_csv(command("decide", good, "people.csv", *named).stdout.encode())
    summary = json.loads(command("decide", good, "people.csv", *named, "--json").stdout)
    assert summary["repeated"]
    assert summary["actions"] == dict(listed["action"].value_counts().rows())
    flags = "--reward", "spend", "--metrics", "age", "--json"
    assert (
        json.loads(command("reward", good, "people.csv", *named, *flags).stdout)["rewarded"] == 30
    )
    assert stored(good, "SELECT sum(metrics ->> 'age') FROM metrics") == [
        (people(30)["age"].sum(),)
    ]

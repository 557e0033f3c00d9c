import json
import os
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import norm

import nextbest
from harness.shop import COLUMNS, Shop, simulate, worth
from nextbest import InputError, load, promote, rollback
from nextbest.api.evaluate import evaluate_in_sample
from nextbest.operations.gate import GateEvidence, decide, errors_needed

pytestmark = pytest.mark.usefixtures("without_effects")


def history(live):
    return json.loads((live / "history.json").read_text())["events"]


def train(log, out, **settings):
    return nextbest.train(log, out, **{"learner": "trees", "holdout": 0.4} | settings)


def test_a_missing_folder_is_made_only_for_a_run_that_beats_the_old_rule(runs, command, tmp_path):
    refused = json.loads(command("promote", runs / "flat", "live", "--json").stdout)
    assert (refused["promoted"], "the old rule" in refused["reason"]) == (False, True)
    assert not (tmp_path / "live").exists()
    printed = command("promote", runs / "good", "live").stdout
    assert printed.startswith(f"Promoted policy {load(runs / 'good').id}.")
    assert printed.count("\n") == 1
    assert load(tmp_path / "live").id == load(runs / "good").id
    assert "already" in promote(runs / "good", tmp_path / "live").reason


def test_runs_from_one_log_are_judged_on_what_both_held_out(runs, flat):
    result = promote(runs / "good", flat)
    assert result.promoted
    assert result.lift.low < 1 < result.lift.high
    assert history(flat)[-1]["episodes"] == 600
    back = promote(runs / "flat", flat)
    assert (back.promoted, back.verdict, back.policy) == (False, "worse", result.policy)
    assert [each["event"] for each in history(flat)] == ["found", "promoted", "refused"]


def test_a_run_is_judged_on_the_journal_where_its_log_is_gone(flat, tmp_path):
    train(simulate(600, seed=1), tmp_path / "next", **COLUMNS)
    assert "Only 0 episodes" in promote(tmp_path / "next", flat).reason
    Shop(flat, explore=0.5).week(500)
    assert promote(tmp_path / "next", flat).promoted
    assert history(flat)[-1]["episodes"] == 500


def test_a_run_that_fits_the_journals_noise_is_not_judged_on_it(flat, tmp_path):
    """Nothing matters here, but a table with a cell for each age looks good on what it learned."""
    Shop(flat, explore=1).week(1500, worth=lambda *_: 0.0)
    run = train(flat, tmp_path / "next", learner="table", holdout=0.3, features="age,member")
    assert evaluate_in_sample(nextbest.read_log(flat), run.policy, load(flat), {}).lift.value > 0.3
    result = promote(run.folder, flat)
    assert (result.promoted, abs(result.lift.value) < 0.3) == (False, True)


def test_a_run_from_the_journal_is_promoted_on_its_own_verdict(flat, tmp_path):
    shop = Shop(flat, explore=0.6)
    shop.week(1200)
    train(flat, tmp_path / "next", holdout=None)
    shop.week(5)
    assert promote(tmp_path / "next", flat).promoted


def test_a_live_test_settles_what_a_runs_own_verdict_could_not(flat, tmp_path):
    run = train(simulate(600, seed=1), tmp_path / "next", **COLUMNS, holdout=0.02, against=flat)
    assert not promote(run.folder, flat).promoted  # 12 episodes judged it
    Shop(flat, explore=0.1, control=run.folder, share=0.5).week(400)
    result = promote(run.folder, flat)
    assert (result.promoted, result.lift.low < 1 < result.lift.high) == (True, True)


def test_a_live_test_that_was_lost_overrules_an_older_verdict(flat, tmp_path):
    run = train(simulate(600, seed=1), tmp_path / "next", **COLUMNS, against=flat)
    assert run.evaluation.verdict == "better"
    shop = Shop(flat, explore=0.1, control=run.folder, share=0.5)
    shop.week(400, worth=lambda row, offer: -worth(row, offer))
    assert promote(run.folder, flat).verdict == "worse"


def test_other_actions_and_columns_are_explained(good, tmp_path):
    rows = simulate(300).rename({"age": "years"})
    rows = rows.with_columns(rows["offer"].replace("none", "visit"))
    run = train(rows, tmp_path / "other", holdout=0, **COLUMNS)
    result = promote(run.folder, good)
    assert not result.promoted
    assert all(words in result.reason for words in ('"visit"', '"none"', '"years"', "--force"))
    assert promote(run.folder, good, force=True).policy == load(good).id == run.policy.id


def test_a_broken_limit_refuses_a_better_run(runs, tmp_path):
    run = shutil.copytree(runs / "good", tmp_path / "run")
    stored = json.loads((run / "evaluation.json").read_text())
    for holds in (False, None):
        stored["limits"] = [{"name": "calls", "holds": holds}]
        (run / "evaluation.json").write_text(json.dumps(stored))
        result = promote(run, tmp_path / "live")
        assert (result.promoted, '"calls"' in result.reason) == (holds is None, holds is False)


def test_the_verdict_of_another_policy_approves_nothing(runs, tmp_path):
    run = shutil.copytree(runs / "good", tmp_path / "run")
    load(runs / "flat").save(run)
    assert "no verdict" in promote(run, tmp_path / "live").reason


def leading(by, allowance=0.0, error=1):
    """A stored verdict on a lift whose standard error is 1."""
    lift = {"value": by, "low": by - 1.96 - allowance, "high": by + 1.96 + allowance}
    verdict = "better" if lift["low"] > 0 else "unclear"
    stored = {"verdict": verdict, "lift": lift, "episodes": 9, "reason": ""}
    return GateEvidence.of(stored | ({"standard_errors": {"lift": error}} if error else {}))


def test_later_tries_need_more_standard_errors_but_the_same_allowance():
    # The tenth try needs 3.45 standard errors.
    assert [decide(leading(by, 5), "it", 10)[0] for by in (8.4, 8.5)] == [False, True]
    # A verdict of an earlier release has no standard error, so its interval is taken for noise.
    assert [decide(leading(by, 5, None), "it", 10)[0] for by in (12.2, 12.3)] == [False, True]


def test_all_tries_together_pass_an_equal_policy_one_time_in_twenty():
    assert errors_needed(1) == pytest.approx(1.96, abs=0.001)
    assert sum(norm.sf(errors_needed(k)) for k in range(1, 2000)) == pytest.approx(0.05, abs=1e-4)
    assert [decide(leading(2.5), "it", tries)[0] for tries in (1, 2, 3)] == [True, True, False]

    def passes_in_a_year(lifts):
        return any(decide(leading(z), "it", tries)[0] for tries, z in enumerate(lifts, 1))

    years = np.random.default_rng(0).normal(size=(200, 52))
    assert (
        np.mean(list(map(passes_in_a_year, years.tolist())))
        < 0.075
        < 0.7
        < (years > 1.96).any(1).mean()
    )


def test_rollback_goes_back_one_at_a_time(runs, flat, command):
    assert "no earlier" in command("rollback", flat, status=2).stderr
    command("init", "--actions", "call,email,none", "--out", "third")
    ids = [load(flat).id]
    for run in (runs / "good", flat.with_name("third")):
        ids.append(promote(run, flat, force=True).policy)
    assert not (flat / "report.html").exists()  # it was about another policy
    assert ids[1] in command("rollback", flat).stdout
    assert (flat / "report.html").read_bytes() == (runs / "good/report.html").read_bytes()
    assert rollback(flat).policy == load(flat).id == ids[0]
    with pytest.raises(InputError, match="no earlier"):
        rollback(flat)
    assert {each.name for each in (flat / "policies").iterdir()} == set(ids)
    assert "is not a folder" in command("rollback", "nowhere", status=2).stderr


def test_a_decision_made_while_exploring_traces_to_the_report_that_approved_it(good):
    served = Shop(good, explore=0.2).week(1)[0]["policy"]
    (event,) = (each for each in history(good) if served.startswith(each["policy"]))
    assert served == event["policy"] + "-explore-0.2"
    assert event["policy"] in (good / event["report"]).read_text()
    assert event["verdict"] == "better"


def test_a_reader_never_meets_half_a_switch(runs, flat):
    def switch():
        for _ in range(2):
            promote(runs / "good", flat, force=True)
            rollback(flat)

    seen = set()
    with ThreadPoolExecutor() as pool:
        switching = pool.submit(switch)
        while not switching.done():
            seen.add(load(flat).id)
    switching.result()
    assert seen <= {load(runs / name).id for name in ("flat", "good")}
    assert not list(Path(flat).glob("**/.*.part"))


def test_episodes_whose_rewards_are_still_coming_in_do_not_judge(flat, tmp_path):
    """Of the latest 600, only the rewards that flatter the run have come."""
    run = train(simulate(600, seed=1), tmp_path / "next", **COLUMNS)
    shop = Shop(flat, explore=1)
    shop.week(400, worth=lambda *_: 0.0)
    rows = [{"member": bool(n % 2)} for n in range(600)]
    answers = zip(rows, shop.decide({"features": row} for row in rows), strict=True)
    shop.reward({"id": a["id"], "reward": 5} for row, a in answers if worth(row, a["action"]) == 2)
    with closing(sqlite3.connect(flat / "journal.sqlite")) as journal, journal:
        journal.execute("UPDATE decisions SET time = time - 86400 WHERE number <= 400")
    os.utime(flat / "policy.json", (0, 0))
    assert not promote(run.folder, flat).promoted
    assert abs(history(flat)[-1]["episodes"] - 400) < 10


def test_silence_counts_as_the_run_was_told_it_does(flat, tmp_path):
    """Only sales are reported, and all are alike, so without the silences nothing shows."""
    shop, rows = Shop(flat, explore=1), [{"member": bool(n % 2)} for n in range(400)]

    def week():
        answers = zip(rows, shop.decide({"features": row} for row in rows), strict=True)
        shop.reward({"id": a["id"], "reward": 1} for r, a in answers if worth(r, a["action"]) == 2)

    week()
    run = train(flat, tmp_path / "next", holdout=0, default_reward=0, reward_wait=0)
    week()
    assert promote(run.folder, flat).promoted

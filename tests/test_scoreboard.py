"""The scoreboard still runs, and its own sums are right. Nothing here is timed."""

import ast
import json
import re
import shlex
from functools import partial
from pkgutil import resolve_name
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest

from benchmarks import __main__ as command
from benchmarks import answers, calibration, figures, jobs, peers, processes, table
from benchmarks.families import FAMILIES, Family
from benchmarks.jobs import Case, Contender, Job
from benchmarks.processes import ROOT
from benchmarks.variants import VARIANTS, Variant
from benchmarks.worlds import Rule, always, chances, designs, outside
from benchmarks.worlds.generated import Generated, by_trait

HERE = Contender("here", ROOT / "src")


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NEXTBEST_SCOREBOARD", str(tmp_path / "cache"))
    monkeypatch.setattr(command, "snapshot", lambda *_: ROOT / "src")  # which has its bytecode


def planned(line):
    return command.plan(command.parser().parse_intermixed_args(shlex.split(line)))


def test_quality_runs_in_a_worker_and_keeps_its_results(capsys, monkeypatch):
    line = "quality small/smooth --size 1500 --runs 1 --peers one-action --workers 1 --each"
    assert command.main(line.split()) == 0
    first = capsys.readouterr().out
    own, single = (job.result() for job in planned(line)[0])
    assert own["gain"] > single["gain"] + 0.2
    assert single["gain"] < 0.1
    assert "design seeds" in first
    monkeypatch.setattr(jobs, "Worker", None)
    assert command.main(line.split()) == 0
    assert capsys.readouterr().out == first


def test_calibration_runs_and_a_variant_changes_only_its_own_job():
    def half_width(variant=None):
        who = Contender("", HERE.source, variant=variant)
        return jobs.perform(Job("calibration", "fixed/few-states-1", 0, 400, who))["half-width"]

    usual = half_width()
    assert half_width("interval/plain") < usual == pytest.approx(half_width())


def test_faults_run():
    found = jobs.perform(Job("faults", "kills", 0, 1, HERE))
    assert found["decisions"] > 100
    assert found["lost"] == 0


def test_speed_runs():
    found = jobs.perform(Job("speed", "reasons/rules", 0, 20, HERE))
    assert set(found) == {"ms for one decision", "seconds for the table"}


def test_answers_run_and_name_what_differs():
    verdict = jobs.perform(Job("answers", "evaluate/pricing/always", 0, 0, HERE))["verdict"]
    assert answers.difference(verdict, verdict | {"new": 1}) == "same"
    assert "/verdict" in answers.difference(verdict, verdict | {"verdict": "other"})
    assert answers.difference([1.0, 3.0], [1.0, 3.2]) == "differs by up to 0.1 of the mean figure"


@pytest.mark.parametrize("name", VARIANTS)
def test_each_variant_still_finds_what_it_replaces(name):
    variant = VARIANTS[name]
    before = list(map(resolve_name, variant.patches))
    with variant.applied():
        assert all(resolve_name(n) != real for n, real in zip(variant.patches, before, strict=True))
    assert list(map(resolve_name, variant.patches)) == before
    command.matching(FAMILIES, variant.cases, "family")


def test_a_variant_whose_target_has_moved_fails():
    moved = Variant("", (), {"nextbest.errors.GONE": 0})
    with pytest.raises(LookupError, match="GONE has moved"), moved.applied():
        pass


def test_what_the_benchmarks_import_inside_functions_exists():
    for path in (ROOT / "benchmarks").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert not node.module.startswith("tests")
                for name in node.names if node.module.startswith(("nextbest", "harness")) else ():
                    resolve_name(f"{node.module}.{name.name}")


def test_the_runners_load_with_any_release():
    """So they can run beside an earlier commit, whose inner modules have other names."""
    waiting, public = set((ROOT / "benchmarks").rglob("*.py")), ("nextbest.worlds", "nextbest.lspi")
    while waiting:
        nodes = ast.parse((path := waiting.pop()).read_text()).body
        for node in (each for each in nodes if isinstance(each, ast.ImportFrom)):
            assert not node.module.startswith("nextbest.") or node.module.startswith(public), path
            if node.module.startswith("harness."):
                waiting.add(ROOT / f"{node.module.replace('.', '/')}.py")


def test_the_commands_that_the_docs_quote_name_real_cases():
    pages = "\n".join(path.read_text() for path in (ROOT / "docs").rglob("*.md"))
    quoted = re.findall(r"python -m benchmarks\b([^`\n#]*)", pages)
    quoted += re.findall(rf"`((?:{'|'.join(jobs.RUNNERS)}) [^`]+)`", pages)
    assert len(quoted) >= 5
    for line in set(map(str.strip, quoted)) - {"list"}:
        asked = command.parser().parse_intermixed_args(shlex.split(line))
        assert command.chosen_cases(asked, command.matching(VARIANTS, asked.variants, "variant"))


def test_report_seeds_are_apart_from_design_seeds(monkeypatch):
    design, _ = planned("quality generated/steps --runs 500")
    report, _ = planned("quality generated/steps --runs 2 --report")
    assert max(job.seed for job in design) < min(job.seed for job in report)
    assert next(table.notes(report)) == "These are report seeds."
    monkeypatch.setitem(jobs.cases_of("quality"), "aside", Case(print, report=0))
    assert planned("quality aside")[1] == [
        "Skipped: quality aside, since it is set aside, and runs only with --report."
    ]


def test_absent_data_is_skipped_with_the_reason(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(jobs, "DATA", tmp_path)
    assert command.main(["quality", "outside/acic"]) == 0
    assert "../shared/data/acic2016/ is absent" in capsys.readouterr().out


def test_a_result_is_kept_apart_by_all_that_it_depends_on():
    job = partial(Job, "quality", "lending")
    others = [Contender("", ROOT / "other"), Contender("", HERE.source, "dqn")]
    others += [Contender("", HERE.source, variant=name) for name in VARIANTS]
    each = [job(0, 10, HERE), job(1, 10, HERE), job(0, 11, HERE), job(0, 10, HERE, judged=True)]
    each += [job(0, 10, who) for who in others]
    assert len({one.path for one in each}) == len(each)
    old, new = (Contender("", ROOT / name, peer="fitted-q") for name in ("old", "new"))
    assert job(0, 10, old).path == job(0, 10, new).path
    worlds = [partial(Generated.draw, horizon=steps) for steps in (2, 3)]
    assert len({jobs.fingerprint(*Family(world, 1).case(print, 1).basis) for world in worlds}) == 2
    assert not any("<lambda>" in repr(family) for family in FAMILIES.values())


def test_a_file_that_was_cut_short_is_not_kept(tmp_path):
    def killed(path):
        path.write_text("half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        processes.made_once(tmp_path / "result", killed)
    assert (
        processes.made_once(tmp_path / "result", lambda p: p.write_text("all")).read_text() == "all"
    )


def test_a_worker_outlives_an_error_and_reports_its_own_death():
    with processes.Worker() as worker:
        with pytest.raises(processes.WorkerError, match="ValueError"):
            worker.call("math:sqrt", -1)
        assert worker.call("builtins:print", "this does not mix with the answer") is None
        with pytest.raises(processes.WorkerError, match="status 3"):
            worker.call("os:_exit", 3)


def test_differences_are_paired_by_seed():
    base = {0: 10.0, 1: 50.0, 2: 90.0, 3: 7.0}
    # Gaps of 1, 2 and 3 have a deviation of 1, and t with two degrees of freedom needs 4.3.
    assert table.difference({0: 11.0, 1: 52.0, 2: 93.0, 9: 0.0}, base) == "+2 ± 0.58"
    assert table.difference({0: 12.0, 1: 53.0, 2: 94.0}, base) == "+3 ± 0.58 *"
    assert table.difference({run: x + 1e-14 for run, x in base.items()}, base) == "none"
    assert table.difference({0: True, 1: False}, {0: False, 1: True}) == "1 more, 1 fewer"
    assert table.summary([True, False, True])[0] == "2 of 3"
    assert table.summary([float(n) for n in range(20)]) == ["9.5 ± 1.3", "0.5", "18.5"]


def test_a_miss_and_a_false_verdict_are_counted():
    lift = SimpleNamespace(value=2.0, low=1.0, high=3.0)
    found = calibration.figures("better", lift, truth=0.0, unit=2.0)
    assert (found["held the truth"], found["false verdict"]) == (False, True)
    assert found["interval score"] == (2 + 40 * 1) / 2
    found = calibration.figures("better", lift, truth=1.5, unit=2.0)
    assert (found["held the truth"], found["false verdict"]) == (True, False)
    assert calibration.figures("worse", lift, truth=1.5, unit=2.0)["false verdict"]


def mean_return(rows, episode, gamma):
    """With its standard error."""
    step = pl.int_range(pl.len())
    returns = rows.group_by(episode).agg((pl.col("reward") * gamma**step).sum())["reward"]
    return returns.mean(), returns.std() / len(returns) ** 0.5


@pytest.mark.parametrize(
    "world", [Generated.draw(3, horizon=3, useless=0), designs.FewStates(0, 4, lag=0.5)]
)
def test_the_old_rules_value_is_what_its_logs_earn(world):
    mean, error = mean_return(world.log(1, 20_000), "id", world.gamma)
    assert world.old == pytest.approx(mean, abs=4 * error + 0.05)
    assert world.old < world.best


def test_a_policys_value_is_what_it_earns_when_played():
    world = Generated.draw(3, horizon=3, useless=0)
    mean, error = mean_return(world.simulate(20_000, 1, by_trait(world)), "id", world.gamma)
    assert world.value(by_trait(world)) == pytest.approx(mean, abs=4 * error + 0.05)


def test_the_sepsis_worlds_have_their_published_values(public_data):
    simulator = outside.SepsisSimulator(0.1)
    assert (simulator.best, simulator.old) == pytest.approx((0.424, 0.251), abs=0.001)
    icu = type("Undiscounted", (outside.IcuSepsis,), {"gamma": 1.0})()
    assert (icu.best, icu.old) == pytest.approx((0.875142, 0.781845), abs=1e-5)


def test_a_random_policy_is_scored_by_its_frequencies():
    rows, random = pl.DataFrame({"x": range(200)}), np.random.default_rng(0)
    sure = Rule(lambda rows: random.choice(["b", "a"], len(rows), p=[0.8, 0.2]))
    drawing = SimpleNamespace(predict=lambda rows: sure.predict(rows).with_columns(probability=0.5))
    found = chances(drawing, rows, ["a", "b"])
    assert found.mean(axis=0) == pytest.approx([0.2, 0.8], abs=0.02)
    assert 0 < found.min() < found.max() < 1
    assert chances(always("b"), rows, ["a", "b"]).tolist() == [[0, 1]] * 200


def test_a_peer_sees_features_alone_and_keeps_to_what_is_available():
    rows = pl.DataFrame(
        {"who": [1, 1, 2], "age": [1, None, 3], "city": ["x", "y", "x"], "open": ["a|b", "b", "a"]}
    ).with_columns(action=pl.Series(["a", "b", "a"]), reward=1.0)
    columns = {"episode": "who", "action": "action", "reward": "reward", "available": "open"}
    coding = peers.Coding(rows, columns)
    log = coding.arrays(rows, 1)
    assert log.x == pytest.approx(np.array([[-(0.5**0.5), 1, 0], [0, 0, 1], [0.5**0.5, 1, 0]]))
    assert (log.action.tolist(), log.last.tolist()) == ([0, 1, 0], [False, True, True])
    liking_b = peers.Greedy(coding, lambda x: np.tile([0, 1], (len(x), 1)))
    assert liking_b.predict(rows)["action"].to_list() == ["b", "b", "a"]


def test_the_page_of_figures_and_the_readme_show_what_was_recorded():
    for path, text in figures.written(json.loads(figures.RECORDS.read_text())).items():
        assert path.read_text() == text, "Run the scoreboard with --show --publish."


def test_published_figures_are_means_beside_the_best_peer():
    jobs = planned("quality small/smooth --report --runs 2 --peers lightgbm one-action")[0]
    with pytest.raises(SystemExit, match="no result"):
        figures.recorded(jobs)
    for job, gain in zip(jobs, [0.9, 0.5, 0.1, 0.7, 0.6, 0.3], strict=True):
        job.path.write_text(json.dumps({"gain": gain}))
    row = figures.Cases(figures.recorded(jobs)).gains("small/*").splitlines()[-1]
    assert row == "| `small/smooth` | 2 | 0.80 | 0.70 | 0.55 | lightgbm |"


def test_seeds_that_guide_the_design_are_not_published():
    [job] = planned("quality small/smooth --runs 1")[0]
    job.path.write_text(json.dumps({"gain": 1.0}))
    with pytest.raises(SystemExit, match="guide the design"):
        figures.recorded([job])

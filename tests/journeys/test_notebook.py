import ast
import gzip
import json
import zipfile
from pathlib import Path

import pytest

import nextbest
from nextbest.evaluation.result import Effect, Estimate, Evaluation

ROOT = Path(__file__).parents[2]


def shown(notebook):
    """Runs each cell, and gives the value of its last line if it has one, as a kernel does."""
    names, values = {}, []
    for cell in json.loads(notebook.read_text())["cells"]:
        if cell["cell_type"] == "code":
            tree = ast.parse("".join(cell["source"]))
            last = tree.body.pop() if isinstance(tree.body[-1], ast.Expr) else None
            exec(compile(tree, notebook.name, "exec"), names)
            values += [eval(ast.unparse(last), names)] if last else []
    return values


def test_the_example_notebook_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    log, run, segments, answers, _ = shown(ROOT / "examples" / "coupons.ipynb")
    assert "<td>gender</td><td>protected</td>" in log._repr_html_()
    assert all(words in run._repr_html_() for words in ("Verdict: better", "days_away is"))
    assert list(segments["group"]) == ["shop", "web", "f", "m"]
    assert segments["lift"][0] == pytest.approx(1.5, abs=0.5)  # half had a coupon that loses 3
    assert list(answers.index) == [1001, 1002, 1003, 1004, 1005]
    assert nextbest.open_run(run.folder).evaluation == run.evaluation

    (run.folder / "evaluation.json").write_text("{")
    with pytest.raises(nextbest.InputError, match=r"evaluation\.json is damaged"):
        nextbest.open_run(run.folder)
    (run.folder / "evaluation.json").unlink()
    assert "no verdict" in nextbest.open_run(run.folder).evaluation.reason


def test_the_uplift_notebook_runs(public_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    packed = (public_data / "hillstrom" / "hillstrom.csv.gz").read_bytes()
    Path("hillstrom.csv").write_bytes(gzip.decompress(packed))
    actions, rankings, effects = shown(ROOT / "examples" / "uplift.ipynb")
    assert actions["effect_low"][1] < 0.0452 < actions["effect_high"][1]  # 15.14% less 10.62%
    assert rankings["score"].to_list() == ["policy", "two_models"]
    assert rankings["area_low"][0] > 0
    assert effects.shape == (5, 6)


def test_a_released_run_opens_with_its_verdict_and_says_how_to_get_reasons(tmp_path):
    zipfile.ZipFile(ROOT / "tests" / "stored" / "runs-1-released.zip").extractall(tmp_path)
    verdicts = list(tmp_path.rglob("evaluation.json"))
    assert verdicts
    for path in verdicts:
        run, stored = nextbest.open_run(path.parent), json.loads(path.read_text())
        assert run.evaluation.to_dict().items() >= stored.items()
        if run.policy.manifest.features:
            with pytest.raises(nextbest.InputError, match="Train it again"):
                run.policy.decide({}, candidates=run.policy.any_candidates(), explain=True)


def test_users_text_stays_text_in_a_notebook():
    some = Estimate(1.0, 0.5, 1.5)
    found = Evaluation(lift=some, warnings=["<img>"], metrics={"<b>": Effect(some, some, some)})
    html = found._repr_html_()
    assert ("&lt;img&gt;" in html, "&lt;b&gt;" in html, "<img>" in html) == (True, True, False)
    assert found.tables()["metrics"].row(0) == ("<b>", *[1.0, 0.5, 1.5] * 3)

import pytest

import nextbest
from harness.shop import COLUMNS, Shop, simulate


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    """Two runs from one log, a live folder that has served both, and a folder of tables."""
    home = tmp_path_factory.mktemp("home")
    (home / "days").mkdir()
    simulate(400).write_csv(log := home / "log.csv")
    for seed, name in enumerate(("a.csv", "b.csv")):
        simulate(60, seed).write_csv(home / "days" / name)
    (home / "mine.toml").write_text("gamma = 0.9\n")
    nextbest.train(log, home / "flat", learner="single", holdout=0, **COLUMNS)
    nextbest.train(log, home / "good", learner="rules", holdout=0.4, **COLUMNS)
    for run in ("flat", "good"):
        nextbest.promote(home / run, home / "live", force=True)
    Shop(home / "live", evenly=True).week(60)
    for report in home.rglob("report.html"):  # megabytes of charting would only slow the copies
        page = report.read_text()
        report.write_text(page[: page.index("</title>") + 8] + report.parent.name)
    return home


def contents(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file()
    }

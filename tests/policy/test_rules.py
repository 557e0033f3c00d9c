import sqlite3
from contextlib import closing

import numpy as np
import polars as pl
import pytest

import nextbest
from harness.postgres import execute
from harness.trees import exhaustive, noisy_scores, searching
from nextbest.policy.reasons.tree import Condition, Tree, as_text, rules_of
from nextbest.sources.registry import open_table

SCORE, REGION = 'the "score"', "owner's region"
REGIONS = ["O'Hare", 'the "east"', "north", "50%; --", "North", None]
ACTIONS = ["it's a call", "mail", "none"]
ROLES = {"action": "offer", "reward": "paid", "propensity": "chance", "available": "open"}


def customers(count, seed, regions=REGIONS):
    random = np.random.default_rng(seed)
    score = np.where(random.random(count) < 0.15, np.nan, random.uniform(400, 900, count))
    return pl.DataFrame(
        {
            SCORE: pl.Series(score, nan_to_null=True),
            REGION: [regions[n] for n in random.integers(len(regions), size=count)],
            "member": [[True, False, None][n] for n in random.integers(3, size=count)],
            "noise": random.normal(size=count),
            "open": random.choice(["it's a call|mail|none", "mail | none"], count, p=[0.8, 0.2]),
        }
    )


def values(rows):
    """A call pays from a score of 700. Below that or with none, mail pays in two regions."""
    high, near = pl.col(SCORE) >= 700, pl.col(REGION).is_in(REGIONS[:2])
    high, near = (rows.select(each.fill_null(False)).to_numpy()[:, 0] for each in (high, near))
    call = np.where(rows["open"].str.contains("call"), np.where(high, 2, -1), -np.inf)
    return np.column_stack([call, np.where(near & ~high, 1, -1), 0 * high])


def logged(count, seed):
    rows, random = customers(count, seed), np.random.default_rng(seed + 1)
    worth = values(rows)
    action = (random.random(worth.shape) * np.isfinite(worth)).argmax(axis=1)
    paid = worth[np.arange(count), action] + 3 * rows["noise"] + random.normal(size=count)
    chance = 1 / np.isfinite(worth).sum(axis=1)
    return rows.with_columns(offer=np.array(ACTIONS)[action], paid=paid, chance=chance)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rules")
    return nextbest.train(logged(6000, 0), folder, learner="rules", holdout=0.2, **ROLES)


@pytest.fixture(scope="module")
def awkward():
    rows = customers(400, 5, [*REGIONS, "never seen", "", " north ", "N/A"])
    edges = pl.Series([700.0, np.nextafter(700, 0), np.nan, np.inf, -np.inf] * 20)
    listed = pl.Series(["none", "mail", "", "Mail|none", '["mail", "none"]'] * 20).shuffle(0)
    return pl.concat([rows, rows[:100].with_columns(edges.alias(SCORE), open=listed)])


@pytest.mark.parametrize("seed", range(2))
def test_two_levels_earn_what_exhaustive_search_does(seed):
    x, gains = noisy_scores(150, 3, seed)
    search, single = searching(x, gains), gains.sum(axis=0).max()
    share = (search.value(search.tree(2)) - single) / (exhaustive(x, gains) - single)
    assert 0.99 <= share <= 1 + 1e-9


def test_two_columns_that_matter_only_together_are_found():
    x = np.random.default_rng(0).uniform(0, 100, (2000, 6))
    gains = np.column_stack([np.zeros(2000), np.where((x[:, 4] < 50) == (x[:, 2] < 50), 1, -1)])
    tree = searching(x, gains).tree(3, evidence=2)
    asked = {(c.column, c.low or c.high) for path, _ in tree.leaves() for c, _ in path}
    assert asked == {("column_4", 50), ("column_2", 50)}


def test_a_true_tree_is_found_with_its_round_threshold(run):
    rows = customers(5000, 9)
    worth, chosen = values(rows), run.policy.predict(rows)["action"]
    earned = worth[np.arange(5000), [ACTIONS.index(action) for action in chosen]]
    assert earned.mean() > 0.97 * worth.max(axis=1).mean()
    assert run.evaluation.verdict == "better"
    text = (run.folder / "rules.txt").read_text()
    assert f"IF {SCORE} is at least 700\nTHEN it's a call" in text
    assert (text.count("THEN"), "noise" in text) == (3, False)


def in_sqlite(run, rows):
    sql = (run.folder / "rules.sql").read_text()
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute(f"CREATE TABLE t ({', '.join(map(quoted, rows.columns))})")
        database.executemany(f"INSERT INTO t VALUES ({', '.join('?' * rows.width)})", rows.rows())
        return [action for (action,) in database.execute(f"SELECT {sql} FROM t ORDER BY rowid")]


def test_the_sql_answers_as_predict_does_in_sqlite(run, awkward):
    found = in_sqlite(run, awkward)
    assert found == run.policy.predict(awkward)["action"].to_list()
    assert set(found) == {*ACTIONS, None}


def test_the_sql_answers_as_predict_does_in_postgresql(run, awkward, postgres):
    def literal(value):
        return "NULL" if value is None else "'{}'".format(str(value).replace("'", "''"))

    types = ["int", "float8", "text", "boolean", "float8", "text"]
    rows = awkward.with_row_index("place")
    columns = ", ".join(f"{quoted(n)} {t}" for n, t in zip(rows.columns, types, strict=True))
    values = ", ".join(f"({', '.join(map(literal, row))})" for row in rows.rows())
    sql = (run.folder / "rules.sql").read_text()
    execute(
        postgres,
        f"CREATE TABLE applicants ({columns})",
        f"INSERT INTO applicants VALUES {values}",
    )
    asked = f"SELECT {sql} AS action FROM applicants ORDER BY place"
    answers = open_table(postgres, query=asked)
    found = answers.frame.collect()["action"]
    assert found.to_list() == run.policy.predict(awkward)["action"].to_list()


def test_only_the_trees_columns_give_reasons(run):
    """A score of 800 alone makes the call, which a usual customer would not get."""
    row = {SCORE: 800, REGION: "north", "member": True, "noise": 2.0}
    first, _, *others = run.policy.decide(row, explain=True).explanation["reasons"]
    assert (first["feature"], first["effect"] > 1) == (SCORE, True)
    assert [reason["effect"] for reason in others] == [0, 0]


def quoted(name):
    return '"{}"'.format(name.replace('"', '""'))


def test_another_policy_takes_the_rules_away(run, tmp_path):
    run.policy.save(tmp_path)
    assert nextbest.load(tmp_path).manifest.rules == run.policy.manifest.rules
    run.policy.revised(rules=None).save(tmp_path)
    assert not list(tmp_path.glob("rules.*"))


def test_on_several_steps_a_limit_goes_to_those_who_gain_most_later(tmp_path):
    """Selling earns 3 at once, or 10 x after a wait. So waiting pays above 0.3, for x uniform on
    [0, 1], but there is room only for those above 0.7."""
    random, rows = np.random.default_rng(0), []
    for case, (x, first, second) in enumerate(random.random((1500, 3))):
        waits, sells = first < 0.5, second < 0.5
        rows.append((case, x, 0, "wait" if waits else "sell", 0.0 if waits else 3.0))
        if waits:
            rows.append((case, x, 1, "sell" if sells else "drop", 10 * x * sells))
    table = pl.DataFrame(rows, ["case", "x", "month", "act", "paid"], orient="row")
    offered = pl.col("month").replace_strict({0: "sell|wait", 1: "sell|drop"})
    roles = {"episode": "case", "action": "act", "reward": "paid", "available": "open"}
    asked = {"learner": "rules", "limit": "wait=0.3", "holdout": 0, "propensity": 0.5}
    run = nextbest.train(table.with_columns(open=offered), tmp_path, **roles, **asked)
    rows = pl.DataFrame({"x": np.tile(np.arange(200) / 200, 2), "month": np.repeat([0, 1], 200)})
    actions = run.policy.predict(rows := rows.with_columns(open=offered))["action"]
    waiting = rows.filter(actions == "wait")["x"]
    assert 0.26 <= len(waiting) / 200 <= 0.33
    assert waiting.min() > 0.65
    assert set(actions[340:]) == {"sell"}
    assert in_sqlite(run, rows) == actions.to_list()


def mailing(count=6000):
    """Mail gains x, for x uniform on [0, 1], and nothing else matters."""
    random = np.random.default_rng(0)
    (x, noise), mail = random.random((2, count)), random.random(count) < 0.5
    paid, act = mail * x + random.normal(0, 0.2, count), np.where(mail, "mail", "none")
    return pl.DataFrame({"x": x, "noise": noise, "act": act, "paid": paid, "sent": 2 * mail})


@pytest.mark.parametrize(
    "terms",
    [
        {"limit": "mail=0.3", "holdout": 0.2},
        {"limits": [{"of": "sent", "at_most": 0.6}], "holdout": 0},
    ],
    ids=["on a count", "on an outcome"],
)
def test_under_a_limit_the_rules_alone_give_it_to_those_who_gain_most(terms, tmp_path):
    roles = {"action": "act", "reward": "paid", "propensity": 0.5, "features": "x,noise"}
    run = nextbest.train(mailing(), tmp_path, learner="rules", **roles, **terms)
    rows = mailing(4000).select(x=pl.int_range(4000) / 4000, noise="noise")
    answers = run.policy.predict(rows, allocate=False)
    mailed = rows.filter(answers["action"] == "mail")["x"]
    assert 0.27 <= len(mailed) / 4000 <= 0.315
    assert mailed.mean() > 0.83  # the top 30% have a mean of 0.85
    assert (answers["probability"] == 1).all()
    assert in_sqlite(run, rows) == answers["action"].to_list()
    if terms["holdout"]:
        assert run.evaluation.limits[0].holds is not False


def test_each_rule_names_a_column_once_and_says_where_blanks_go():
    first, second = Tree(scores=[1, 0], share=0.25), Tree(scores=[0, 1], share=0.25)
    town = Tree(split=(Condition(column="town", labels=["", "Faro"]), first, second))
    young = Tree(split=(Condition(column="age", high=30.5), second, town))
    tree = Tree(split=(Condition(column="age", low=1200), first, young))
    rules = rules_of(tree, {"age": "number", "town": "label"}, ["a", "b"], masked=False)
    middle = "age is at least 30.5 but below 1,200, or blank"
    assert [(rule.conditions, rule.actions) for rule in rules] == [
        (["age is at least 1,200"], ["a"]),
        (["age is below 30.5"], ["b"]),
        ([middle, 'town is blank or "Faro"'], ["a"]),
        ([middle, 'town is anything but blank or "Faro"'], ["b"]),
    ]
    assert as_text(rules_of(first, {}, ["a", "b"], False)) == "ALWAYS a    (25% of decisions)\n"


def test_a_rule_ranks_every_action_and_a_rare_one_is_not_called_none():
    rules = rules_of(Tree(scores=[6, 1, 2, 3, 4, 5], share=0.004), {}, list("abcdef"), masked=True)
    assert as_text(rules) == (
        "ALWAYS a    (under 1% of decisions)\n"
        "     If that is not available: f, then e, then d, then c, then b\n"
    )

"""Does the service keep its word: under kills, at a cap, in its probabilities, and over months?

The months are of the lending world through HTTP alone, retrained on the service's journal.
"""

import math
import random
import sqlite3
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext, suppress
from functools import partial
from http.client import HTTPException
from unittest.mock import patch

import numpy as np
import polars as pl

import nextbest
from benchmarks import campaigns
from benchmarks.jobs import Case
from benchmarks.processes import cache, timed
from harness import strain
from harness.service import Client, Crowd, Server, lending_run, until
from nextbest.worlds import lending

OLD_LOG = 3000
CUTS = {"atlas": 0.4, "birch": 0.4, "cedar": 0.4, "delta": 0.3}  # one for each seed, in turn
CAPPED, CAP = "delta", 0.3  # applications a week, as a share of the applicants
LATE, CLAWED_BACK = 0.2, 0.05  # shares of rewards; neither changes which policy is best
AT_ONCE = 32  # applicants
CONNECTIONS = 16


def week(crowd, number, count, random):
    """Sends applicants round the funders. Gives the rewards, each with the week it comes in."""
    people = lending.applicants(count, random)
    rows, eligible = people.to_dicts(), lending.eligible(people)
    accepts = random.random(eligible.shape) < lending.acceptance(people)
    leaves = random.random(eligible.shape) < lending.leaving(people)
    margins, (late, clawed) = lending.margins(people), random.random((2, count))
    rewards = []

    def follow(person):
        funders = [f for f, can in zip(lending.FUNDERS, eligible[person], strict=True) if can]
        refused, over, episode, outcome = [], False, f"{number}-{person}", {}
        due = number + int(late[person] < LATE)
        while not over:
            request = {
                "id": f"{episode}-{len(refused)}",
                "features": rows[person] | {"round": len(refused) + 1, "refused": refused},
                "available": funders,
                "episode": episode,
                "control": funders[-1],  # the surest
            }
            status, decision = yield "/decide", request
            if status != 200:  # only the capped funder was left
                assert funders == [CAPPED], decision
                outcome["terminal"] = True
                return
            at = person, lending.FUNDERS.index(decision["action"])
            funders.remove(decision["action"])
            refused.append(decision["action"])
            over = bool(accepts[at] or leaves[at] or not funders)
            earned = float(accepts[at] * margins[at])
            outcome = {"id": decision["id"], "reward": earned, "terminal": over}
            rewards.append((due, outcome))
        if earned and clawed[person] < CLAWED_BACK:
            back = {"id": decision["id"], "reward": -earned, "mode": "add", "event": "default"}
            rewards.append((due + 1, back | {"metrics": {"defaulted": 1}}))

    crowd.run(map(follow, range(count)))
    return rewards


def report(body):
    status, answer = yield "/reward", body
    assert status == 200, answer


def gain(live):
    return lending.gain(lending.rule_of(nextbest.load(live)))


def change_of(seed):
    """Its name, and a patch that makes it."""
    funder, usual = list(CUTS)[seed % len(CUTS)], lending.acceptance
    cut = np.array([CUTS[funder] if each == funder else 1 for each in lending.FUNDERS])
    if seed % 3 == 2:
        fewer = patch.object(lending, "acceptance", lambda rows: usual(rows) * cut)
        return f"{funder} accepts fewer", fewer
    return f"{funder} pays less", patch.object(lending, "MARGINS", lending.MARGINS * cut)


def weeks_of_lending(weeks, change, job, folder, explore=0.15, every=2):
    """`size` applicants come each week. `monitor` runs weekly, and `retrain` `every` few weeks.

    A funder is capped, a tenth of the applicants go to the lender's own rule, some rewards come a
    week late, and some loans are clawed back a week later still. From week `change`, a funder cuts
    what it pays, or with every third seed how often it accepts.
    """
    seed, live, old = job.seed, folder / "live", folder / "old.parquet"
    random, rows = np.random.default_rng([seed, 1]), lending.simulate(OLD_LOG, seed)
    rows.with_columns(rows["margin"] * (random.random(len(rows)) >= CLAWED_BACK)).write_parquet(old)
    nextbest.train(old, folder / "first", seed=seed, **lending.COLUMNS)
    assert nextbest.promote(folder / "first", live).promoted
    changed, changing = change_of(seed)
    coming, alerts, gains, steps, sent = [], {}, {}, {}, 0
    for number in range(1, weeks + 1):
        # The weeks pass in one real day, so each week's room is added to that day's cap.
        flags = "--cap", f"{CAPPED}={sent + round(CAP * job.size)}/1d", "--control", "caller"
        flags += "--explore", explore, "--seed", seed * weeks + number
        with changing if number >= change else nullcontext():
            with Server(live, *flags) as server, Crowd(server.port, AT_ONCE) as crowd:
                coming += week(crowd, number, job.size, random)
                crowd.run(report(body) for when, body in coming if when == number)
                served = f'nextbest_actions_total{{action="{CAPPED}"}} '
                sent += int(float(server.ok("/metrics").split(served)[1].split()[0]))
            before = gains[number] = gain(live) if number in (1, change) else gains[number - 1]
            told = any(alerts[n] for n in range(change, number))  # later alerts are not counted
            alerts[number] = [] if told else nextbest.monitor(live).alerts
            result = nextbest.retrain(live, old) if (weeks - number) % every == 0 else None
            if result and result.promoted:
                gains[number] = gain(live)
                steps[number] = gains[number] - before
        said = [result.reason if result else "", *(f"[{each.message}]" for each in alerts[number])]
        print(changed, number, f"{gains[number]:.3f}", *said, file=sys.stderr, flush=True)
    return {
        "gain before the change": gains[change - 1],
        "gain just after": gains[change],
        "gain at the end": gains[weeks],
        "weeks with a false alert": sum(bool(alerts[n]) for n in range(1, change)),
        "week of the alert": next((n for n in alerts if n >= change and alerts[n]), None),
        "week of the last promotion": max(steps, default=None),
        "promotions": len(steps),
        "promotions that were truly worse": sum(step < 0 for step in steps.values()),
    }


def place_loans(server, count, first, random):
    """Send each applicant round the funders that the service picks. Gives how many it picked."""
    people = lending.applicants(count, random)
    rows, eligible = people.to_dicts(), lending.eligible(people)
    accepts = random.random(eligible.shape) < lending.acceptance(people)
    leaves = random.random(eligible.shape) < lending.leaving(people)
    margins = lending.margins(people)

    def follow(client, person):
        open_funders = [f for f, can in zip(lending.FUNDERS, eligible[person], strict=True) if can]
        refused, over = [], False
        while not over:
            features = rows[person] | {"round": len(refused) + 1, "refused": refused}
            decision = client.decide(features, available=open_funders, episode=first + person)
            at = person, lending.FUNDERS.index(decision["action"])
            open_funders.remove(decision["action"])
            refused.append(decision["action"])
            over = bool(accepts[at] or leaves[at] or not open_funders)
            client.reward(decision, float(accepts[at] * margins[at]), terminal=over)
        return len(refused)

    def share(connection):
        client = Client(server.port)
        return sum(follow(client, person) for person in range(connection, count, CONNECTIONS))

    with ThreadPoolExecutor(CONNECTIONS) as pool:
        return sum(pool.map(share, range(CONNECTIONS)))


def served_gains(run, explore):
    """Of the policy, and of the policy with the service's random share."""
    policy = nextbest.load(run)
    return [lending.gain(lending.rule_of(each)) for each in (policy, policy.exploring(explore))]


def plot(rows):
    """Each policy as a step, from the number of decisions that it learned from."""
    right, low = 1.2 * rows[-1][1], min(0, *(row[-1] for row in rows))

    def at(decisions, gain):
        return round(60 + 540 * decisions / right), round(20 + 240 * (1 - gain) / (1 - low))

    def text(x, y, words, anchor="middle", colour="#444"):
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{words}</text>'

    parts = ['<rect width="640" height="320" fill="white"/>']
    for level in (0, 0.25, 0.5, 0.75, 1):
        x, y = at(0, level)
        parts += [f'<path d="M{x} {y}H600" stroke="#ddd"/>', text(x - 8, y + 4, level, "end")]
    lines = ((-2, "#1f5fa8", "the policy"), (-1, "#c26a12", "as served, with exploring"))
    for number, (column, colour, name) in enumerate(lines):
        steps = "".join("H{}V{}".format(*at(row[1], row[column])) for row in rows[1:])
        path = "M{} {}".format(*at(0, rows[0][column])) + steps + "H600"
        parts.append(f'<path d="{path}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts.append(text(590, 165 + 18 * number, name, "end", colour))
    parts += [text(at(row[1], 0)[0], 282, f"{row[1]:,}") for row in rows]
    parts.append(text(330, 306, "decisions in the journal at each retraining"))
    parts.append(f'<g transform="rotate(-90)">{text(-140, 16, "share of the possible gain")}</g>')
    head = 'viewBox="0 0 640 320" width="640" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {head}>', *parts, "</svg>\n"])


def loop(job, folder, explore=0.2):
    """From `init`, retrained after `size` applicants, and twice more after twice as many."""
    random, applicants, decisions = np.random.default_rng(job.seed), 0, 0
    timed("init", "--actions", ",".join(lending.FUNDERS), "--out", folder)
    rows = [(0, 0, *served_gains(folder, 0))]
    with Server(folder, "--explore", explore, "--seed", job.seed) as server:
        for count in (job.size, 2 * job.size, 4 * job.size):
            decisions += place_loans(server, count, applicants, random)
            applicants += count
            old = server.ok("/health")["policy"]
            timed("train", folder / "journal.sqlite", "--out", folder, "--overwrite")
            until(lambda old=old: server.ok("/health")["policy"] != old)
            rows.append((applicants, decisions, *served_gains(folder, explore)))
    cache("lending-loop.svg").write_text(plot(rows))
    return {f"gain after {count:,} applicants": own for count, _, own, _ in rows}


def started(folder):
    """A run that calls half of the customers at random."""
    timed("init", "--actions", "call,none", "--out", folder)
    return folder


def live_shop(folder, seed=0):
    from harness import shop  # which holds parts of the service, and so suits no other commit

    log = shop.simulate(3000, seed)
    nextbest.train(log, folder / "run", learner="trees", seed=seed, **shop.COLUMNS)
    nextbest.promote(folder / "run", folder / "live", force=True)
    return shop, folder / "live"


def kills(job, folder):
    return strain.kill_under_load(started(folder), job.size)


def worker_kills(job, folder):
    """With two workers, promotions, rollbacks and revised rewards."""
    shop, live = live_shop(folder)
    nextbest.train(shop.simulate(300, 1), folder / "other", learner="trees", **shop.COLUMNS)
    decisions, wrong = strain.kill_with_workers(live, folder / "other", job.size)
    return {"decisions": decisions, "lost, doubled or wrongly rewarded": wrong}


def cap(job, folder):
    """The cap is `size`, and the service is killed ten times as it fills."""
    found = strain.capped_under_load(started(folder), {}, "call", cap=job.size, kills=10)
    return {"decisions": found.decisions, "beyond the cap": found.journalled - job.size}


def moved_journal(job, folder, clients=4):
    """The journal is renamed, moved or deleted under load, and the service is then killed."""
    live, draw, acknowledged = started(folder / "live"), random.Random(job.seed), []
    journal = live / "journal.sqlite"

    def ask(port):
        client = Client(port)
        with suppress(OSError, HTTPException):
            while True:
                with suppress(AssertionError):  # a refusal acknowledges nothing
                    acknowledged.append(client.decide()["id"])

    for number in range(job.size):
        with ThreadPoolExecutor(clients) as pool, Server(live) as server:
            enough = len(acknowledged) + 100
            asking = [pool.submit(ask, server.port) for _ in range(clients)]
            until(lambda enough=enough: len(acknowledged) > enough)
            if number % 3 == 2:
                journal.unlink()
            else:
                journal.rename((live, folder)[number % 3] / f"{number}.sqlite")
            time.sleep(draw.choice([0, 0.01, 0.1, 1]))
            server.process.kill()
        for each in asking:
            each.result()
    with Server(live):  # it gives the last journal the commits that the kill left behind
        pass
    stored = []
    for path in folder.rglob("[!.]*.sqlite"):
        with closing(sqlite3.connect(path)) as database:
            stored += [name for (name,) in database.execute("SELECT id FROM decisions")]
    lost, twice = len(set(acknowledged) - set(stored)), len(stored) - len(set(stored))
    return {"decisions": len(acknowledged), "lost": lost, "stored twice": twice}


def probabilities(job, folder, rows=8):
    """How far each action's count lies from its stated probability, in standard deviations."""
    requests, seen = lending_run(folder, name="softmax", temperature=0.5)[:rows], Counter()

    def ask(row):
        _, decision = yield "/decide", requests[row]
        seen[row, decision["action"], decision["probability"]] += 1

    times = job.size // rows
    with Server(folder, "--explore", 0.2) as server, Crowd(server.port, 100) as crowd:
        crowd.run(ask(at % rows) for at in range(times * rows))
    gaps = [(n - times * p) / math.sqrt(times * p * (1 - p)) for (_, _, p), n in seen.items()]
    totals = [sum(chance for at, _, chance in seen if at == row) for row in range(rows)]
    return {
        "each row's probabilities sum to 1": all(math.isclose(each, 1) for each in totals),
        "furthest count": max(map(abs, gaps)),
        "mean square": sum(gap * gap for gap in gaps) / len(gaps),
    }


def fuzz(job, folder):
    """It fails at a 5xx or an undocumented answer. `size` is for each route and phase."""
    lending_run(folder, name="softmax", temperature=0.5)
    with Server(folder, "--explore", 0.2) as server:
        return {"requests": strain.fuzz(server, folder, job.size)}


def monitor(job, folder):
    """A policy serves `size` quiet weeks of 1,000 decisions, and then 500 with each fault."""
    skewed = math.sqrt(math.expm1(0.6**2)) * math.exp(3 + 0.6**2 / 2)  # the deviation of "spend"
    faults = {
        "age": lambda rows: rows.with_columns(pl.col("age") + 5),
        "spend": lambda rows: rows.with_columns(pl.col("spend") + skewed / 2),
        "city": lambda rows: rows.rename({"city": "town"}),
    }
    shop, live = live_shop(folder, job.seed)
    served, found = shop.Shop(live, seed=job.seed), {"quiet weeks with an alert": 0}
    for _ in range(job.size):
        served.week(1000)
        found["quiet weeks with an alert"] += bool(nextbest.monitor(live).alerts)
    for column, fault in faults.items():
        served.week(500, change=fault)
        found[f"named {column}"] = column in [each.column for each in nextbest.monitor(live).alerts]
    return found


CASES = {
    **campaigns.FAULTS,
    "kills": Case(kills, 50),
    "worker-kills": Case(worker_kills, 50),
    "cap": Case(cap, 5000),
    "moved-journal": Case(moved_journal, 12),
    "probabilities": Case(probabilities, 100_000),
    "fuzz": Case(fuzz, 300),
    "monitor": Case(monitor, 10, 2, report=100),
    "loop": Case(loop, 2000),
    "half-year": Case(partial(weeks_of_lending, 26, 13), 1000),
    "quarter": Case(partial(weeks_of_lending, 14, 3), 1000, 3, report=1001),
}

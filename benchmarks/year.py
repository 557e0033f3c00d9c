"""Half a year of lending, run through HTTP with a weekly `monitor` and `retrain`.

A funder is capped, a tenth of the applicants go to the lender's own rule, some rewards come a week
late, and some loans are clawed back a week later still. In week 13 a funder cuts what it pays, or
with every third seed how often it accepts. The commands are called in this process, which saves
their imports. Each week's results go to standard error.

python -m benchmarks.year [--seeds 10] [--first-seed 0] [--applicants 1000] [--explore 0.15]
                          [--learner auto] [--every 1] [--weeks 26] [--change 13]
"""

import argparse
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np

import nextbest
from benchmarks.common import print_table
from benchmarks.service import Crowd, Server
from nextbest.worlds import lending

OLD_LOG = 3000
CUTS = {"atlas": 0.4, "birch": 0.4, "cedar": 0.4, "delta": 0.3}  # one for each seed, in turn
CAPPED, CAP = "delta", 0.3  # applications a week, as a share of the applicants
LATE, CLAWED_BACK = 0.2, 0.05  # shares of rewards; neither changes which policy is best
AT_ONCE = 32  # applicants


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


def half_year(home, seed, options):
    weeks, change, applicants = options.weeks, options.change, options.applicants
    random, live, old = np.random.default_rng([seed, 1]), home / "live", home / "old.parquet"
    rows = lending.simulate(OLD_LOG, seed)
    rows.with_columns(rows["margin"] * (random.random(len(rows)) >= CLAWED_BACK)).write_parquet(old)
    nextbest.train(old, home / "first", learner=options.learner, seed=seed, **lending.COLUMNS)
    assert nextbest.promote(home / "first", live).promoted
    changed, changing = change_of(seed)
    coming, alerts, gains, steps, sent = [], {}, {}, {}, 0
    for number in range(1, weeks + 1):
        # The weeks pass in one real day, so each week's room is added to that day's cap.
        flags = "--cap", f"{CAPPED}={sent + round(CAP * applicants)}/1d", "--control", "caller"
        flags += "--explore", options.explore, "--seed", seed * weeks + number
        with changing if number >= change else nullcontext():
            with Server(live, *flags) as server, Crowd(server.port, AT_ONCE) as crowd:
                coming += week(crowd, number, applicants, random)
                crowd.run(report(body) for when, body in coming if when == number)
                served = f'nextbest_actions_total{{action="{CAPPED}"}} '
                sent += int(float(server.ok("/metrics").split(served)[1].split()[0]))
            before = gains[number] = gain(live) if number in (1, change) else gains[number - 1]
            told = any(alerts[n] for n in range(change, number))  # later alerts are not counted
            alerts[number] = [] if told else nextbest.monitor(live).alerts
            result = nextbest.retrain(live, old) if (weeks - number) % options.every == 0 else None
            if result and result.promoted:
                gains[number] = gain(live)
                steps[number] = gains[number] - before
        said = [result.reason if result else "", *(f"[{each.message}]" for each in alerts[number])]
        print(seed, number, f"{gains[number]:.3f}", *said, file=sys.stderr, flush=True)
    noticed = [n - change + 1 for n in alerts if n >= change and alerts[n]]
    return [
        seed,
        changed,
        f"{gains[change - 1]:.2f}",
        sum(bool(alerts[n]) for n in range(1, change)),
        noticed[0] if noticed else "never",
        f"{gains[change]:.2f}",
        f"{gains[weeks]:.2f}",
        ", ".join(map(str, steps)) or "none",
        sum(step < 0 for step in steps.values()),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--applicants", type=int, default=1000, help="a week")
    parser.add_argument("--explore", type=float, default=0.15)
    parser.add_argument("--learner", default="auto")
    parser.add_argument("--every", type=int, default=1, help="weeks between retrains")
    parser.add_argument("--weeks", type=int, default=26)
    parser.add_argument("--change", type=int, default=13, help="the first week after it")
    options = parser.parse_args()

    def row(seed):
        with tempfile.TemporaryDirectory() as home:
            return half_year(Path(home), seed, options)

    header = ["seed", "change", "gain before", "weeks with a false alert", "weeks to the alert"]
    header += ["gain just after", "gain at the end", "promoted in weeks", "truly worse"]
    print_table(header, map(row, range(options.first_seed, options.first_seed + options.seeds)))


if __name__ == "__main__":
    main()

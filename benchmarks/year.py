"""Half a year of lending, run through HTTP with a weekly `monitor` and `retrain`.

A funder is capped, a tenth of the applicants go to the lender's own rule, some rewards come a week
late, some loans are clawed back a week later still, and in week 13 a funder cuts what it pays.
When `retrain` advises it, its candidate is served as the control until one is promoted.

python -m benchmarks.year [--seeds 10] [--applicants 1000] [--learner auto] [--every 1]
                          [--weeks 26]
"""

import argparse
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import numpy as np

import nextbest
from benchmarks.common import print_table
from benchmarks.service import Client, Server
from nextbest.worlds import lending

WEEKS, OLD_LOG = 26, 3000
CUTS = {"atlas": 0.4, "birch": 0.4, "cedar": 0.4, "delta": 0.3}  # one for each seed, in turn
CAPPED, CAP = "delta", 0.3  # applications a week, as a share of the applicants
LATE, CLAWED_BACK = 0.2, 0.05  # shares of rewards; neither changes which policy is best
CONNECTIONS = 4


def week(server, number, count, random):
    """Sends applicants round the funders. Gives the rewards, each with the week it comes in."""
    people = lending.applicants(count, random)
    rows, eligible = people.to_dicts(), lending.eligible(people)
    accepts = random.random(eligible.shape) < lending.acceptance(people)
    leaves = random.random(eligible.shape) < lending.leaving(people)
    margins, (late, clawed) = lending.margins(people), random.random((2, count))

    def follow(client, person):
        funders = [f for f, can in zip(lending.FUNDERS, eligible[person], strict=True) if can]
        refused, over, episode = [], False, f"{number}-{person}"
        due = number + int(late[person] < LATE)
        while not over:
            request = {
                "id": f"{episode}-{len(refused)}",
                "features": rows[person] | {"round": len(refused) + 1, "refused": refused},
                "available": funders,
                "episode": episode,
                "control": funders[-1],  # the surest
            }
            status, decision = client.send("/decide", request)
            if status != 200:  # only the capped funder was left
                assert funders == [CAPPED], decision
                return
            at = person, lending.FUNDERS.index(decision["action"])
            funders.remove(decision["action"])
            refused.append(decision["action"])
            over = bool(accepts[at] or leaves[at] or not funders)
            earned = float(accepts[at] * margins[at])
            yield due, {"id": decision["id"], "reward": earned, "terminal": over}
        if earned and clawed[person] < CLAWED_BACK:
            back = {"id": decision["id"], "reward": -earned, "mode": "add", "event": "default"}
            yield due + 1, back | {"metrics": {"defaulted": 1}}

    return in_parallel(server, lambda client, person: list(follow(client, person)), range(count))


def in_parallel(server, work, items):
    def share(start):
        client = Client(server.port)
        return [each for item in items[start::CONNECTIONS] for each in work(client, item)]

    with ThreadPoolExecutor(CONNECTIONS) as pool:
        return [each for found in pool.map(share, range(CONNECTIONS)) for each in found]


def gain(live):
    return lending.gain(lending.rule_of(nextbest.load(live)))


def half_year(home, seed, applicants, learner, every, weeks):
    change = weeks // 2
    random, live, old = np.random.default_rng([seed, 1]), home / "live", home / "old.parquet"
    lending.simulate(OLD_LOG, seed).write_parquet(old)
    nextbest.train(old, home / "first", learner=learner, seed=seed, **lending.COLUMNS)
    nextbest.promote(home / "first", live, force=True)
    funder = list(CUTS)[seed % len(CUTS)]
    cut = lending.MARGINS * [CUTS[funder] if each == funder else 1 for each in lending.FUNDERS]
    coming, alerts, gains, steps, sent = [], {}, {}, [], Counter()
    on_trial = False
    for number in range(1, weeks + 1):
        # The weeks pass in one real day, so each week's room is added to that day's cap.
        cap = f"{CAPPED}={sent[CAPPED] + round(CAP * applicants)}/1d"
        control = (live / "candidate", "--share", 0.3) if on_trial else ("caller",)
        flags = "--explore", 0.15, "--control", *control, "--seed", seed * weeks + number
        with patch.object(lending, "MARGINS", cut if number >= change else lending.MARGINS):
            with Server(live, *flags, "--cap", cap) as server:
                coming += week(server, number, applicants, random)
                due = [body for when, body in coming if when == number]
                in_parallel(server, lambda client, body: [client.ok("/reward", body)], due)
                served = f'nextbest_actions_total{{action="{CAPPED}"}} '
                sent[CAPPED] += int(float(server.ok("/metrics").split(served)[1].split()[0]))
            before = gain(live) if number in (1, change) else gains[number - 1]
            alerts[number] = nextbest.monitor(live).alerts
            result = nextbest.retrain(live, old) if (weeks - number) % every == 0 else None
            promoted = bool(result and result.promoted)
            on_trial = not promoted and (on_trial or bool(result and "--control" in result.reason))
            gains[number] = gain(live) if promoted else before
        steps += [gains[number] - before] * promoted
        said = " ".join(f"[{each.message}]" for each in alerts[number])
        print(
            seed,
            number,
            f"{gains[number]:.3f}",
            result.reason if result else "",
            said,
            file=sys.stderr,
        )
    noticed = [n - change + 1 for n in alerts if n >= change and alerts[n]]
    return [
        seed,
        funder,
        f"{gains[change - 1]:.2f}",
        sum(bool(alerts[n]) for n in range(1, change)),
        noticed[0] if noticed else "never",
        f"{gains[change]:.2f}",
        f"{gains[weeks]:.2f}",
        len(steps),
        sum(step < 0 for step in steps),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--applicants", type=int, default=1000, help="a week")
    parser.add_argument("--learner", default="auto")
    parser.add_argument("--every", type=int, default=1, help="weeks between retrains")
    parser.add_argument("--weeks", type=int, default=WEEKS, help="the change comes half way")
    options = parser.parse_args()

    def row(seed):
        with tempfile.TemporaryDirectory() as home:
            sizes = options.applicants, options.learner, options.every, options.weeks
            return half_year(Path(home), seed, *sizes)

    header = ["seed", "funder that changed", "gain before", "weeks with a false alert"]
    header += ["weeks to the alert", "gain just after", "gain at the end", "promotions", "worse"]
    print_table(header, map(row, range(options.first_seed, options.first_seed + options.seeds)))


if __name__ == "__main__":
    main()

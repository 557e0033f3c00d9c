"""The lending world through HTTP alone: start at random, and retrain on the journal a few times.

python -m benchmarks.serving_loop [--applicants 2000,4000,8000] [--plot docs/lending-loop.svg]
"""

import argparse
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import nextbest
from benchmarks.common import print_table
from benchmarks.service import Client, Server, until
from nextbest.worlds import lending

CONNECTIONS = 16


def command(*arguments):
    subprocess.run([sys.executable, "-m", "nextbest", *map(str, arguments)], check=True, stdout=2)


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


def gains(run, explore):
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--applicants", default="2000,4000,8000", help="before each retraining")
    parser.add_argument("--explore", type=float, default=0.2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    random, applicants, decisions = np.random.default_rng(options.seed), 0, 0
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch)
        command("init", "--actions", ",".join(lending.FUNDERS), "--out", run)
        rows = [(0, 0, "random", *gains(run, 0))]
        with Server(run, "--explore", options.explore, "--seed", options.seed) as server:
            for count in map(int, options.applicants.split(",")):
                decisions += place_loans(server, count, applicants, random)
                applicants += count
                old = server.ok("/health")["policy"]
                command("train", run / "journal.sqlite", "--out", run, "--overwrite")
                until(lambda old=old: server.ok("/health")["policy"] != old)
                learner = nextbest.load(run).manifest.learner
                rows.append((applicants, decisions, learner, *gains(run, options.explore)))
    header = ["applicants", "decisions", "learner", "gain", f"with --explore {options.explore}"]
    shown = [(f"{a:,}", f"{d:,}", name, f"{x:.3f}", f"{y:.3f}") for a, d, name, x, y in rows]
    print_table(header, shown)
    if options.plot:
        options.plot.write_text(plot(rows))


if __name__ == "__main__":
    main()

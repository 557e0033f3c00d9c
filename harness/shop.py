"""A shop with a known best offer, and a service for it that runs in this process, without HTTP."""

import asyncio
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from nextbest.journal.caps import Caps
from nextbest.journal.journal import Journal
from nextbest.journal.records import Outcome, Question
from nextbest.operations.deployment import Deployment
from nextbest.serving.decider import Decider

OFFERS = ("call", "email", "none")
COLUMNS = {"action": "offer", "reward": "paid", "propensity": 1 / 3}


def customers(count, random):
    return pl.DataFrame(
        {
            "member": random.random(count) < 0.5,
            "spend": random.lognormal(3, 0.6, count).round(2),
            "age": random.normal(40, 10, count).round(),
            "city": random.choice(["Porto", "Faro", "Braga"], count, p=[0.5, 0.3, 0.2]),
        }
    )


def worth(customer, offer):
    """Members answer e-mail, and others a call: the best policy earns 2, and a random one 1."""
    return 1.0 if offer == "none" else 2.0 * ((offer == "email") == customer["member"])


def simulate(count, seed=0, worth=worth):
    random = np.random.default_rng(seed)
    rows = customers(count, random).with_columns(offer=random.choice(OFFERS, count))
    means = np.array([worth(row, row["offer"]) for row in rows.to_dicts()])
    return rows.with_columns(paid=means + random.normal(size=count))


@dataclass
class Shop:
    live: Path
    explore: float = 0.2
    control: Path | str | None = None
    share: float = 0.1
    seed: int = 0
    caps: Sequence[str] = ()
    evenly: bool = False

    def __post_init__(self):
        self.random = np.random.default_rng(self.seed)

    def serve(self, work):
        """Runs `work(decider)`, with the policy that the folder holds now."""

        async def run():
            seed, share = int(self.random.integers(2**31)), self.share if self.control else None
            deployment = Deployment(
                self.live, self.explore, self.control, share, seed=seed, evenly=self.evenly
            )
            path = self.live / "journal.sqlite"
            with closing(Journal(path, Caps(self.caps), patience=0)) as journal:
                return await work(Decider(deployment, journal))

        return asyncio.run(run())

    def decide(self, requests):
        questions = [Question(**request) for request in requests]
        return self.serve(lambda d: asyncio.gather(*map(d.answer, questions)))

    def reward(self, outcomes):
        sent = [Outcome(**outcome) for outcome in outcomes]
        return self.serve(lambda d: asyncio.gather(*map(d.reward, sent)))

    def week(self, count, worth=worth, change=lambda rows: rows, **fields):
        """So many customers come, and pay. `change` alters what is sent about them."""
        rows = customers(count, self.random)
        answers = self.decide({"features": row, **fields} for row in change(rows).to_dicts())
        noise = self.random.normal(size=count).tolist()
        self.reward(
            {"id": answer["id"], "reward": worth(row, answer["action"]) + luck}
            for row, answer, luck in zip(rows.to_dicts(), answers, noise, strict=True)
        )
        return answers

import numpy as np
import polars as pl
import pytest

from tests.servers import pooled  # noqa: F401 (a fixture)


@pytest.fixture(scope="session")
def mailing():
    """A mail is worth 1 where x is above 0, and costs 1 elsewhere."""
    random = np.random.default_rng(0)
    x, mailed = random.normal(size=400).round(3), random.random(400) < 0.5
    return pl.DataFrame(
        {
            "n": range(400),
            "x": x,
            "city": random.choice(["Évora", "Faro", "O'Porto"], 400),
            "a": np.where(mailed, "mail", "none"),
            "r": (mailed * np.sign(x) + random.normal(size=400)).round(2),
        }
    )

import polars as pl

from nextbest import evaluate, read_log

ROLES = {"action": "a", "reward": "r", "propensity": 0.5, "ignore": "n"}


def assert_same_log(source, rows, verdict=False, **flags):
    """The source reads as these rows do."""
    found, expected = read_log(source, **ROLES, **flags), read_log(rows, **ROLES)
    assert (found.features, found.actions) == (expected.features, expected.actions)
    assert pl.concat(found.parts).equals(pl.concat(expected.parts))
    if verdict:
        verdicts = [evaluate(log, always="mail").to_dict() for log in (found, expected)]
        assert verdicts[0] == verdicts[1]
        assert verdicts[0]["lift"]["low"] is not None

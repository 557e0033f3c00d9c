from tests.promises.surface import current, recorded


def test_nothing_that_was_public_is_gone():
    assert not sorted(recorded() - current())


def test_nothing_becomes_public_by_accident():
    """It is kept for good. If that is meant, run `python -m tests.promises.surface`."""
    assert not sorted(current() - recorded())

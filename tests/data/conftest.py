import pytest

from nextbest import read_log


@pytest.fixture
def read(tmp_path):
    """Read CSV text, whose action is `a` and whose reward is `r` unless told otherwise."""

    def read_text(text, name="log.csv", **columns):
        content = text if isinstance(text, bytes) else text.encode()
        (tmp_path / name).write_bytes(content)
        return read_log(tmp_path / name, **{"action": "a", "reward": "r", **columns})

    return read_text

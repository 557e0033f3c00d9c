import re
from pathlib import Path

import nextbest


def test_the_command_and_the_package_give_one_version(command):
    assert command("--version").stdout == f"nextbest {nextbest.__version__}\n"
    assert nextbest.__version__[0].isdigit()


def test_the_architecture_names_files_that_exist():
    source = Path(nextbest.__file__).parent
    page = (Path(__file__).parents[2] / "docs" / "contributing" / "architecture.md").read_text()
    named = set(re.findall(r"`((?!tests/)\w+/[\w/]+\.py)`", page))
    assert len(named) > 20
    assert [name for name in named if not (source / name).exists()] == []

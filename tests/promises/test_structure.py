import ast
from collections import Counter
from pathlib import Path

import nextbest


def test_no_two_classes_share_a_name():
    modules = (ast.parse(path.read_text()) for path in Path(nextbest.__file__).parent.rglob("*.py"))
    names = Counter(x.name for module in modules for x in module.body if type(x) is ast.ClassDef)
    assert [name for name, count in names.items() if count > 1] == []


def test_the_command_and_the_package_give_one_version(command):
    assert command("--version").stdout == f"nextbest {nextbest.__version__}\n"
    assert nextbest.__version__[0].isdigit()

"""Each public function and class documents its parameters, and its example runs."""

import doctest
import inspect
import re
import shutil
from contextlib import chdir
from pathlib import Path

import pytest

import nextbest
from harness.shop import Shop
from nextbest import lspi
from tests.promises.surface import ONLY, RESULTS

PUBLIC = [(module, name) for module in (nextbest, lspi) for name in module.__all__]


def run_examples(thing, names):
    """Gives the names that they defined."""
    test = doctest.DocTestParser().get_doctest(thing.__doc__, names, thing.__name__, None, 0)
    failed, tried = doctest.DocTestRunner().run(test, clear_globs=False)
    assert (failed, tried > 0) == (0, True)
    return test.globs


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """The folder and the names that the modules' own examples leave."""
    with chdir(folder := tmp_path_factory.mktemp("examples")):
        names = run_examples(nextbest, {}) | run_examples(lspi, {})
        Shop(shutil.copytree("run", Path("served"))).week(3)
    return folder, names


@pytest.mark.parametrize(("module", "name"), PUBLIC, ids=[name for _, name in PUBLIC])
def test_its_example_runs(start, module, name, tmp_path):
    folder, names = start
    with chdir(shutil.copytree(folder, tmp_path / "copy")):
        run_examples(getattr(module, name), names)


def callables():
    for thing in (getattr(module, name) for module, name in PUBLIC):
        if thing.__name__ not in {*RESULTS, *ONLY} or "__init__" in ONLY.get(thing.__name__, ()):
            yield thing
    methods = {nextbest.Policy: ONLY["Policy"], nextbest.Run: ["save", "tables"]}
    methods |= {nextbest.Evaluation: ["scores", "tables"], nextbest.Log: ["tables"]}
    for kind, names in methods.items():
        yield from filter(inspect.isfunction, (getattr(kind, name) for name in names))


@pytest.mark.parametrize("thing", list(callables()), ids=lambda thing: thing.__qualname__)
def test_its_parameters_are_those_that_it_documents(thing):
    listed = inspect.getdoc(thing).partition("Args:\n")[2].partition("\n\n")[0]
    documented = re.findall(r"^    \**(\w+): ", listed, re.MULTILINE)
    assert documented == [name for name in inspect.signature(thing).parameters if name != "self"]

import doctest
from importlib import import_module

import pytest

from evograft import scoring


@pytest.mark.parametrize("name", ["core.artifact", "dataloader.columns"])
def test_the_examples_in_docstrings_hold(name):
    failed, attempted = doctest.testmod(import_module(f"evograft.{name}"))
    assert attempted and not failed


@pytest.mark.parametrize("function", [scoring.scorer, scoring.infer_scorer])
def test_the_scorers_examples_hold(function):
    [example] = doctest.DocTestFinder().find(function)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed

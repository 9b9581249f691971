"""Every public name says what it takes and returns, and shows an example that runs."""

import doctest
import inspect
import re
from functools import reduce

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest

import ardist
from tests.manual.programs import ROOT, can_run

# The reference says that its examples take these imports for granted.
IMPORTS = {"ardist": ardist, "jax": jax, "jnp": jnp, "np": np, "pd": pd}
IMPORTS |= {"numpyro": numpyro, "dist": dist}
MODULES = ["datasets", "features", "filters", "heads", "networks", "orderings", "plots"]
MODULES += ["transforms"]
ENTRY = re.compile(r"::: ardist\.(\S+)\n(?:.*\n){0,2}? +members: \[(.*)\]")


def documented_names():
    """The names in each `__all__`, and the members that the reference lists."""
    yield from sorted(set(ardist.__all__) - set(MODULES))
    for module in MODULES:
        yield from (f"{module}.{name}" for name in getattr(ardist, module).__all__)
    for page in (ROOT / "docs").rglob("*.md"):
        for owner, members in ENTRY.findall(page.read_text()):
            # An interface has one example, of a whole part.
            if "Abstract" not in owner and "_" not in owner:
                yield from (f"{owner}.{member}" for member in members.split(", "))


def public_object(name):
    return reduce(getattr, name.split("."), ardist)


def section(docstring, title):
    match = re.search(rf"^{title}:\n((?:(?: +.*)?\n)*)", docstring + "\n", re.MULTILINE)
    return match[1] if match else ""


NAMES = list(documented_names())
CALLABLES = [name for name in NAMES if callable(public_object(name))]


@pytest.mark.parametrize("name", CALLABLES)
def test_a_docstring_has_its_arguments_its_result_and_an_example(name):
    documented = public_object(name)
    docstring = inspect.getdoc(documented)
    arguments = [a for a in inspect.signature(documented).parameters if a != "self"]
    listed = section(docstring, "Args") + section(docstring, "Attributes")
    assert [a for a in arguments if not re.search(rf"^    \**{a}:", listed, re.MULTILINE)] == []
    if inspect.isfunction(documented) and documented.__annotations__["return"] != "None":
        assert section(docstring, "Returns")
    assert ">>> " in section(docstring, "Examples")


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.filterwarnings("ignore:Error (reading|writing) persistent compilation cache")
@pytest.mark.parametrize("name", NAMES)
def test_the_example_of_a_docstring_gives_its_output(name, tmp_path, monkeypatch):
    docstring = inspect.getdoc(public_object(name)) or ""
    if not can_run(docstring):
        pytest.skip("The example needs a newer ArviZ.")
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(docstring, dict(IMPORTS), name, None, None)
    runner = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS)
    failures, _ = runner.run(example)
    plt.close("all")
    assert failures == 0

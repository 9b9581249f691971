"""The checks on the examples and the pages can fail."""

import numpy as np
import pytest

from tests.catalog import ar1
from tests.manual import strict
from tests.manual.convergence import Chains, Training, Variational

NOISE = np.random.default_rng(0).normal(size=(2, 1000))
NONE_DIVERGED = np.zeros(2000, bool)


def test_fits_that_have_converged_pass():
    settled = {"train": [], "validation": [9, 6, 5, *[5.1] * 20]}
    for fit in (
        Chains({"x": NOISE}, NONE_DIVERGED),
        Variational(NOISE[0]),
        Training(ar1(0), settled),
    ):
        assert list(fit.problems()) == []


UNFINISHED = {
    "'apart' has R-hat 1.1": Chains({"apart": NOISE + np.c_[0:2]}, NONE_DIVERGED),
    "'stuck' has R-hat nan": Chains({"x": NOISE, "stuck": 0 * NOISE}, NONE_DIVERGED),
    "'slow' has R-hat 1.0": Chains({"slow": NOISE[:, :35].repeat(30, 1)}, NONE_DIVERGED),
    "20 of 2000 transitions diverged": Chains({"x": NOISE}, np.arange(2000) < 20),
    "The ELBO rose": Variational(NOISE[0] - np.arange(1000) / 100),
}


@pytest.mark.parametrize("message", UNFINISHED)
def test_a_fit_that_has_not_converged_is_named(message):
    (problem,) = UNFINISHED[message].problems()
    assert problem.startswith(message)


PREAMBLE = """
import jax, numpy as np, optax, ardist
from tests.catalog import ar1
key, y = jax.random.key(0), np.sin(np.arange(4))
"""
PROGRAMS = {
    "too small to hold": "ardist.fit(key, ar1(0.0, 1), y[:1], validation=0.5)",
    "The loss fell": "ardist.fit(key, ar1(0.0), y, optimizer=optax.sgd(0.1), max_epochs=2)",
    "Give page.md a function": "ardist.fit(key, ar1(0.0), y)",
}


@pytest.mark.slow
@pytest.mark.parametrize("message", PROGRAMS)
def test_a_page_fails_if_it_warns_or_stops_early_or_has_no_reference(message, tmp_path):
    (page := tmp_path / "page.md").write_text(f"```python\n{PREAMBLE}{PROGRAMS[message]}\n```")
    with pytest.raises((UserWarning, AssertionError), match=message):
        strict.check(page)

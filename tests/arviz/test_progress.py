"""`to_arviz` works through the draws in batches, and shows a bar if that takes long."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import ardist
from ardist._numpyro.model_arguments import Arguments
from ardist._posterior.posterior import Posterior
from tests.catalog import Y, ar1

PHI = np.linspace(-0.9, 0.9, 106, dtype=np.float32).reshape(2, 53)  # 35 batches of 3, and one more


def model():
    numpyro.sample("y", ar1(numpyro.sample("phi", dist.Normal()), 3, prefix=Y[:1]), obs=Y[1:])


def convert(**options):
    posterior = Posterior(model, Arguments((), {}), {"phi": PHI}, PHI.shape)
    return ardist.to_arviz(posterior, horizon=1, **options)


def test_each_draw_has_its_own_terms_and_its_own_noise():
    fit = convert()
    expected = stats.norm.logpdf(Y[1:], PHI[..., None] * Y[:-1])
    assert_allclose(fit["log_likelihood"]["y"], expected, rtol=1e-5)
    noise = fit["predictions"]["y"].values[..., 0] - PHI * Y[-1]
    assert len(np.unique(noise.round(5))) == PHI.size


@pytest.mark.parametrize(
    ("quiet_seconds", "progress", "is_shown"),
    [(0, True, True), (0, False, False), (1e6, True, False)],
)
def test_a_bar_shows_only_for_a_long_wait(quiet_seconds, progress, is_shown, monkeypatch, capsys):
    monkeypatch.setattr("ardist._posterior.batches.QUIET_SECONDS", quiet_seconds)
    convert(progress=progress)
    shown = capsys.readouterr().err
    assert bool(shown) == is_shown
    assert all(text in shown for text in ("forecasts", "terms", "106/106")) == is_shown

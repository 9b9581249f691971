"""The group `log_prior`, and terms that no parameter touches."""

import arviz as az
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import ardist
from ardist import AutoregressiveDistribution, heads, networks
from tests.catalog import ar1
from tests.conjugate import at_point, exact

Y = np.random.default_rng(0).normal(size=(2, 30))


def autoregression():
    """No parameter touches the first step of either series."""
    with numpyro.plate("shop", 2):
        numpyro.sample("y", ar1(numpyro.sample("coef", dist.Normal(0, 0.5)), 30), obs=Y)


def shifted():
    d = AutoregressiveDistribution(
        networks.AR([], numpyro.sample("mean", dist.Normal())), heads.Gaussian(1.0), 30
    )
    with numpyro.plate("shop", 2):
        numpyro.sample("y", d, obs=Y)


def white_noise():
    numpyro.sample("unused", dist.Normal())
    with numpyro.plate("shop", 2):
        numpyro.sample("y", ar1(0.0, 30), obs=Y)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_term_that_no_parameter_touches_is_kept_and_has_its_own_elpd():
    models = autoregression, shifted, white_noise
    fits = {model.__name__: ardist.to_arviz(exact(model, draws=1000)) for model in models}
    elpds = {}
    for name, fit in fits.items():
        loo = az.loo(fit, pointwise=True)
        elpds[name] = np.asarray(loo.elpd_i if hasattr(loo, "elpd_i") else loo.loo_i)
        assert elpds[name].shape == Y.shape and (loo.pareto_k < 0.5).all()
    assert_allclose(elpds["autoregression"][:, 0], stats.norm.logpdf(Y[:, 0]), rtol=1e-6)
    assert_allclose(elpds["white_noise"], stats.norm.logpdf(Y), rtol=1e-6)
    assert list(az.compare(fits).index) == sorted(elpds, key=lambda name: -elpds[name].sum())


def test_the_log_prior_has_each_latent_site_with_its_dims_and_no_gaps():
    def model():
        scale = numpyro.sample("scale", dist.HalfNormal())
        with numpyro.plate("shop", 2):
            coef = numpyro.deterministic("half", numpyro.sample("coef", dist.Normal(0, scale)) / 2)
            level = numpyro.sample("level", ar1(0.5, 3))
            d = ar1(coef, 30, prefix=level[:, -1:])
            ardist.observe("y", d, np.where(np.arange(30) == 4, np.nan, Y))

    fit = ardist.to_arviz(at_point(model))
    draws, log_prior = fit["posterior"], fit["log_prior"]
    assert set(log_prior.data_vars) == {"scale", "coef", "level"}
    assert log_prior["coef"].dims == log_prior["level"].dims == ("chain", "draw", "shop")
    assert_allclose(log_prior["scale"], stats.halfnorm.logpdf(draws["scale"]), rtol=1e-5)
    expected = stats.norm.logpdf(draws["coef"], 0, draws["scale"].values[..., None])
    assert_allclose(log_prior["coef"], expected, rtol=1e-4)
    level = draws["level"].values
    means = 0.5 * jnp.pad(level, [(0, 0)] * 3 + [(1, 0)])[..., :-1]
    assert_allclose(log_prior["level"], stats.norm.logpdf(level, means).sum(-1), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(az, "psense_summary"), reason="It needs ArviZ 1.")
def test_arviz_tells_a_prior_that_fights_the_data_from_one_that_does_not():
    def model(sd):
        network = networks.AR([], numpyro.sample("mean", dist.Normal(0, sd)))
        numpyro.sample(
            "y", AutoregressiveDistribution(network, heads.Gaussian(1.0), 30), obs=Y[0] + 3
        )

    wide, tight = (az.psense_summary(ardist.to_arviz(exact(model, sd))) for sd in (30.0, 0.2))
    assert wide.loc["mean", "prior"] < 0.02 and tight.loc["mean", "prior"] > 0.5

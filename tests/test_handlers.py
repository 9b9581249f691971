import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.infer import SVI, Predictive, Trace_ELBO
from numpyro.infer.autoguide import AutoDelta
from numpyro.infer.util import log_density

import ardist
from ardist import AutoregressiveDistribution, heads, networks
from tests.catalog import ar1, build, nuts


def regression(y):
    slope = numpyro.sample("slope", dist.Normal(0, 10))
    network = networks.AR([0.5], covariate_coef=slope)
    d = AutoregressiveDistribution(network, heads.Gaussian(0.01), 2, covariates=[[1], [0]])
    numpyro.sample("y", d, obs=y)


@pytest.mark.parametrize("covariates", [[[1], [-1]], {"y": [[1], [-1]]}])
def test_a_forecast_after_svi_reads_the_future_covariates(covariates, key):
    y, guide = np.array([2.0, 1]), AutoDelta(regression)
    svi = SVI(regression, guide, numpyro.optim.Adam(0.1), Trace_ELBO())
    params = svi.run(key, 300, y, progress_bar=False).params
    model = ardist.forecast(regression, 2, covariates=covariates)
    draws = Predictive(model, guide=guide, params=params, num_samples=100)(key, y)
    assert_allclose(draws["y_forecast"].mean(0), [2.5, -0.75], atol=0.01)


@pytest.mark.parametrize(
    ("y", "covariates", "message"),
    [
        (None, None, "nothing to continue"),
        (np.ones(2), None, r"`covariates` must end in shape \(2, 1\)"),
        (np.ones(2), {"z": np.ones((2, 1))}, r"names \['z'\]"),
    ],
)
def test_a_forecast_that_lacks_something_says_so(y, covariates, message):
    with pytest.raises(ValueError, match=message):
        handlers.seed(ardist.forecast(regression, 2, covariates=covariates), 0)(y)


def non_centred(d):
    return handlers.reparam(lambda: numpyro.sample("h", d), {"h": ardist.InnovationReparam()})


def test_innovations_give_the_path():
    d = ar1(0.8, 3).replace(head=heads.Gaussian(0.1))
    _, trace = log_density(non_centred(d), (), {}, {"h_base": jnp.array([1.0, -1, 2])})
    assert_allclose(trace["h"]["value"], [0.1, -0.02, 0.184], rtol=1e-5)
    assert_allclose(d.log_prob(trace["h"]["value"]), 1.1509397, rtol=1e-5)


@pytest.mark.parametrize(
    ("network", "head"),
    [
        ("GARCH", "StudentT(df)"),
        ("module", "MultivariateGaussian"),
        ("StationaryAR", "Gaussian"),
        ("module", "lambda vector"),
    ],
)
def test_non_centring_is_a_change_of_variables(network, head, key):
    d = build(network, head, 3, before=1, order=[2, 0, 1])
    base = jax.random.normal(key, d.event_shape)

    def path(base):
        total, trace = log_density(non_centred(d), (), {}, {"h_base": base})
        return trace["h"]["value"], (total, d.log_prob(trace["h"]["value"]))

    jacobian, (total, log_prob) = jax.jit(jax.jacfwd(path, has_aux=True))(base)
    log_det = np.linalg.slogdet(jacobian.reshape(base.size, -1))[1]
    assert_allclose(total - log_det, log_prob, rtol=1e-5)


def test_a_non_centred_panel_under_nuts():
    def model():
        with numpyro.plate("series", 2):
            numpyro.sample("h", ar1(np.array([0.0, 0.8]), 4))

    mcmc = nuts(handlers.reparam(model, {"h": ardist.InnovationReparam()}), draws=3000)
    variances = mcmc.get_samples()["h"].var(0)
    assert_allclose(variances, [[1, 1, 1, 1], [1, 1.64, 2.0496, 2.311744]], rtol=0.15)


@pytest.mark.parametrize(("head", "message"), [("StudentT", "`df`"), ("Poisson", "location-scale")])
def test_other_heads_cannot_be_non_centred(head, message):
    with pytest.raises(NotImplementedError, match=message):
        handlers.seed(non_centred(build("module", head, 3)), 0)()

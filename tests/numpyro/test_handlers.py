import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.distributions.transforms import AffineTransform, ComposeTransform, ExpTransform
from numpyro.infer import SVI, Predictive, Trace_ELBO
from numpyro.infer.autoguide import AutoDelta, AutoNormal
from numpyro.infer.util import log_density

import ardist
from ardist import AutoregressiveDistribution, heads, networks
from tests.catalog import ar1, build, nuts, release_except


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


NON_CENTRED = [
    ("GARCH", "StudentT(df)"),
    ("module", "MultivariateGaussian"),
    ("DCC", "MultivariateStudentT"),
    ("StationaryAR", "Gaussian"),
    ("module", "lambda vector"),
    ("module", "StudentT"),
    ("module", "GaussianMixture"),
    ("module", "Spline"),
    ("module", "Discretized"),
    ("Switching", "real regimes"),
]


@pytest.mark.slow(after=1)
@pytest.mark.parametrize(("network", "head"), release_except(NON_CENTRED[::2], NON_CENTRED))
def test_non_centring_is_a_change_of_variables(network, head, key):
    d = build(network, head, 3, before=1, order=[2, 0, 1])
    base = jax.random.normal(key, d.event_shape)

    def path(base):
        total, trace = log_density(non_centred(d), (), {}, {"h_base": base})
        return trace["h"]["value"], (total, d.log_prob(trace["h"]["value"]))

    jacobian, (total, log_prob) = jax.jit(jax.jacfwd(path, has_aux=True))(base)
    log_det = np.linalg.slogdet(jacobian.reshape(base.size, -1))[1]
    assert_allclose(total - log_det, log_prob, rtol=1e-4)


@pytest.mark.slow
def test_a_non_centred_panel_under_nuts():
    def model():
        with numpyro.plate("series", 2):
            numpyro.sample("h", ar1(np.array([0.0, 0.8]), 4))

    mcmc = nuts(handlers.reparam(model, {"h": ardist.InnovationReparam()}), draws=3000)
    variances = mcmc.get_samples()["h"].var(0)
    assert_allclose(variances, [[1, 1, 1, 1], [1, 1.64, 2.0496, 2.311744]], rtol=0.15)


def test_counts_cannot_be_non_centred():
    with pytest.raises(NotImplementedError, match="needs a continuous head"):
        handlers.seed(non_centred(build("module", "Poisson", 3)), 0)()


@pytest.mark.parametrize("is_outside", [True, False])
def test_a_scope_names_a_forecast_once(is_outside):
    def model():
        numpyro.sample("y", ar1(0.5, 2), obs=np.ones(2))

    if is_outside:
        both = handlers.scope(ardist.forecast(model, 1), "a")
    else:
        both = ardist.forecast(handlers.scope(model, "a"), 1)
    assert list(handlers.trace(handlers.seed(both, 0)).get_trace()) == ["a/y", "a/y_forecast"]


def test_a_non_centred_series_can_be_fixed_from_outside():
    d, path = ar1(0.8, 3), jnp.array([1.0, 2, 3])
    scoped = handlers.condition(handlers.scope(non_centred(d), "a"), {"a/h": path})
    for model in (handlers.condition(non_centred(d), {"h": path}), scoped):
        assert_allclose(log_density(model, (), {}, {})[0], d.log_prob(path))
    assert_allclose(handlers.seed(handlers.do(non_centred(d), {"h": path}), 0)(), path)


def test_a_scale_for_each_step_is_refused():
    def model(observe):
        with handlers.scale(scale=np.arange(1.0, 5)):
            observe("y", ar1(numpyro.sample("phi", dist.Normal())), np.ones(4))

    message = r"`handlers.scale` has shape \(4,\) at 'y'.*step_log_probs"
    with pytest.raises(ValueError, match=message):
        handlers.seed(model, 0)(ardist.observe)
    mcmc = nuts(model, lambda name, d, y: numpyro.sample(name, d, obs=y), draws=2)
    with pytest.raises(ValueError, match=message):
        ardist.to_arviz(mcmc)


def test_a_parameter_for_each_step_is_refused_unless_a_plate_declares_its_axis():
    d = ar1(0.0, 50).replace(network=networks.AR([0.0], 0.1 * np.arange(50)))
    with pytest.raises(ValueError, match=r"batch shape \(50,\).*`covariates=`"):
        ardist.observe("y", d, np.zeros(50))
    with numpyro.plate("models", 50):
        assert ardist.observe("y", d, np.zeros(50)).shape == (50,)
    assert ardist.observe("y", d, np.zeros((50, 50))).shape == (50, 50)


def test_a_non_centred_series_that_overflows_raises_except_in_the_search_for_a_start():
    model = non_centred(ar1(3.0, 200))
    with pytest.raises(ValueError, match="overflows"):
        handlers.seed(model, 0)()
    assert np.isinf(handlers.substitute(model, {"h_base": jnp.ones(200)})()[-1])


def shifted(tool=lambda d: d):
    shift = numpyro.sample("shift", dist.Normal(0, 5))
    transform = ComposeTransform([ExpTransform(), AffineTransform(shift, 1.0)])
    numpyro.sample("h", tool(ar1(0.0, 2, transform=transform)))
    numpyro.sample("y", ar1(numpyro.sample("phi", dist.Normal()), 2, prefix=[1.0]), obs=np.ones(2))


@pytest.mark.slow
@pytest.mark.parametrize("tool", [lambda d: d, lambda d: d.expand(2).to_event(1)])
def test_a_latent_series_follows_its_latent_bounds(tool):
    draws = nuts(shifted, tool, draws=2000).get_samples()
    logs = np.log(draws["h"].reshape(2000, -1) - draws["shift"][:, None])
    assert_allclose([draws["shift"].std() / 5, logs.mean(), logs.std()], [1, 0, 1], atol=0.08)


@pytest.mark.slow
def test_latent_bounds_that_numpyro_does_not_follow_are_refused(key):
    with pytest.raises(ValueError, match=r"bounds of \['h'\] are latent, but NUTS"):
        ardist.to_arviz(nuts(shifted, lambda d: d.mask([True]).to_event(1), draws=2))
    svi = SVI(shifted, AutoNormal(shifted), numpyro.optim.Adam(0.01), Trace_ELBO())
    with pytest.raises(NotImplementedError, match=r"bounds of \['h'\] depend.*AutoNormal"):
        ardist.to_arviz(svi, svi_result=svi.run(key, 1, progress_bar=False))

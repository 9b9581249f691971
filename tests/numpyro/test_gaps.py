import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import handlers
from numpyro.infer import Predictive, init_to_median
from numpyro.infer.util import initialize_model, potential_energy
from scipy import stats
from statsmodels.tsa.api import ARIMA

import ardist
from ardist import AutoregressiveDistribution, heads, networks
from tests.catalog import ar1, nuts

NAN = np.nan


def gaps_of(d, y):
    return nuts(lambda: ardist.observe("y", d, y), draws=3000).get_samples()["y_missing"]


@pytest.mark.slow
def test_gaps_far_from_zero_agree_with_the_kalman_smoother(key):
    d = AutoregressiveDistribution(networks.StationaryAR([0.8], 2.0, 5000.0), heads.Gaussian(), 20)
    y = np.array(d.sample(key), float)
    y[gaps := [0, 6, 7, 8, 19]] = NAN
    smoothed = ARIMA(y, order=(1, 0, 0)).smooth([5000, 0.8, 4])
    draws = np.asarray(gaps_of(d, y), float)
    assert_allclose(draws.mean(0), 5000 + smoothed.smoothed_state[0, gaps], atol=0.2)
    assert_allclose(draws.var(0), smoothed.smoothed_state_cov[0, 0, gaps], rtol=0.12)


@pytest.mark.slow
def test_a_positive_gap_has_the_right_jacobian():
    network = networks.Transformed(networks.AR([0.8]), jnp.log)
    d = AutoregressiveDistribution(network, lambda loc: dist.LogNormal(loc, 1.0), 3)
    logs = np.log(gaps_of(d, np.exp([1, NAN, 2])))
    assert_allclose([logs.mean(), logs.var()], [1.4634146, 0.6097561], atol=0.08)


@pytest.mark.slow
def test_a_partly_missing_vector_step_uses_its_other_components():
    head = heads.MultivariateGaussian(2, [[1, 0], [0.8, 0.6]])
    d = AutoregressiveDistribution(networks.VAR(np.zeros((1, 2, 2))), head, (2, 2))
    draws = gaps_of(d, [[0, 0], [NAN, 2]])
    assert_allclose([draws.mean(), draws.std()], [1.6, 0.6], atol=0.06)


@pytest.mark.slow
def test_a_ragged_panel_with_gaps_goes_through_arviz_and_forecasts(key):
    y = np.array(ar1(0.8, 13).sample(key, (2,)))
    y[0, 4] = y[1, 8:] = NAN

    def model():
        with numpyro.plate("series", 2):
            phi = numpyro.sample("phi", dist.Normal())
            ardist.observe("y", ar1(phi, 12, prefix=y[:, :1], lengths=[12, 8]), y[:, 1:])

    mcmc = nuts(model)
    draws = mcmc.get_samples()
    assert draws["y_missing"].shape == (500, 2)
    data = ardist.to_arviz(mcmc)
    assert_array_equal(data["observed_data"]["y"], y[:, 1:][~np.isnan(y[:, 1:])])
    assert az.loo(data).n_data_points == 18

    future = Predictive(ardist.forecast(model, 2), draws)(key)["y_forecast"]
    ends = np.stack([np.full(500, y[0, -1]), draws["y_missing"][:, 1]], 1)
    errors = future[..., 0] - draws["phi"] * ends
    assert_allclose([errors.mean(0), errors.std(0)], [[0, 0], [1, 1]], atol=0.12)


@pytest.mark.slow
def test_without_draws_of_the_gaps_predictions_impute_them(key):
    model = lambda: ardist.observe("y", ar1(0.8, 3), [1, NAN, 2])  # noqa: E731
    filled = Predictive(model, num_samples=2000)(key)["y"]
    assert_allclose(filled.mean(0), [1, 1.4634146, 2], atol=0.06)


@pytest.mark.slow
@pytest.mark.parametrize(("bound", "sign"), [(0.5, 1), (6, -1)])
def test_predictions_of_a_censored_value_have_its_truncated_distribution(bound, sign, key):
    d = ar1(0.8, 3, transform=dist.transforms.AffineTransform(0, sign))
    bounds = {"upper" if sign > 0 else "lower": [NAN, sign * bound, NAN]}
    model = lambda: ardist.observe("y", d, sign * np.array([1, bound, 2]), **bounds)  # noqa: E731
    draws, sd = sign * Predictive(model, num_samples=1000)(key)["y_missing"], np.sqrt(0.6097561)
    expected = stats.truncnorm((bound - 1.4634146) / sd, np.inf, 1.4634146, sd)
    assert stats.kstest(draws[:, 0], expected.cdf).pvalue > 0.001


@pytest.mark.slow
def test_so_have_those_of_a_censored_count(key):
    d = AutoregressiveDistribution(networks.AR([], np.log(20)), heads.Poisson(), 2)
    model = lambda: ardist.observe("y", d, np.array([4, 45]), lower=4, upper=45)  # noqa: E731
    draws = Predictive(model, num_samples=1000)(key)["y_missing"]
    means = [stats.poisson(20).expect(conditional=True, **ends) for ends in ({"ub": 4}, {"lb": 45})]
    assert_allclose(draws.mean(0), means, atol=0.1)


@pytest.mark.slow
def test_a_gap_that_cannot_be_imputed_is_nan_in_predictions_but_starts_a_chain(key):
    model = lambda: ardist.observe("y", ar1(0.8, 3), [1, NAN, 40])  # noqa: E731
    assert np.isnan(Predictive(model, num_samples=3)(key)["y_missing"]).all()
    start = initialize_model(key, model, init_strategy=init_to_median).param_info
    assert np.isfinite(start.potential_energy)


def test_gaps_that_cannot_be_latent_say_what_to_do():
    with pytest.raises(ValueError, match=r"discrete data\. Fill gaps with `d.impute`"):
        ardist.observe("y", ar1(0.1, 2).replace(head=heads.Poisson()), [1, NAN])
    with pytest.raises(TypeError, match="Keep them NumPy arrays"):
        jax.jit(lambda y: ardist.observe("y", ar1(0.1, 2), y))(np.ones(2))


def test_gaps_in_float32_data_keep_float64_digits(x64):
    model = numpyro.handlers.substitute(ardist.observe, {"y_missing": jnp.array([0.1])})
    assert model("y", ar1(0.8, 2), np.array([1, NAN], np.float32))[1].item() == 0.1


@pytest.mark.parametrize(
    ("tool", "weight"),
    [(lambda: numpyro.plate("series", 2), 1), (lambda: handlers.scale(scale=np.array([3, 2])), 3)],
)
def test_a_plate_or_a_scale_leaves_the_jacobian_of_a_gap_alone(tool, weight):
    d = ar1(0.0, 1, transform=dist.transforms.ExpTransform())

    def model():
        with tool():
            ardist.observe("y", d, np.array([[NAN], [1]]))

    def log_density(z):
        return -potential_energy(model, (), {}, {"y_missing": jnp.array([z])})

    # The gap is exp(z), and its log-normal density has the power `weight`.
    slope = (log_density(1.0) - log_density(-1.0)) / 2
    assert_allclose(slope, 1 - weight, atol=1e-5)

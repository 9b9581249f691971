"""A vector step that is partly missing is conditioned on its observed entries."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.infer import Predictive
from numpyro.infer.util import log_density
from scipy import stats
from statsmodels.datasets import macrodata
from statsmodels.tsa.api import VAR

import ardist
from ardist import AutoregressiveDistribution, filters, heads, networks

NAN = np.nan
TRIL = np.linalg.cholesky([[1, 0.9], [0.9, 1]])
X = np.array([[0, 0], [NAN, 2.0]])


def var(head=None, steps=2, **options):
    head = head or heads.MultivariateGaussian(2, TRIL)
    return AutoregressiveDistribution(
        networks.VAR(np.eye(2)[None] / 2), head, (steps, 2), **options
    )


@pytest.mark.slow(after=1)
@pytest.mark.parametrize("unit", [1, 1e-20, 1e20])
def test_the_missing_entry_has_its_conditional_normal(unit, key):
    result = var(heads.MultivariateGaussian(2, unit * TRIL)).impute(key, unit * X, None, 4000)
    last = np.asarray(result.draws, float)[:, 1] / unit
    assert_allclose([last[:, 0].mean(), last[:, 0].var()], [1.8, 0.19], atol=0.025)
    assert_array_equal(result.draws[:, 1, 1], np.float32(2 * unit))
    expected = stats.multivariate_normal(cov=TRIL @ TRIL.T).logpdf(0) + stats.norm.logpdf(2)
    assert_allclose(result.log_marginal, expected - 3 * np.log(unit), rtol=1e-5)


@pytest.mark.slow
def test_under_a_t_it_is_a_wider_t_with_one_more_degree_of_freedom(key):
    result = var(heads.MultivariateStudentT(2, 3.0, TRIL), 1).impute(key, [[NAN, 5]], None, 4000)
    conditional = stats.t(4, 4.5, np.sqrt(0.19 * (3 + 25) / 4))
    assert stats.kstest(result.draws[:, 0, 0], conditional.cdf).pvalue > 0.01
    assert_allclose(result.log_marginal, stats.t(3).logpdf(5), rtol=1e-5)


@pytest.mark.slow
def test_independent_counts_weigh_the_gaps_before_them(key):
    def network(x):
        return jnp.pad(x[:-1, ::-1], [(1, 0), (0, 0)]) + 1.0

    d = AutoregressiveDistribution(network, lambda rate: dist.Poisson(rate).to_event(1), (2, 2))
    result, first = d.impute(key, [[NAN, 1], [NAN, 4]], None, 8000), np.arange(30)
    joint = stats.poisson.pmf(first, 1) * stats.poisson.pmf(4, first + 1)
    assert_allclose(result.draws.mean(0), [[first @ joint / joint.sum(), 1], [2, 4]], atol=0.06)
    assert_allclose(result.log_marginal, np.log(joint.sum()) - 1, atol=0.03)


@pytest.mark.slow
def test_it_is_the_same_under_jit_under_a_transform_and_in_a_ragged_panel(key):
    d = var(steps=3, transform=dist.transforms.ExpTransform(), lengths=[3, 1])
    x = np.exp(np.vstack([X, [NAN, NAN]]))
    eager = d.impute(key, x, None, 2000)
    traced = jax.jit(lambda x: d.impute(key, x, None, 2000))(x)
    assert_allclose(traced.draws, eager.draws, rtol=1e-4)
    assert_allclose(np.log(eager.draws[:, 0]).mean(0), [[0, 0], [1.8, 2], [0.9, 1]], atol=0.07)
    assert_allclose(np.diff(eager.log_marginal), 2 - stats.norm.logpdf(2), rtol=1e-5)


@pytest.mark.slow
def test_predictions_and_their_forecasts_condition_on_it(key):
    model = lambda: ardist.observe("y", var(), X)  # noqa: E731
    draws = Predictive(ardist.forecast(model, 1), num_samples=1000)(key)
    assert_allclose([draws["y_missing"].mean(), draws["y_missing"].var()], [1.8, 0.19], atol=0.05)
    assert_allclose(draws["y_forecast"].mean(0), [[0.9, 1]], atol=0.1)


def test_a_head_that_cannot_be_conditioned_is_refused_by_name(key):
    d = var(lambda out: dist.Dirichlet(jnp.exp(out)))
    with pytest.raises(NotImplementedError, match="partly missing, but a Dirichlet cannot"):
        d.impute(key, [[0.5, 0.5], [NAN, 0.2]], None, 100)


@pytest.mark.slow
def test_a_conditional_forecast_of_a_var_is_that_of_its_companion_form(key):
    """Inflation and unemployment, if the bill rate climbs from 3% to 6% in three years."""
    y = macrodata.load_pandas().data[["infl", "unemp", "tbilrate"]].to_numpy()[1:-7]
    fit, scenario = VAR(y).fit(2), np.full((12, 3), NAN)
    scenario[:, 2], scenario[0, 1] = np.linspace(3, 6, 12), 5.0
    head = heads.MultivariateGaussian(3, np.linalg.cholesky(fit.sigma_u))
    d = AutoregressiveDistribution(networks.VAR(fit.coefs, fit.intercept), head, (12, 3), prefix=y)
    companion = filters.StateSpace(
        np.vstack([np.hstack(fit.coefs), np.eye(3, 6)]),
        np.eye(3, 6),
        np.pad(fit.sigma_u, (0, 3)),
        state_intercept=np.pad(fit.intercept, (0, 3)),
    )
    exact = AutoregressiveDistribution(companion, event_shape=(12, 3), prefix=y)
    found, expected = (model.impute(key, scenario, None, 20_000) for model in (d, exact))
    sds = np.maximum(expected.draws.std(0), 0.01)
    assert_allclose((found.draws.mean(0) - expected.draws.mean(0)) / sds, 0, atol=0.05)
    assert_allclose((found.draws.std(0) - expected.draws.std(0)) / sds, 0, atol=0.04)
    assert_allclose(found.log_marginal, expected.log_marginal, atol=0.03)


@pytest.mark.slow
def test_highly_correlated_entries_keep_their_digits(key):
    tril = np.array([[1, 0, 0], [1, 2e-4, 0], [0.5, 0.5, 1]])
    y = np.random.default_rng(0).normal(size=(20, 3)) @ tril.T
    y[::2, 2] = NAN
    white = np.linalg.solve(tril, np.nan_to_num(y).T).T
    expected = (stats.norm.logpdf(white) - np.log(tril.diagonal()))[~np.isnan(y)].sum()
    steps = dist.MultivariateNormal(np.zeros(3), scale_tril=tril)
    found = jax.jit(lambda y: log_density(lambda: ardist.observe("y", steps, y), (), {}, {})[0])(y)
    assert_allclose(found, expected, atol=0.01)


def test_an_observed_entry_outside_the_support_is_named(key):
    with pytest.raises(ValueError, match="outside the head's support"):
        var(transform=dist.transforms.ExpTransform()).impute(key, [[NAN, -1], [1, 1]], None, 10)

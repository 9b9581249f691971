"""A head that asks for `covariates=` gets its step's row."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from ardist import AutoregressiveDistribution, heads, networks

TOTALS, Y = np.array([[9.0], [2], [5], [7]]), np.array([1, 4, 7])


def binomial(logit, covariates):
    return dist.Binomial(covariates[0].astype(int), logits=logit)


class Exposed(heads.AbstractHead):
    num_params = 1

    def distribution(self, outputs, covariates):
        return dist.Poisson(covariates[0] * jnp.exp(outputs[..., 0]))


def model_with(head, network=None, **arguments):
    arguments = {"prefix": [3], "covariates": TOTALS} | arguments
    return AutoregressiveDistribution(network or networks.AR([0.1]), head, 3, **arguments)


@pytest.mark.slow
def test_binomial_totals_bound_the_scores_and_the_draws(key):
    d = model_with(binomial, order=[2, 0, 1])
    expected = stats.binom.logpmf(Y, TOTALS[1:, 0], special.expit(0.1 * np.array([7, 1, 3])))
    assert_allclose(d.step_log_probs(Y), expected, rtol=1e-5)
    assert d.replace(validate_args=False).log_prob([3, 4, 7]) == -np.inf
    assert d.sample(key, (500,)).max(0).tolist() == [2, 5, 7]


@pytest.mark.parametrize("coef", [None, [0.2]])
def test_an_exposure_reaches_a_wrapped_head_and_its_forecast(coef, key):
    d = model_with(heads.ZeroInflated(Exposed(), 0.25), networks.AR([0.1], covariate_coef=coef))
    slope = 0.0 if coef is None else coef[0]

    def rate(previous_count, total):
        return total * np.exp(0.1 * previous_count + slope * total)

    expected = np.log(0.75) + stats.poisson.logpmf(Y, rate(np.array([3, 1, 4]), TOTALS[1:, 0]))
    assert_allclose(d.log_prob(Y), expected.sum(), rtol=1e-5)
    future = d.forecast(Y, 1, covariates=[[3.0]])
    assert_allclose(future.conditionals([0]).mean, 0.75 * rate(7, 3), rtol=1e-5)


def test_the_covariates_of_the_padding_are_not_read():
    def log_prob(coef, rows, lengths):
        return model_with(Exposed(), networks.AR(coef), covariates=rows, lengths=lengths).log_prob(
            Y
        )

    padded = np.array([[9], [2], [0], [np.nan]])
    results = [jax.value_and_grad(log_prob)(jnp.array([0.1]), rows, 1) for rows in (padded, TOTALS)]
    assert_allclose(*map(np.hstack, results), equal_nan=False)


def test_a_head_that_asks_for_covariates_when_there_are_none_is_refused():
    with pytest.raises(ValueError, match="binomial asks for `covariates=`"):
        model_with(binomial, covariates=None)


def lagged(x):
    return jnp.pad(x, (1, 0))[:-1] / 10


WITHOUT_COVARIATES = {
    "a function": lagged,
    "a function that ignores them": lambda x, covariates=None: lagged(x),
    "Window": networks.Window(lambda window: window[0] / 10, 1),
    "Recurrent": networks.Recurrent(lambda state: state / 10, lambda state, x: x, 0),
    "Shifted": networks.Shifted(lambda x: x / 10, 0),
    "Transformed": networks.Transformed(lagged, lambda x: x),
}


@pytest.mark.parametrize("name", WITHOUT_COVARIATES)
def test_the_covariates_may_be_for_the_head_alone(name):
    expected = stats.binom.logpmf(Y, TOTALS[1:, 0], special.expit([0.3, 0.1, 0.4]))
    assert_allclose(
        model_with(binomial, WITHOUT_COVARIATES[name]).step_log_probs(Y), expected, 1e-5
    )
    with pytest.raises(ValueError, match="`covariates`"):
        model_with(heads.Poisson(), WITHOUT_COVARIATES[name])


def test_a_network_that_fails_on_its_covariates_is_not_run_without_them():
    def network(x, covariates=None):
        return lagged(x) if covariates is None else lagged(x) + covariates @ jnp.ones(3)

    with pytest.raises(TypeError, match="dot_general"):
        model_with(binomial, network)
    with pytest.raises(ValueError, match="has 1 columns, but `covariate_coef` has 2"):
        model_with(binomial, networks.AR([0.1], covariate_coef=[1, 2]))


def test_a_built_in_network_without_covariates_says_so():
    with pytest.raises(ValueError, match="ETS takes no argument of that name"):
        model_with(heads.Gaussian(), networks.ETS(0.5, level=1.0))

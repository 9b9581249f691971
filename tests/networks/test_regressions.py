"""Tests covariates, GJR, EGARCH and a network as the mean, against other libraries."""

import numpy as np
import pytest
from arch import univariate
from numpy.testing import assert_allclose
from scipy import signal, stats
from statsmodels.tsa.api import SARIMAX, VAR, ETSModel

from ardist import AutoregressiveDistribution, heads, networks

RNG = np.random.default_rng(0)
Y = RNG.normal(size=300)
X = RNG.normal(size=(300, 2))
SLOPES = np.array([0.4, -0.7])


def arch_variances(process, parameters, errors):
    """Returns the variances that `arch` computes from a backcast of 1.3.

    The first of them is the `initial_variance` with which ardist gives the same ones.
    """
    bounds = np.tile([1e-12, 1e12], (len(errors), 1))
    return process.compute_variance(
        np.array(parameters), errors, np.zeros(len(errors)), 1.3, bounds
    )


VOLATILITIES = {
    "GJR": (
        univariate.GARCH(1, 1, 1),
        [0.1, 0.05, 0.2, 0.7],
        lambda mean, **options: networks.GARCH(0.1, 0.05, 0.7, mean, gamma=0.2, **options),
    ),
    "EGARCH": (
        univariate.EGARCH(2, 1, 1),
        [0.1, 0.2, 0.1, -0.15, 0.8],
        lambda mean, **options: networks.EGARCH(
            0.1, [0.2, 0.1], gamma=-0.15, beta=0.8, mean=mean, **options
        ),
    ),
}
ARMAX_ERRORS = signal.lfilter([1], [1, 0.3], signal.lfilter([1, -0.5], [1], Y) - 0.1 - X @ SLOPES)
MEANS = {
    "regression": (lambda: (0.1,), {"covariate_coef": SLOPES}, Y - 0.1 - X @ SLOPES),
    "ARX": (
        lambda: (networks.AR([0.5], 0.1),),
        {"covariate_coef": SLOPES},
        signal.lfilter([1, -0.5], [1], Y) - 0.1 - X @ SLOPES,
    ),
    "ARMAX": (lambda: (networks.ARMA(0.5, 0.3, 0.1, covariate_coef=SLOPES),), {}, ARMAX_ERRORS),
}


@pytest.mark.slow(after=2)
@pytest.mark.parametrize("mean", MEANS)
@pytest.mark.parametrize("name", VOLATILITIES)
def test_against_arch(name, mean, x64):
    process, parameters, build = VOLATILITIES[name]
    means, slopes, errors = MEANS[mean]
    variances = arch_variances(process, parameters, errors)
    network = build(*means(), initial_variance=variances[0], **slopes)
    d = AutoregressiveDistribution(network, heads.Gaussian(), 300, covariates=X)
    expected = univariate.Normal().loglikelihood([], errors, variances, individual=True)
    assert_allclose(d.step_log_probs(Y), expected, rtol=1e-9)
    assert_allclose(d.log_prob(Y), expected.sum(), rtol=1e-10)


@pytest.mark.parametrize(
    ("process", "parameters", "start", "network_class"),
    [
        (univariate.GARCH(1, 2, 2), [0.1, 0.05, 0.2, 0.1, 0.4, 0.2], 0.5, networks.GARCH),
        (univariate.EGARCH(1, 2, 2), [0.1, 0.2, -0.1, 0.05, 0.5, 0.3], 0.5, networks.EGARCH),
    ],
)
def test_the_default_start_is_archs_at_the_long_run_level(
    process, parameters, start, network_class, x64
):
    omega, alpha, *gamma_and_beta = parameters
    bounds = np.tile([1e-12, 1e12], (300, 1))
    variances = process.compute_variance(np.array(parameters), Y, np.zeros(300), start, bounds)
    network = network_class(omega, alpha, gamma=gamma_and_beta[:2], beta=gamma_and_beta[2:])
    scales = AutoregressiveDistribution(network, heads.Gaussian(), 300).conditionals(Y).scale
    assert_allclose(scales**2, variances, rtol=1e-10)


def test_egarch_does_not_take_the_positional_arguments_of_garch():
    with pytest.raises(TypeError, match="positional arguments"):
        networks.EGARCH(0.1, 0.2, 0.7, 0.0)


def test_arma_adds_the_covariates_to_its_intercept(x64):
    network = networks.ARMA(0.5, 0.3, 0.1, covariate_coef=SLOPES)
    d = AutoregressiveDistribution(network, heads.Gaussian(2.0), 300, covariates=X)
    assert_allclose(d.log_prob(Y), stats.norm(0, 2).logpdf(ARMAX_ERRORS).sum(), rtol=1e-10)


def test_stationary_ar_is_a_regression_with_ar_errors(x64):
    network = networks.StationaryAR([0.6], 2.0, covariate_coef=SLOPES)
    d = AutoregressiveDistribution(network, heads.Gaussian(), 300, covariates=X)
    assert_allclose(d.log_prob(Y), SARIMAX(Y, X).loglike([*SLOPES, 0.6, 4]), rtol=1e-9)


def test_var_with_exogenous_variables(x64):
    y = RNG.normal(size=(300, 3))
    reference = VAR(y, X).fit(2)
    network = networks.VAR(
        reference.coefs, reference.params[0], covariate_coef=reference.params[1:3].T
    )
    head = heads.MultivariateGaussian(3, np.linalg.cholesky(reference.sigma_u_mle))
    d = AutoregressiveDistribution(network, head, (298, 3), prefix=y[:2], covariates=X)
    assert_allclose(d.log_prob(y[2:]), reference.llf, rtol=1e-9)


def test_exponential_smoothing_as_a_recurrent_network(x64):
    def update(state, x):
        error = x - sum(state)
        return sum(state) + 0.5 * error, state[1] + 0.1 * error

    model = ETSModel(
        Y, trend="add", initialization_method="known", initial_level=1, initial_trend=0.2
    )
    reference = model.smooth([0.5, 0.1])
    network = networks.Recurrent(sum, update, (1.0, 0.2))
    d = AutoregressiveDistribution(network, heads.Gaussian(reference.mse**0.5), 300)
    assert_allclose(d.log_prob(Y), reference.llf, rtol=1e-10)


MISTAKES = {
    "at least minus `alpha`": lambda: networks.GARCH(1.0, 0.1, 0.5, gamma=-0.2),
    "half `gamma` sum to 1.05": lambda: networks.GARCH(1.0, 0.1, 0.8, gamma=0.3),
    "`beta` sums to 1.0": lambda: networks.EGARCH(0.0, 0.1, gamma=0.0, beta=1.0),
    r"must have shape \(..., 2, C\)": lambda: networks.VAR(
        np.zeros((1, 2, 2)), covariate_coef=[1, 2]
    ),
    "one number for each row": lambda: networks.GARCH(
        1.0, 0.1, 0.5, networks.StationaryAR(0.5, 1.0)
    )(Y),
    "GARCH would ignore": lambda: networks.GARCH(1.0, 0.1, 0.5)(Y, covariates=X),
    "ARMA has `covariate_coef`": lambda: networks.ARMA(0.1, 0.1, covariate_coef=SLOPES)(Y),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistake(message):
    with pytest.raises(ValueError, match=message):
        MISTAKES[message]()

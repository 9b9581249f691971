"""Tests dynamic conditional correlation against a plain loop over the margins of `arch`."""

import jax
import numpy as np
import pytest
from arch import arch_model
from numpy.testing import assert_allclose
from scipy import stats

import ardist
from ardist import AutoregressiveDistribution, heads, networks

KEY = jax.random.key(0)
Y = np.random.default_rng(0).standard_t(6, (60, 3))
CORRELATION = np.array([[1, 0.5, -0.2], [0.5, 1, 0.1], [-0.2, 0.1, 1]])
# Each margin is a GARCH(1, 1), given as its mean, omega, alpha and beta.
MARGINS = [(0.1, 0.2, 0.1, 0.7), (0.0, 0.1, 0.05, 0.9), (-0.2, 0.5, 0.3, 0.2)]
GAUSSIAN = heads.MultivariateGaussian(3)


def model(a, b, head=GAUSSIAN, steps=60):
    margins = [networks.GARCH(omega, alpha, beta, mean) for mean, omega, alpha, beta in MARGINS]
    return AutoregressiveDistribution(networks.DCC(margins, a, b, CORRELATION), head, (steps, 3))


def sds_of_arch(y, mean, omega, alpha, beta):
    # arch starts one step earlier, and the unconditional variance is a fixed point of that step.
    backcast = omega / (1 - alpha - beta)
    variances = np.zeros(len(y))
    bounds = np.tile([0, 1e9], (len(y), 1))
    parameters = np.array([omega, alpha, beta])
    arch_model(y).volatility.compute_variance(parameters, y - mean, variances, backcast, bounds)
    return np.sqrt(variances)


def covariances(a, b):
    """Yields the errors of each row of `Y`, and their covariance matrix."""
    means = np.array(MARGINS)[:, 0]
    sds = np.transpose([sds_of_arch(y, *margin) for y, margin in zip(Y.T, MARGINS)])
    q = CORRELATION
    for y, sd in zip(Y, sds):
        ratios, z = sd / np.sqrt(q.diagonal()), (y - means) / sd
        yield y - means, q * np.outer(ratios, ratios)
        q = (1 - a - b) * CORRELATION + a * np.outer(z, z) + b * q


@pytest.mark.parametrize(("a", "b"), [(0.1, 0.8), (0.0, 0.0), (0.05, 0.95)])
def test_each_term_is_that_of_a_plain_loop(a, b):
    normal = [stats.multivariate_normal(cov=cov).logpdf(e) for e, cov in covariances(a, b)]
    assert_allclose(model(a, b).step_log_probs(Y), normal, rtol=1e-4)
    t = [stats.multivariate_t(shape=cov * 3 / 5, df=5).logpdf(e) for e, cov in covariances(a, b)]
    head = heads.MultivariateStudentT(3, 5.0, standardized=True)
    assert_allclose(model(a, b, head).step_log_probs(Y), t, rtol=1e-4)


@pytest.mark.slow
def test_fit_recovers_the_parameters_with_each_variable_in_its_own_unit():
    true_d, units = model(0.08, 0.85, steps=3000), np.array([1e-4, 1, 1e5])
    y = np.asarray(true_d.sample(KEY), float)
    start = networks.DCC([networks.GARCH(1, 0, 0, 0)] * 3, 0, 0, np.eye(3))
    d, _ = ardist.fit(KEY, true_d.replace(network=start), y * units)
    assert_allclose([d.network.a, d.network.b], [0.08, 0.85], atol=0.03)
    assert_allclose(d.network.correlation, CORRELATION, atol=0.1)
    gain = d.log_prob(y * units) + 3000 * np.log(units).sum() - true_d.log_prob(y)
    assert 0 < gain < 20  # half a chi-squared with 17 degrees of freedom


def test_mistakes_are_named():
    garch = networks.GARCH(0.1, 0.1, 0.8)
    with pytest.raises(ValueError, match=r"sum to 1\.1"):
        model(0.2, 0.9)
    with pytest.raises(TypeError, match="a list with a network for each"):
        networks.DCC(garch, 0.1, 0.8, CORRELATION)
    with pytest.raises(ValueError, match=r"2 margins.*\(3, 3\)"):
        networks.DCC([garch] * 2, 0.1, 0.8, CORRELATION)
    with pytest.raises(ValueError, match="`correlation` of DCC"):
        networks.DCC([garch] * 3, 0.1, 0.8, 2 * CORRELATION)
    with pytest.raises(ValueError, match="a loc and a log scale"):
        model(0, 0).replace(network=networks.DCC([networks.AR([0.5])] * 3, 0, 0, CORRELATION))

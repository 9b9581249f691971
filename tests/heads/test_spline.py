"""The spline head, against TFP's spline and against quadrature."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats
from scipy.special import softmax
from tensorflow_probability.substrates.jax import bijectors

from ardist import AutoregressiveDistribution, heads, networks
from tests.catalog import weights

HEAD, OUTPUTS = heads.Spline(5, bound=3.0), np.r_[1.0, 0.5, 3 * weights(14)]
GRID = np.linspace(-8, 10, 37)


def test_zeros_give_a_normal():
    d = HEAD(np.r_[OUTPUTS[:2], np.zeros(14)])
    assert_allclose(d.log_prob(GRID), stats.norm.logpdf(GRID, 1, np.exp(0.5)), rtol=1e-5)


def test_a_temperature_scales_the_variance_of_its_normal():
    outputs = np.r_[OUTPUTS[:2], np.zeros(14)]
    d = AutoregressiveDistribution(lambda x: 0 * x[:, None] + outputs, HEAD, 1).tempered(4.0)
    assert_allclose(d.log_prob(GRID[:, None]), stats.norm.logpdf(GRID, 1, 2 * np.exp(0.5)), 1e-5)


def test_the_density_and_the_cdf_are_those_of_tfp_s_spline():
    raw = OUTPUTS[2:] / (1 + np.abs(OUTPUTS[2:]) / 3.5)
    sizes = (np.float32(6 * softmax(part)) for part in (raw[:5], raw[5:10]))
    spline = bijectors.RationalQuadraticSpline(*sizes, np.float32(np.exp(raw[10:])), -3.0)
    u = np.float32((GRID - 1) / np.exp(0.5))
    z, d = np.asarray(spline(u), float), HEAD(OUTPUTS)
    expected = stats.norm.logpdf(z) + spline.forward_log_det_jacobian(u) - 0.5
    assert_allclose(d.log_prob(GRID), expected, rtol=1e-4, atol=1e-4)
    assert_allclose(np.exp(d.log_tails(GRID)), [stats.norm.cdf(z), stats.norm.sf(z)], rtol=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("temperature", [1.0, 0.3, 4.0])
def test_mass_moments_and_draws_agree_with_quadrature(temperature, key, x64):
    network = networks.Window(lambda window: OUTPUTS, 0)
    model = AutoregressiveDistribution(network, HEAD, 1).tempered(temperature)
    d, grid = model.conditionals([0.0]), np.linspace(-30, 30, 600_001)
    density = np.exp(d.log_prob(grid))
    mass, mean, square = (integrate.trapezoid(grid**k * density, grid) for k in range(3))
    assert_allclose([1, *d.mean, *d.variance], [mass, mean, square - mean**2], rtol=1e-3)
    assert stats.kstest(model.sample(key, (20_000,))[:, 0], d.cdf).pvalue > 1e-3
    assert_allclose(model.sample(key, temperature=0), d.icdf(0.5), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 10, 1e4])
def test_extreme_bends_invert_and_have_gradients(size):
    outputs = np.c_[np.zeros((200, 2)), size * weights(200, 14)]
    q = np.random.default_rng(0).uniform(1e-3, 1 - 1e-3, 200)
    values = HEAD(outputs).icdf(q)
    # Rounding a value moves its cdf by an amount that grows with the density.
    tolerance = 1e-5 + 2e-6 * np.exp(HEAD(outputs).log_prob(values))
    assert (np.abs(HEAD(outputs).cdf(values) - q) < tolerance).all()
    for x in (values, 3.0, -3.0, 1e6):
        assert np.isfinite(jax.grad(lambda o, x=x: HEAD(o).log_prob(x).sum())(outputs)).all()
    assert np.isfinite(jax.grad(lambda o: HEAD(o).icdf(q).sum())(outputs)).all()


def test_bad_arguments():
    with pytest.raises(ValueError, match="`bins` must be at least 1"):
        heads.Spline(0)
    with pytest.raises(ValueError, match="`bound` must be positive and finite, but got -1"):
        heads.Spline(4, -1)

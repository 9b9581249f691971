import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

from ardist import heads
from ardist.transforms import BoxCox
from tests.catalog import ar1

Y = np.array([0.01, 0.9, 1.0, 30.0, 2e4])


@pytest.mark.parametrize("power", [0, 1e-7, 1e-5, 0.01, 0.3, 1, 2])
def test_the_density_is_scipys(power):
    x = special.boxcox(Y, power)
    sd = np.abs(x).max()
    expected = stats.norm.logpdf(x, 0.5 * np.r_[0, x[:-1]], sd) + (power - 1) * np.log(Y)
    d = ar1(0.5, 5, transform=BoxCox(power)).replace(head=heads.Gaussian(sd))
    assert_allclose(d.step_log_probs(Y), expected, rtol=1e-5, atol=1e-5)
    assert_allclose(BoxCox(power).inv(Y), x, rtol=1e-5)
    assert_allclose(BoxCox(power)(x[1:]), Y[1:], rtol=1e-5)


@pytest.mark.parametrize("power", [0.0, 1e-5, 0.3])
def test_a_latent_power_has_its_gradient_at_zero_too(power):
    def expected(power):
        return stats.norm.logpdf(special.boxcox(Y, power)).sum() + (power - 1) * np.log(Y).sum()

    gradient = jax.grad(lambda power: ar1(0.0, 5, transform=BoxCox(power)).log_prob(Y))(power)
    assert_allclose(gradient, (expected(power + 1e-6) - expected(power - 1e-6)) / 2e-6, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("power", [0.3, 0.5])
def test_below_its_usual_range_the_density_is_proper_and_the_draws_follow_it(power, key):
    d = ar1(1.0, 1, prefix=[1.0], transform=BoxCox(power)).replace(head=heads.Gaussian(1.5))
    below = stats.norm.cdf(-1 / power / 1.5)
    assert abs((d.sample(key, (20_000,)) < 0).mean() / below - 1) < 0.2
    logs = np.linspace(-50, 8, 4000)
    for sign, mass in (-1, below), (1, 1 - below):
        density = np.exp(d.log_prob(sign * np.exp(logs)[:, None]) + logs)
        assert_allclose(integrate.trapezoid(density, logs), mass, rtol=1e-3)


def test_what_it_refuses():
    with pytest.raises(ValueError, match=r"at least 0, but got -1\.5"):
        BoxCox(-1.5)
    with pytest.raises(ValueError, match="outside the head's support"):
        ar1(0.5, transform=BoxCox(0)).step_log_probs([1, 0, -1, 2])

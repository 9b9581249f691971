"""The heads of vector steps, against SciPy and closed forms."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from ardist import AutoregressiveDistribution, heads, networks

FACTOR, X = np.array([[1, 0], [0.5, 2]]), np.array([[0.3, -1], [40, 7]])


def model(df):
    head = heads.MultivariateStudentT(2, df, FACTOR)
    return AutoregressiveDistribution(networks.VAR(np.zeros((0, 2, 2))), head, (2, 2))


@pytest.mark.parametrize("df", [0.5, 4.0, 1e4, 1e8])
def test_the_density_holds_for_any_degrees_of_freedom(df):
    expected = stats.multivariate_t(shape=FACTOR @ FACTOR.T, df=df).logpdf(X)
    assert_allclose(model(df).step_log_probs(X), expected, rtol=1e-5)


def test_tempering_raises_each_density_to_a_power_and_draws_follow_it():
    d, cold = model(4.0), model(4.0).tempered(0.5)
    assert_allclose(np.diff(cold.step_log_probs(X)), 2 * np.diff(d.step_log_probs(X)), rtol=1e-5)
    # That is the t with 10 degrees of freedom, and 0.4 times the scale matrix.
    z = np.linalg.solve(FACTOR, cold.sample(jax.random.key(0), (2000,)).reshape(-1, 2).T)
    assert stats.kstest((z**2).sum(0) / 0.4 / 2, stats.f(2, 10).cdf).pvalue > 0.01
    with pytest.raises(ValueError, match=r"below df / 2 \+ 1"):
        d.tempered(3.0)


def test_the_greedy_path_of_a_var_is_its_mean(key):
    coef, start = np.array([[0.5, 0.2], [-0.1, 0.8]]), np.array([1.0, 2])
    parts = networks.VAR(coef[None]), heads.MultivariateGaussian(2, FACTOR)
    path = AutoregressiveDistribution(*parts, (2, 2), prefix=[start]).sample(key, temperature=0)
    assert_allclose(path, [coef @ start, coef @ coef @ start], rtol=1e-6)

"""The histogram head, against SciPy's histogram and exponential distributions."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from ardist import heads


def test_finite_bins_equal_scipys_histogram():
    edges, probs = [0, 1, 1.5, 4], np.array([0.2, 0.5, 0.3])
    d = heads.Discretized(edges)(jnp.log(probs))
    oracle = stats.rv_histogram((probs, edges), density=False)
    x = np.array([-0.1, 0, 0.5, 1, 1.5, 3.9, 4.1])
    assert_allclose(np.exp(d.log_prob(x)), oracle.pdf(x), rtol=1e-6)
    assert_allclose(d.cdf(x), oracle.cdf(x), rtol=1e-6)
    assert_allclose([np.exp(d.log_prob(4.0)), d.mean], [0.12, oracle.mean()], rtol=1e-6)


def test_infinite_edges_give_exponential_tails(key):
    d = heads.Discretized([-np.inf, 0, 2, 2.5, np.inf])(jnp.zeros(4))
    expected = [stats.expon.logpdf(50, scale=2), stats.expon.logpdf(7.5, scale=0.5)]
    assert_allclose(d.log_prob([-50, 10]) + np.log(4), expected, rtol=1e-6)
    assert stats.kstest(np.asarray(d.sample(key, (20_000,))), d.cdf).pvalue > 0.001


@pytest.mark.slow
def test_a_draw_never_rounds_into_the_next_bin(key):
    d = heads.Discretized([1e7, 1e7 + 2, 1e7 + 4])(jnp.array([0, -np.inf]))
    assert np.isfinite(d.log_prob(d.sample(key, (100,)))).all()

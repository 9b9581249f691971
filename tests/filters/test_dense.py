"""Seeded random state-space models, against dense Gaussian algebra."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, stats

from ardist import filters
from tests.catalog import release_except
from tests.filters.dense import Dense
from tests.filters.models import log_prob, of_series

ROWS, BEFORE = 14, 5


def random_model(seed):
    """With singular covariances, and by turns vector steps, diffuse states and varying matrices."""
    rng = np.random.default_rng(seed)
    size, states, varies = 1 + seed % 3, 3, seed % 2
    diffuse = np.array([seed % 4 < 2, seed % 4 == 1, False])
    T, Z = rng.normal(size=(states, states)), rng.normal(size=(size, states))
    T = np.triu(T / np.abs(T.diagonal()).max() * 0.9) + np.diag([0.3 * diffuse[0], 0, 0])
    Q, H = (a @ a.T for a in (rng.normal(size=(3, 2)), rng.normal(size=(size, max(size - 1, 1)))))
    drift, intercept, slopes = rng.normal(size=3), rng.normal(size=size), rng.normal(size=(size, 2))
    covariates = rng.uniform(0.5, 1, (ROWS, 2))
    matrices = [
        lambda c, m=m, i=i: m * c[i % 2] if varies else m for i, m in enumerate((T, Z, Q, H))
    ]
    by_row = [np.stack([matrix(c) for c in covariates]) for matrix in matrices]
    known = np.outer(~diffuse, ~diffuse)
    start = {
        "mean": linalg.solve(np.eye(3) - by_row[0][0] * known, drift * ~diffuse),
        "cov": linalg.solve_discrete_lyapunov(by_row[0][0] * known, by_row[2][0] * known),
    }
    given = {}
    if seed % 5 == 4:
        start = {"mean": rng.normal(size=3), "cov": 2 * Q}
        given = {f"initial_{name}": value for name, value in start.items()}
    network = filters.StateSpace(
        *(matrices if varies else (T, Z, Q, H)),
        state_intercept=drift,
        intercept=intercept,
        covariate_coef=slopes,
        diffuse=diffuse,
        **given,
    )
    offset = intercept + covariates @ slopes.T
    y = rng.normal(size=(ROWS, size)) * 3
    y[rng.random(y.shape) < 0.2 * (np.arange(ROWS) >= 3)[:, None]] = np.nan
    y[[0, 8, 9, -1]] = np.nan
    dense = Dense(*by_row, **start, diffuse=diffuse, drift=drift, offset=offset)
    return network, dense, y[:, 0] if size == 1 else y, covariates


@pytest.mark.slow
@pytest.mark.parametrize("seed", release_except([1, 4], range(12)))
def test_the_density_the_states_the_gaps_and_the_future(seed, key, x64):
    network, dense, y, covariates = random_model(seed)
    d, x = of_series(network, y, BEFORE, covariates=covariates), y[BEFORE:]
    assert_allclose(d.log_prob(x), dense.log_prob(y, BEFORE), rtol=1e-8, equal_nan=False)

    (state_mean, state_cov), (mean, cov) = dense.given(y)
    state = d.smooth(x)["state"]
    assert_allclose(state.mean.ravel(), state_mean, atol=1e-7)
    blocks = np.einsum("titj->tij", state_cov.reshape(ROWS, 3, ROWS, 3))
    assert_allclose(state.covariance_matrix, blocks, atol=1e-7)

    draws, log_marginal, _ = d.replace(observed=None).impute(key, x, ~np.isnan(x), 20_000)
    assert_allclose(log_marginal, dense.log_prob(y, BEFORE), rtol=1e-8)
    gaps = y[:BEFORE].size + np.flatnonzero(np.isnan(x))
    assert_follows(draws[:, np.isnan(x)], mean[gaps], cov[np.ix_(gaps, gaps)])
    assert (draws[:, ~np.isnan(x)] == x[~np.isnan(x)]).all()

    past = of_series(network, y[:-3], BEFORE, covariates=covariates[:-3])
    draws = past.forecast(x[:-3], 3, covariates=covariates[-3:]).sample(key, (20_000,))
    _, (mean, cov) = dense.given(np.concatenate([y[:-3], np.nan * y[-3:]]))
    last = slice(-y[-3:].size, None)
    assert_follows(draws.reshape(len(draws), -1), mean[last], cov[last, last])


def assert_follows(draws, mean, cov):
    """Whitened by the joint covariance, so that right marginals are not enough."""
    white = linalg.solve_triangular(linalg.cholesky(cov, lower=True), (draws - mean).T, lower=True)
    assert_allclose(white.mean(1), 0, atol=0.03)
    assert_allclose(np.cov(white), np.eye(len(mean)), atol=0.045)
    assert stats.kstest(white.ravel(), "norm").pvalue > 1e-4


@pytest.mark.slow
def test_a_damped_trend_beside_a_drifting_coefficient(x64):
    rng = np.random.default_rng(0)
    y, prices = rng.normal(size=12), rng.normal(size=(12, 1))
    effect = filters.StateSpace(1.0, lambda row: row, 0.04, 0.25, intercept=2.0, diffuse=[True])
    network = filters.Structural(1.0, effect=effect, trend=filters.Trend(0.3, 0.1, damping=0.8))
    T, Q = linalg.block_diag(1, [[1, 1], [0, 0.8]]), np.diag([0.04, 0.09, 0.01])
    Z = np.c_[prices, np.ones(12), np.zeros(12)][:, None]
    start = np.zeros(3), np.zeros((3, 3)), [True] * 3
    dense = Dense([T] * 12, Z, [Q] * 12, [[[1.25]]] * 12, *start, offset=2.0)
    d = of_series(network, y, 3, covariates=prices)
    assert_allclose(d.log_prob(y[3:]), dense.log_prob(y, 3), rtol=1e-9)
    coef = dense.given(y)[0][0][::3]
    assert_allclose(d.smooth(y[3:])["effect"].mean, 2 + coef * prices[:, 0], rtol=1e-8)


def test_uneven_spacing_is_an_ornstein_uhlenbeck_process(key, x64):
    times = np.array([0, 0.3, 2, 2.1, 5])
    network = filters.StateSpace(lambda dt: jnp.exp(-dt), 1.0, lambda dt: 1 - jnp.exp(-2 * dt))
    spacing, y = np.diff(times, prepend=-1)[:, None], np.array([1, 0.5, -1, -0.8, 2])
    cov = np.exp(-np.abs(times[:, None] - times))
    expected = stats.multivariate_normal(cov=cov).logpdf(y)
    assert_allclose(log_prob(network, y, 0, covariates=spacing), expected, rtol=1e-10)
    draws = of_series(network, y, 0, covariates=spacing).sample(jax.random.key(1), (20_000,))
    assert_follows(np.asarray(draws), np.zeros(5), cov)

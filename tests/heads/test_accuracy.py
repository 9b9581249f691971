"""Compares each head's values and gradients with 120-digit arithmetic, far into its tails."""

from functools import partial

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import signal, stats

from ardist import AutoregressiveDistribution, heads, networks


def normal(x, loc, log_scale):
    return -(((x - loc) / mp.exp(log_scale)) ** 2) / 2 - log_scale - mp.log(2 * mp.pi) / 2


def log_softmax(logits):
    return [logit - mp.log(mp.fsum(map(mp.exp, logits))) for logit in logits]


def mixture(component):
    def log_prob(x, a, b, loc_a, loc_b, scale_a, scale_b):
        parts = component(x, loc_a, scale_a), component(x, loc_b, scale_b)
        return mp.log(mp.fsum(mp.exp(w + part) for w, part in zip(log_softmax([a, b]), parts)))

    return log_prob


def logistic_level(x, loc, log_scale):
    low, high = ((mp.mpf(2 * x + side) / 255 - 1 - loc) / mp.exp(log_scale) for side in (-1, 1))
    low, high = -mp.inf if x == 0 else low, mp.inf if x == 255 else high
    low, high = (-high, -low) if low > 0 else (low, high)
    return mp.log(mp.sigmoid(high) - mp.sigmoid(low))


def histogram(x, *logits):
    """Returns the log density of a histogram with the edges -inf, 0, 0.5, 2 and inf."""
    index = sum(x >= edge for edge in (0, 0.5, 2))
    width = mp.mpf([0.5, 0.5, 1.5, 1.5][index])
    return log_softmax(logits)[index] - mp.log(width) - max(-x, x - 2, 0) / width


def student(x, loc, log_scale, log_df):
    df, z = mp.exp(log_df), (x - loc) / mp.exp(log_scale)
    peak = mp.loggamma((df + 1) / 2) - mp.loggamma(df / 2) - mp.log(df * mp.pi) / 2
    return peak - log_scale - (df + 1) / 2 * mp.log1p(z**2 / df)


def standardized(x, loc, log_sd, log_excess):
    log_df = mp.log(2 + mp.exp(log_excess))
    return student(x, loc, log_sd + (log_excess - log_df) / 2, log_df)


def negative_binomial(k, log_mean, log_r):
    mean, r = mp.exp(log_mean), mp.exp(log_r)
    ways = mp.loggamma(k + r) - mp.loggamma(r) - mp.loggamma(k + 1)
    return ways - r * mp.log1p(mean / r) - k * mp.log1p(r / mean)


def gamma(x, log_mean, log_k):
    k, log_rate = mp.exp(log_k), log_k - log_mean
    return k * log_rate + (k - 1) * mp.log(x) - mp.exp(log_rate) * x - mp.loggamma(k)


def hurdle(inner, is_count):
    def log_prob(x, *outputs):
        *inner_outputs, logit = outputs
        log_gate, log_rest = log_softmax([logit, 0])
        log_nonzero = mp.log(-mp.expm1(inner(0, *inner_outputs))) if is_count else 0
        return log_gate if x == 0 else log_rest + inner(x, *inner_outputs) - log_nonzero

    return log_prob


def bivariate(x, a, b, below, log_a, log_b):
    return normal(x[0], a, log_a) + normal(x[1], b + below * (x[0] - a) / mp.exp(log_a), log_b)


# Each case is a head, its exact log density, and points. A point is a value and then the outputs.
CASES = {
    "Gaussian": (heads.Gaussian(), normal, [(1e4, 0, -5), (1, 1, -60), (1e20, 0, 40)]),
    "Gaussian(scale)": (
        heads.Gaussian(0.25),
        lambda x, loc: normal(x, loc, mp.log(0.25)),
        [(1e9, 3), (1, 1)],
    ),
    "GaussianMixture": (
        heads.GaussianMixture(2),
        mixture(normal),
        [(500, 0, -200, 0, 499, 0, 0), (-1e4, 3, 0, 0, 1, -2, 1), (0.3, 0, 1, 0, 1, -20, 0)],
    ),
    "Discretized": (
        heads.Discretized([-np.inf, 0, 0.5, 2, np.inf]),
        histogram,
        [(-1e6, 0, 1, 2, 3), (0.5, 300, 0, -300, 0), (1e20, 0, 0, 0, -90)],
    ),
    "LogisticMixture": (
        heads.DiscretizedLogisticMixture(2, 256),
        mixture(logistic_level),
        [
            (255, 0, 0, -1, -0.5, -5, -6),
            (0, 0, 9, 9, 3, -3, -3),
            (99, 0, 0, 0, 0, 12, 20),
            (103, 0, 0, -0.2, 0, -7, -7),
        ],
    ),
    "Categorical": (
        heads.Categorical(3),
        lambda x, *logits: log_softmax(logits)[int(x)],
        [(0, -1e4, 0, 1e4), (2, 1e6, 1e6, 1e6 + 1), (1, -30, 0, -30)],
    ),
    "Bernoulli": (
        heads.Bernoulli(),
        lambda x, logit: log_softmax([0, logit])[int(x)],
        [(1, -1e4), (0, 200), (1, 30), (0, 0)],
    ),
    "StudentT": (
        heads.StudentT(),
        student,
        [
            (1e30, 0, 0, 1),
            (2, 0, 0, 20),
            (2, 0, 0, 9),
            (0, 0, -3, -9),
            (30, 1, 0, 3),
            (1, 0, 0, 38),
        ],
    ),
    "standardized": (
        heads.StudentT(standardized=True),
        standardized,
        [(1, 0, 0, -20), (5, 0, 1, 15)],
    ),
    "Poisson": (
        heads.Poisson(),
        lambda k, log_mean: k * log_mean - mp.exp(log_mean) - mp.loggamma(k + 1),
        [
            (1_000_000, 13.8125),
            (1, -100),
            (0, 30),
            (0, -100),
            (9, 2),
            (11, 2),
            (70, 4.6),
            (10**9, 1),
        ],
    ),
    "NegativeBinomial": (
        heads.NegativeBinomial(),
        negative_binomial,
        [
            (3, 1.4, 18.4),
            (1, -100, 0.7),
            (10**6, 13.8125, 16),
            (10**6, 13, 0),
            (5, 100, 1),
            (0, 3, -30),
            (7, 2, -100),
            (40, 3, 70),
        ],
    ),
    "LogNormal": (
        heads.LogNormal(),
        lambda x, *outputs: normal(mp.log(x), *outputs) - mp.log(x),
        [(1e30, 0, 0), (1e-30, 3, -2), (2, 0.5, 20)],
    ),
    "Gamma": (
        heads.Gamma(),
        gamma,
        [(1e-30, 0, -3), (1e6, 0, 1), (1.0625, 0, 14), (3, 30, 2), (1, 0, 30), (5, 1, -40)],
    ),
    "Hurdle(counts)": (
        heads.Hurdle(heads.NegativeBinomial()),
        hurdle(negative_binomial, True),
        [(1, -30, 1, 0), (2, -60, 0, 3), (0, 5, 1, -30), (40, 3, -20, 30), (10**6, 13, 0, 0)],
    ),
    "Hurdle(amounts)": (
        heads.Hurdle(heads.Gamma()),
        hurdle(gamma, False),
        [(0, 30, -3, -30), (0, -30, 5, 2), (1e-20, 0, -1, 30)],
    ),
    "MultivariateGaussian": (
        heads.MultivariateGaussian(2),
        bivariate,
        [((1e3, -1e3), 0, 1, 2, -3, 1), ((1, 2), 1, 2, 0, -30, -30)],
    ),
}


def assert_matches_exact(value, gradient, exact, outputs, tolerance, message):
    """Compares a value and its gradient with those of the mpmath function `exact` at `outputs`."""
    outputs = [mp.mpf(output) for output in outputs.tolist()]
    derivative_orders = np.eye(len(outputs), dtype=int).tolist()
    exact_gradient = [float(mp.diff(exact, outputs, orders)) for orders in derivative_orders]
    assert_allclose(value, float(exact(*outputs)), tolerance, tolerance, err_msg=message)
    size = max(1, *np.abs(exact_gradient))
    assert_allclose(gradient, exact_gradient, 0, 10 * tolerance * size, err_msg=message)


@pytest.mark.slow(after=9)
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_values_and_gradients(name, dtype):
    head, exact, points = CASES[name]
    tolerance = 2e-5 if dtype is np.float32 else 1e-11
    with mp.workdps(120), jax.enable_x64(dtype is np.float64):
        value_and_grad = jax.jit(jax.value_and_grad(lambda outputs, x: head(outputs).log_prob(x)))
        for x, *outputs in points:
            x, outputs = np.array(x, dtype), np.array(outputs, dtype)
            value, gradient = value_and_grad(outputs, x)
            exact_at_x = partial(exact, x.tolist() if x.ndim else mp.mpf(x.item()))
            message = f"at {x} given {outputs}"
            assert_matches_exact(value, gradient, exact_at_x, outputs, tolerance, message)


def one_count(head, outputs):
    """Returns a batch of one-step events, each with its row of `outputs`."""
    return AutoregressiveDistribution(lambda x, context: context[None], head, 1, context=outputs)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Poisson", "NegativeBinomial"])
@pytest.mark.parametrize(
    ("dtype", "largest"),
    [(np.float32, 10_000), (np.float64, 10**6)],
)
def test_small_and_large_counts_are_accurate(name, dtype, largest):
    head, exact, _ = CASES[name]
    log_rs = [[]] if name == "Poisson" else [[r] for r in (-100, -5, 0, 2.2, 4, 9, 18, 70)]
    points = [
        (k, log_mean, *log_r)
        for k in (0, 1, 9, 11, largest - 9, largest)
        for log_mean in (-100, 20, *np.log(k + 0.5) + np.array([-0.3, 0, 0.01, 1]))
        for log_r in log_rs
    ]
    counts, outputs = np.hsplit(np.array(points, dtype), [1])
    tolerance = 2e-5 if dtype is np.float32 else 1e-11
    with mp.workdps(120), jax.enable_x64(dtype is np.float64):
        values, pullback = jax.vjp(lambda rows: one_count(head, rows).log_prob(counts), outputs)
        (gradients,) = pullback(jnp.ones_like(values))
        for k, row, value, gradient in zip(counts, outputs, values, gradients):
            exact_at_k = partial(exact, mp.mpf(k.item()))
            assert_matches_exact(value, gradient, exact_at_k, row, tolerance, f"at {k} given {row}")


@pytest.mark.parametrize("head", [heads.Poisson(), heads.NegativeBinomial(2.0)])
def test_counts_at_a_mean_that_is_zero_infinite_or_nan(head):
    log_means = np.array([-np.inf, np.inf, np.nan])[:, None]
    counts = np.array([0, 3])[:, None, None]
    expected = [[0, -np.inf, np.nan], [-np.inf, -np.inf, np.nan]]

    def log_prob(log_means, counts):
        return one_count(head, log_means).log_prob(counts)

    assert_allclose(jax.jit(partial(log_prob, counts=counts))(log_means), expected)
    assert_allclose(jax.jit(log_prob)(log_means, counts), expected)


def test_the_extremes_of_counts_in_float32():
    log_probs = [
        heads.NegativeBinomial(1e8)(np.log(4)).log_prob(3),
        heads.NegativeBinomial(2.0)(-100.0).log_prob(1),
        heads.Poisson()(np.log(1e6)).log_prob(1_000_000),
    ]
    assert_allclose(log_probs, [-1.6328764, -100, -7.8266939], rtol=2e-6)


@pytest.mark.slow(after=1)
@pytest.mark.parametrize(
    ("mean", "r"),
    [(0.3, None), (1500, None), (1e6, None), (1e8, None), (4, 0.3), (1e6, 2e3), (1e7, 1e8)],
)
def test_draws_of_counts_follow_scipy(mean, r, key):
    step = (heads.NegativeBinomial(r) if r else heads.Poisson())(np.log(mean))
    mean = float(step.mean)
    exact = stats.nbinom(r, r / (r + mean)) if r else stats.poisson(mean)
    draws = np.asarray(jax.jit(lambda key: step.sample(key, (100_000,)))(key))
    edges = np.unique(exact.ppf([1e-3, 0.02, 0.2, 0.5, 0.8, 0.98, 0.999]))
    counts = np.bincount(np.searchsorted(edges, draws), minlength=len(edges) + 1)
    assert stats.chisquare(counts, 1e5 * np.diff(np.r_[0, exact.cdf(edges), 1])).pvalue > 1e-3


def test_a_million_steps_keep_their_accuracy():
    noise = np.random.default_rng(0).normal(size=1_000_000)
    y = signal.lfilter([1, 0.5], [1, -0.875], noise)

    def log_prob(phi):
        network = networks.ARMA(phi, 0.5)
        return AutoregressiveDistribution(network, heads.Gaussian(1.0), len(y)).log_prob(y)

    value, slope = jax.jit(jax.value_and_grad(log_prob))(jnp.float32(0.875))
    assert_allclose(value, stats.norm.logpdf(noise).sum(), rtol=1e-6)
    assert_allclose(slope, noise @ signal.lfilter([0, 1], [1, 0.5], y), rtol=1e-3)


@pytest.mark.parametrize(
    ("head", "exact"),
    [
        (heads.Poisson(), stats.poisson(6.5)),
        (heads.NegativeBinomial(3.0), stats.nbinom(3, 3 / 9.5)),
    ],
)
def test_the_moments_and_the_mode_of_a_count_are_scipys(head, exact):
    summaries = jax.jit(lambda step: (step.mean, step.variance, step.mode))(head(np.log(6.5)))
    assert_allclose(summaries, [*exact.stats(), exact.pmf(np.arange(30)).argmax()], rtol=1e-5)

"""`cdf`, `icdf` and residuals, far into both tails in float32, against SciPy in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from ardist import AutoregressiveDistribution, heads, networks
from ardist._tails.families import log_tails
from tests.catalog import HEADS, Y, ar1, build, release_except

LEVELS = np.array([1e-25, 1e-12, 1e-5, 0.01, 0.3, 0.5])


class Mixed:
    def __init__(self, weights, members):
        self.cdf = lambda x: sum(w * m.cdf(x) for w, m in zip(weights, members))
        self.sf = lambda x: sum(w * m.sf(x) for w, m in zip(weights, members))


def student(df):
    oracle = stats.t(df, 0, 2)
    levels = LEVELS[1:] if df < 1 else LEVELS  # The farthest quantile would overflow float32.
    return heads.StudentT(df, 2.0), [0], oracle, np.r_[oracle.ppf(levels), oracle.isf(levels)]


def counts(log_mean, r=None):
    mean = np.exp(float(np.float32(log_mean)))
    oracle = stats.poisson(mean) if r is None else stats.nbinom(r, r / (r + mean))
    sd = oracle.std()
    values = np.unique(np.clip(np.round(mean + sd * np.array([-9, -4, -1, 0, 1, 4, 9])), 0, None))
    return (
        heads.Poisson() if r is None else heads.NegativeBinomial(r),
        [log_mean],
        oracle,
        np.r_[values, values[-1] + 3],
    )


def amounts(head, oracle):
    return head, [0], oracle, np.r_[oracle.ppf(LEVELS[2:]), oracle.isf(LEVELS)]


WEIGHTS = special.softmax([-30.0, 0, 0.5, -30])
CASES = {
    **{f"t({df})": student(df) for df in (0.5, 1.0, 4.0, 300.0, 1e7)},
    **{f"Poisson(e^{m})": counts(m) for m in (-10.0, 1.0, 5.0, 12.0)},
    **{
        f"negative binomial {a}": counts(*a)
        for a in ((1.0, 0.05), (3.0, 2.0), (9.0, 5.0), (5.0, 1e6))
    },
    "mixture": (
        heads.GaussianMixture(2),
        [0, 0, -3, 4, 0, 0],
        Mixed([0.5, 0.5], [stats.norm(-3), stats.norm(4)]),
        np.array([-13, -5, -2, 5, 14]),
    ),
    "histogram": (
        heads.Discretized([-np.inf, -1, 0, 2, np.inf]),
        [-30, 0, 0.5, -30],
        Mixed(
            WEIGHTS,
            [stats.weibull_max(1, -1), stats.uniform(-1), stats.uniform(0, 2), stats.expon(2, 2)],
        ),
        np.array([-20, -2, -0.5, 1, 3, 40]),
    ),
    "classes": (
        heads.Categorical(4),
        [-30, 0, 0.5, -30],
        Mixed(WEIGHTS, [stats.randint(k, k + 1) for k in range(4)]),
        np.array([-1, 0, 1.5, 2, 3, 7]),
    ),
    "bit": (
        heads.Bernoulli(),
        [-40],
        Mixed([1 - 4.248354e-18, 4.248354e-18], [stats.randint(k, k + 1) for k in (0, 1)]),
        np.array([-1, 0, 1]),
    ),
    "levels": (
        heads.DiscretizedLogisticMixture(1, 201),
        [0, 0, np.log(0.02)],
        stats.logistic(99.5, 2),
        np.array([0, 90, 100, 199]),
    ),
    "log-normal": amounts(heads.LogNormal(2.0), stats.lognorm(2)),
    **{f"gamma({k})": amounts(heads.Gamma(k), stats.gamma(k, 0, 1 / k)) for k in (0.5, 9, 12, 1e3)},
    "hurdle": (
        heads.Hurdle(heads.Poisson(), 0.3),
        [np.log(4)],
        Mixed([1 - (p := 0.7 / -np.expm1(-4)), p], [stats.randint(0, 1), stats.poisson(4)]),
        np.array([-1, 0, 1, 3, 30]),
    ),
    "extra zeros": (
        heads.ZeroInflated(heads.Poisson(), 0.3),
        [np.log(4)],
        Mixed([0.3, 0.7], [stats.randint(0, 1), stats.poisson(4)]),
        np.array([-1, 0, 3, 30]),
    ),
}


@pytest.mark.slow(after=4)
@pytest.mark.parametrize("name", CASES)
def test_both_tails_and_their_inverse(name):
    head, outputs, oracle, values = CASES[name]
    values = values.astype(np.float32)
    is_discrete = head(outputs).support.is_discrete

    @jax.jit
    def compute(values, levels):
        d = head(jnp.array(outputs, float))
        return (
            d.cdf(values),
            jnp.exp(log_tails(d, values).above),
            None if is_discrete else d.icdf(levels),
        )

    levels = np.r_[LEVELS[1:], 0.9, 1 - 2.0**-23].astype(np.float32)
    below, above, quantiles = compute(values, levels)
    rtol = 2e-3 if "e^12" in name else 2e-4  # There one rounding of the log mean is 1e-3 of a tail.
    assert_allclose(below, oracle.cdf(values.astype(float)), rtol=rtol, atol=1e-35)
    assert_allclose(above, oracle.sf(values.astype(float)), rtol=rtol, atol=1e-35)
    if not is_discrete:
        levels, quantiles = levels.astype(float), np.asarray(quantiles, float)
        tail_masses = np.where(levels < 0.5, oracle.cdf(quantiles), oracle.sf(quantiles))
        is_resolved = (name != "histogram") | (levels > 1e-3) & (levels < 0.99)  # by float32, at -1
        assert_allclose(
            tail_masses[is_resolved], np.minimum(levels, 1 - levels)[is_resolved], rtol=2e-4
        )


@pytest.mark.slow
def test_in_float64_and_with_gradients(x64):
    quantile = lambda df: heads.StudentT(df, 1.0)(0.0).icdf(0.975)  # noqa: E731
    slope = (stats.t(3 + 1e-5).ppf(0.975) - stats.t(3 - 1e-5).ppf(0.975)) / 2e-5
    assert_allclose(
        jax.jit(jax.value_and_grad(quantile))(3.0), [stats.t(3).ppf(0.975), slope], 1e-6
    )
    ends = heads.StudentT(3.0, 1.0)(0.0).icdf(np.array([0, 1, 2, np.nan]))
    assert_allclose(ends, [-np.inf, np.inf, np.nan, np.nan])
    values = np.arange(0, 60, 7)
    assert_allclose(heads.Poisson()(3.0).cdf(values), stats.poisson(np.exp(3)).cdf(values), 1e-9)


SCALAR = [n for n, case in HEADS.items() if case.outputs and not case.step_shape]


@pytest.mark.slow
@pytest.mark.parametrize(
    "head",
    release_except(
        ["Gaussian", "Spline", "Categorical", "ZeroInflated", "PerPosition", "lambda positive"],
        SCALAR,
    ),
)
def test_residuals_are_independent_standard_normals(head):
    d = build("Window", head, 4, order=[2, 0, 3, 1])
    residuals = np.asarray(d.residuals(jax.random.key(1), d.sample(jax.random.key(0), (3000,))))
    assert min(stats.kstest(column, "norm").pvalue for column in residuals.T) > 1e-4
    assert_allclose(np.corrcoef(residuals.T), np.eye(4), atol=0.07)


def test_the_residual_of_a_count_rises_through_its_mass():
    head, counts = heads.Poisson(), np.arange(8)
    residuals = head.residual(head(jnp.log(3.0)), jnp.asarray(counts), 0.2)
    expected = stats.poisson.cdf(counts - 1, 3) + 0.2 * stats.poisson.pmf(counts, 3)
    assert_allclose(stats.norm.cdf(residuals), expected, rtol=1e-4)


def test_residuals_of_outliers_padding_and_vectors(key):
    assert_allclose(ar1(0.5, lengths=3).residuals(key, [1, 100, -50, 0]), [1, 99.5, -100, np.nan])
    d = ar1(0.0, 2).replace(head=heads.StudentT(50.0, 1.0))
    assert_allclose(
        d.residuals(key, [-20, 20]), stats.norm.isf(stats.t(50).sf(20)) * np.r_[-1, 1], 1e-5
    )
    with pytest.raises(NotImplementedError, match="scalar steps"):
        build("Window", "MultivariateGaussian", 2).residuals(key, Y.reshape(2, 2))
    d, x = build("Window", "lambda vector", 2), Y.reshape(2, 2)
    assert_allclose(d.residuals(key, x), x - d.conditionals(x).mean, rtol=1e-5)


@pytest.mark.slow
def test_extra_zeros_equal_numpyros(key):
    values, oracle = np.arange(6), dist.ZeroInflatedPoisson(special.expit(-0.5), 2.0)
    for d in (
        heads.ZeroInflated(heads.Poisson())([np.log(2), -0.5]),
        heads.ZeroInflated(lambda out: dist.Poisson(jnp.exp(out)), special.expit(-0.5))(np.log(2)),
    ):
        assert_allclose(d.log_prob(values), oracle.log_prob(values), rtol=1e-5)
        assert_allclose([d.mean, d.variance], [oracle.mean, oracle.variance], rtol=1e-5)
    gates = np.array([0, 0.1, 0.5, 1])
    d = AutoregressiveDistribution(
        networks.AR([], 1.5), heads.ZeroInflated(heads.Poisson(), gates), 1
    )
    assert d.sample(key, temperature=0)[:, 0].tolist() == [4, 4, 0, 0]
    assert_allclose(np.exp(d.log_prob([0])), gates + (1 - gates) * np.exp(-np.exp(1.5)), rtol=1e-5)
    with pytest.raises(ValueError, match="scalar counts that can be 0, but Gaussian"):
        ar1(0.5).replace(head=heads.ZeroInflated(heads.Gaussian(1.0), 0.1))


def test_a_residual_is_finite_however_far_out(key):
    d = AutoregressiveDistribution(networks.AR([]), lambda loc: dist.Laplace(loc), 3)
    expected = special.ndtri_exp(-np.array([70, 1e3, 1e12]) - np.log(2)) * [1, -1, -1]
    assert_allclose(d.residuals(key, [-70, 1e3, 1e12]), expected, rtol=1e-5)


def test_the_entropy_of_a_t_holds_for_any_degrees_of_freedom():
    df = np.array([0.5, 4, 49, 51, 1e4, 1e9])
    assert_allclose(heads.StudentT(df, 2.0)(0.0).entropy(), stats.t(df, 0, 2).entropy(), rtol=3e-5)

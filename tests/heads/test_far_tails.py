"""The value and the gradient of a censored step in float32, far out on both sides, by mpmath."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from mpmath import mp
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.distributions import transforms
from numpyro.infer.util import log_density
from scipy import stats

import ardist
from ardist import heads
from tests.catalog import release_except
from tests.heads import exact_tails as exact

OUT = np.array([1e4, 300, 40, 12, 6, 2, 0.5, 1e-4])
REAL = np.r_[-OUT, 0, OUT]
POSITIVE = np.array([1e-12, 1e-6, 1e-3, 0.1, 0.7, 1, 1.5, 4, 20, 150, 1e4, 1e7])
UNIT = np.array([1e-20, 1e-6, 0.01, 0.2, 0.5, 0.8, 0.99, 1 - 2**-20])
COUNTS = np.array([0, 1, 2, 3, 5, 9, 20, 60, 400, 10_000])


def head(part):
    return lambda *outputs: part(jnp.stack(outputs, -1))


def located(family, tails, values=REAL):
    return family, lambda x, loc, scale: tails((x - loc) / scale), [(0.5, 2)], 0.5 + 2 * values


def exact_two_normals(x, logit, loc, log_scale):
    members = (exact.normal((x - centre) / mp.exp(log_scale)) for centre in (loc, -loc))
    return exact.mixture([mp.exp(logit), 1], *members)


def exact_histogram(x, *logits):
    within = [
        exact.swapped(exact.of_hazard(-1 - x)) if x < -1 else (1, 0),
        *(
            (share := min(max((x - low) / width, 0), 1), 1 - share)
            for low, width in [(-1, 1), (0, 2)]
        ),
        exact.of_hazard(max(x - 2, 0) / 2),
    ]
    return exact.mixture(list(map(mp.exp, logits)), *within)


def exact_beta_binomial(k, a, b):
    return exact.classes([mp.binomial(40, i) * mp.beta(a + i, b + 40 - i) for i in range(41)], k)


def exact_hurdle(k, logit, tails):
    return exact.with_zeros(logit, exact.truncated(tails, 0, None, k))


def stack(*arrays):
    return jnp.stack(jnp.broadcast_arrays(*arrays), -1)


# For each: the distribution, its exact tails at `x`, some parameters, and the values of `x`.
FAMILIES = {
    "Normal": located(dist.Normal, exact.normal),
    "Cauchy": located(dist.Cauchy, exact.cauchy, np.r_[REAL, -1e12, 1e12]),
    "Laplace": located(dist.Laplace, exact.laplace),
    "Logistic": located(dist.Logistic, exact.logistic),
    "Gumbel": located(dist.Gumbel, lambda z: exact.of_hazard(mp.exp(-z))[::-1], REAL[2:]),
    "SoftLaplace": located(
        dist.SoftLaplace, lambda z: tuple(2 / mp.pi * mp.atan(mp.exp(s * z)) for s in (1, -1))
    ),
    "Levy": located(dist.Levy, lambda z: exact.folded(exact.normal, z**-0.5)[::-1], POSITIVE[2:]),
    "AsymmetricLaplace": (
        lambda scale, k: dist.AsymmetricLaplace(0.0, scale, k),
        lambda x, scale, k: exact.laplace(x / scale, k**2 / (1 + k**2), k, 1 / k),
        [(2, 3)],
        REAL,
    ),
    "AsymmetricLaplaceQuantile": (
        lambda scale, q: dist.AsymmetricLaplaceQuantile(0.0, scale, q),
        lambda x, scale, q: exact.laplace(x / scale, q, 1 / (1 - q), 1 / q),
        [(2, 0.9)],
        REAL,
    ),
    "StudentT": (
        dist.StudentT,
        lambda x, df, loc, scale: exact.student(df, (x - loc) / scale),
        [(0.5, 0, 2), (4, 0, 2), (300, 0, 2), (1e6, 0, 2)],
        REAL,
    ),
    "Exponential": (dist.Exponential, lambda x, rate: exact.of_hazard(rate * x), [(2,)], POSITIVE),
    "Weibull": (
        dist.Weibull,
        lambda x, scale, k: exact.of_hazard((x / scale) ** k),
        [(100, 1.5), (0.001, 1.5), (2, 0.3), (1, 4)],
        POSITIVE,
    ),
    "Gompertz": (
        dist.Gompertz,
        lambda x, k, rate: exact.of_hazard(k * mp.expm1(rate * x)),
        [(0.1, 2)],
        POSITIVE[:9],
    ),
    "Dagum": (
        dist.Dagum,
        lambda x, p, a, b: exact.of_hazard(p * mp.log1p((x / b) ** -a))[::-1],
        [(0.5, 8, 2)],
        POSITIVE,
    ),
    "LogNormal": (
        dist.LogNormal,
        lambda x, loc, scale: exact.normal((mp.log(x) - loc) / scale),
        [(1, 0.5)],
        POSITIVE,
    ),
    "Gamma": (
        dist.Gamma,
        lambda x, k, rate: exact.gamma(k, rate * x),
        [(0.01, 1), (0.5, 2), (3, 2), (40, 30), (3000, 3000)],
        POSITIVE,
    ),
    "Chi2": (dist.Chi2, lambda x, df: exact.gamma(df / 2, x / 2), [(3,)], POSITIVE),
    "InverseGamma": (
        dist.InverseGamma,
        lambda x, k, b: exact.gamma(k, b / x)[::-1],
        [(3, 2)],
        POSITIVE,
    ),
    "HalfNormal": (
        dist.HalfNormal,
        lambda x, s: exact.folded(exact.normal, x / s),
        [(2,)],
        POSITIVE,
    ),
    "HalfCauchy": (
        dist.HalfCauchy,
        lambda x, s: exact.folded(exact.cauchy, x / s),
        [(2,)],
        POSITIVE,
    ),
    "Folded": (
        lambda loc: dist.FoldedDistribution(dist.Normal(loc)),
        lambda x, loc: exact.folded(lambda x: exact.normal(x - loc), x),
        [(1.5,), (-20,)],
        POSITIVE,
    ),
    "Pareto": (
        dist.Pareto,
        lambda x, scale, k: exact.of_hazard(k * mp.log(x / scale)),
        [(1, 30)],
        1 + POSITIVE[2:],
    ),
    "power law": (
        dist.LowerTruncatedPowerLaw,
        lambda x, alpha, low: exact.of_hazard(-(1 + alpha) * mp.log(x / low)),
        [(-9, 1)],
        1 + POSITIVE[1:],
    ),
    "a falling transform": (
        lambda rate, scale: dist.TransformedDistribution(
            dist.Logistic(rate), transforms.AffineTransform(0.0, -scale)
        ),
        lambda x, loc, scale: exact.logistic(x / scale + loc),
        [(1, 2)],
        REAL,
    ),
    "Uniform": (
        dist.Uniform,
        lambda x, a, b: ((x - a) / (b - a), (b - x) / (b - a)),
        [(0, 1)],
        UNIT,
    ),
    "Beta": (
        dist.Beta,
        lambda x, a, b: exact.beta(a, b, x),
        [(0.1, 0.1), (0.05, 20), (2, 5), (300, 0.5), (2000, 2000)],
        UNIT,
    ),
    "Kumaraswamy": (
        dist.Kumaraswamy,
        lambda x, a, b: exact.of_hazard(-b * mp.log1p(-(x**a))),
        [(3, 20)],
        UNIT,
    ),
    "truncated below": (
        lambda loc, scale: dist.TruncatedNormal(loc, scale, low=0.0),
        lambda x, loc, s: exact.truncated(lambda x: exact.normal((x - loc) / s), 0, None, x),
        [(1, 2), (-3, 1), (30, 1)],
        POSITIVE,
    ),
    "truncated at infinity": (
        lambda loc: dist.TruncatedNormal(loc, low=0.0, high=np.inf),
        lambda x, loc: exact.truncated(lambda x: exact.normal(x - loc), 0, None, x),
        [(1,)],
        POSITIVE,
    ),
    "truncated above": (
        lambda loc: dist.TruncatedCauchy(loc, high=0.0),
        lambda x, loc: exact.truncated(lambda x: exact.cauchy(x - loc), None, 0, x),
        [(1,)],
        -POSITIVE,
    ),
    "truncated twice": (
        lambda loc, scale: dist.TruncatedNormal(loc, scale, low=0.0, high=1.0),
        lambda x, loc, s: exact.truncated(lambda x: exact.normal((x - loc) / s), 0, 1, x),
        [(0.3, 0.02), (2, 1), (0, 100)],
        UNIT,
    ),
    "truncated gamma": (
        lambda k, rate: dist.TruncatedGamma(k, rate, high=1.0),
        lambda x, k, rate: exact.truncated(lambda x: exact.gamma(k, rate * x), None, 1, x),
        [(3, 2)],
        UNIT,
    ),
    "MixtureSameFamily": (
        lambda logit, loc, log_scale: dist.MixtureSameFamily(
            dist.Categorical(logits=stack(logit, 0.0)),
            dist.Normal(stack(loc, -loc), jnp.exp(log_scale)[..., None]),
        ),
        exact_two_normals,
        [(1, 3, 0.2)],
        REAL,
    ),
    "MixtureGeneral": (
        lambda share, rate: dist.MixtureGeneral(
            dist.Categorical(stack(share, 1 - share)),
            [dist.Exponential(rate), dist.HalfNormal(rate)],
        ),
        lambda x, share, rate: exact.mixture(
            [share, 1 - share], exact.of_hazard(rate * x), exact.folded(exact.normal, x / rate)
        ),
        [(0.3, 2)],
        POSITIVE,
    ),
    "Poisson": (
        dist.Poisson,
        lambda k, m: exact.poisson(m, k),
        [(1e-6,), (4,), (400,), (9000,)],
        COUNTS,
    ),
    "NegativeBinomial2": (
        dist.NegativeBinomial2,
        lambda k, mean, r: exact.negative_binomial(mean, r, k),
        [(1e-5, 2), (3, 0.02), (20, 2), (400, 50), (9, 1e7), (1e6, 5)],
        COUNTS,
    ),
    "Geometric": (
        dist.Geometric,
        lambda k, p: exact.of_hazard(-(k + 1) * mp.log1p(-p)),
        [(1e-9,), (0.3,)],
        COUNTS,
    ),
    "Binomial": (
        lambda p: dist.Binomial(5000, p),
        lambda k, p: exact.beta(5000 - k, k + 1, 1 - p),
        [(1e-6,), (0.3,), (0.999,)],
        np.r_[COUNTS[:-1], 1400, 1499, 1519, 1800, 4990, 4999],
    ),
    "BetaBinomial": (
        lambda a, b: dist.BetaBinomial(a, b, 40),
        exact_beta_binomial,
        [(2, 30)],
        np.r_[COUNTS[:7], 39],
    ),
    "Bernoulli": (
        lambda logit: dist.Bernoulli(logits=logit),
        lambda k, logit: exact.logistic(-logit),
        [(-200,), (1,), (200,)],
        [0],
    ),
    "OrderedLogistic": (
        lambda loc: dist.OrderedLogistic(loc, np.array([-1.0, 0, 2])),
        lambda k, loc: exact.logistic([-1, 0, 2][int(k)] - loc),
        [(-200,), (1,), (200,)],
        [0, 1, 2],
    ),
    "ZeroInflatedPoisson": (
        dist.ZeroInflatedPoisson,
        lambda k, gate, mean: exact.with_zeros(mp.log(gate / (1 - gate)), exact.poisson(mean, k)),
        [(0.3, 4)],
        COUNTS,
    ),
    "HurdlePoisson": (
        dist.HurdlePoisson,
        lambda k, p, mean: exact_hurdle(k, mp.log(p / (1 - p)), lambda k: exact.poisson(mean, k)),
        [(0.3, 4)],
        COUNTS,
    ),
    "HurdleGamma": (
        dist.HurdleGamma,
        lambda x, p, k, rate: exact.with_zeros(mp.log(p / (1 - p)), exact.gamma(k, rate * x)),
        [(0.3, 2, 3)],
        POSITIVE,
    ),
    "heads.Gaussian": (
        head(heads.Gaussian()),
        lambda x, loc, log_scale: exact.normal((x - loc) / mp.exp(log_scale)),
        [(0.5, -1)],
        REAL,
    ),
    "heads.StudentT": (
        head(heads.StudentT()),
        lambda x, loc, log_s, log_df: exact.student(mp.exp(log_df), (x - loc) / mp.exp(log_s)),
        [(0, 1, 1), (0, 0, 5)],
        np.r_[REAL, -1e25, 1e25],
    ),
    "heads.GaussianMixture": (
        lambda logit, loc, s: head(heads.GaussianMixture(2))(logit, 0 * logit, loc, -loc, s, s),
        exact_two_normals,
        [(1, 3, 0.2), (-120, 3, 0)],
        REAL,
    ),
    "heads.Spline": (  # With zeros it is a normal. `test_spline.py` holds the spline to TFP's.
        lambda loc, log_scale: head(heads.Spline(2))(loc, log_scale, *[0 * loc] * 5),
        lambda x, loc, log_scale: exact.normal((x - loc) / mp.exp(log_scale)),
        [(0.5, -1)],
        REAL,
    ),
    "heads.Discretized": (
        head(heads.Discretized([-np.inf, -1, 0, 2, np.inf])),
        exact_histogram,
        [(-120, 0, 0.5, -120), (1, 0, 0.5, 2)],
        REAL,
    ),
    "heads.LogNormal": (
        head(heads.LogNormal()),
        lambda x, loc, log_scale: exact.normal((mp.log(x) - loc) / mp.exp(log_scale)),
        [(1, -1)],
        POSITIVE,
    ),
    "heads.Gamma": (
        head(heads.Gamma()),
        lambda x, log_mean, log_k: exact.gamma(mp.exp(log_k), x * mp.exp(log_k - log_mean)),
        [(0, -3), (1, 1), (0, 7)],
        POSITIVE,
    ),
    "heads.Poisson": (
        head(heads.Poisson()),
        lambda k, log_mean: exact.poisson(mp.exp(log_mean), k),
        [(-100,), (1.5,), (6,), (30,)],
        COUNTS,
    ),
    "heads.NegativeBinomial": (
        head(heads.NegativeBinomial()),
        lambda k, log_mean, log_r: exact.negative_binomial(mp.exp(log_mean), mp.exp(log_r), k),
        [(-100, 1), (3, -3), (6, 4), (2, 20), (40, 2)],
        COUNTS,
    ),
    "heads.ZeroInflated": (
        head(heads.ZeroInflated(heads.Poisson())),
        lambda k, log_mean, logit: exact.with_zeros(logit, exact.poisson(mp.exp(log_mean), k)),
        [(1.5, -1), (6, -120), (1, 120)],
        COUNTS,
    ),
    "heads.Hurdle": (
        head(heads.Hurdle(heads.Poisson())),
        lambda k, log_m, logit: exact_hurdle(k, logit, lambda k: exact.poisson(mp.exp(log_m), k)),
        [(1.5, -1), (6, -120), (-20, 0)],
        COUNTS,
    ),
    "heads.Hurdle of amounts": (
        head(heads.Hurdle(heads.LogNormal(0.5))),
        lambda x, loc, logit: exact.with_zeros(logit, exact.normal(2 * (mp.log(x) - loc))),
        [(1, -1)],
        POSITIVE,
    ),
    "heads.Categorical": (
        head(heads.Categorical(4)),
        lambda k, *logits: exact.classes(list(map(mp.exp, logits)), k),
        [(-200, 0, 0.5, -200)],
        [0, 1, 2],
    ),
    "heads.Bernoulli": (
        head(heads.Bernoulli()),
        lambda k, logit: exact.logistic(-logit),
        [(-200,), (1,), (200,)],
        [0],
    ),
    "heads.DiscretizedLogisticMixture": (
        lambda loc, log_scale: head(heads.DiscretizedLogisticMixture(1, 201))(loc, loc, log_scale),
        lambda k, loc, log_scale: exact.logistic(((k + 0.5) / 100 - 1 - loc) / mp.exp(log_scale)),
        [(0.1, -4), (0, -7)],
        [0, 90, 100, 110, 199],
    ),
}


def censored(d, x):
    """Returns `log P(X <= x)` and `log P(X > x)`, as `observe` scores censored values."""
    y, is_upper = np.stack([x, x + d.support.is_discrete]), np.array([[False], [True]])
    bounds = {"lower": np.where(is_upper, np.nan, y), "upper": np.where(is_upper, y, np.nan)}
    with handlers.trace() as trace:
        ardist.observe("y", d, y, **bounds)
    return trace["y"]["fn"].step_log_probs(y)


def exactly(tails, x, parameters):
    """Returns the two log tails by mpmath, and their derivatives in each parameter."""

    def logs(i=0, shift=0):
        shifted = [mp.mpf(float(p)) + shift * (i == j) for j, p in enumerate(parameters)]
        return np.array([mp.log(tail) for tail in tails(mp.mpf(float(x)), *shifted)])

    with mp.workdps(80):
        step = mp.mpf(10) ** -32
        slopes = [(logs(i, step) - logs(i, -step)) / (2 * step) for i in range(len(parameters))]
        return np.array([logs(), *slopes], float)


IN_CI = ["Normal", "Weibull", "Laplace", "Gamma", "Beta", "Binomial", "StudentT", "Poisson"]
IN_CI += ["NegativeBinomial2", "truncated below", "heads.GaussianMixture", "heads.Hurdle"]


@pytest.mark.slow(after=3)
@pytest.mark.parametrize("name", release_except(IN_CI, FAMILIES))
def test_the_value_and_the_gradient_of_both_tails(name):
    build, tails, settings, values = FAMILIES[name]
    x = np.tile(values, len(settings)).astype(np.float32)
    parameters = np.repeat(settings, len(values), 0).astype(np.float32).T

    def total(parameters):
        terms = censored(build(*parameters), x)
        return terms.sum(), terms

    slopes, terms = jax.jit(jax.grad(total, has_aux=True))(np.stack([parameters] * 2, 1))
    expected = np.stack([exactly(tails, *point) for point in zip(x, parameters.T)], -1)
    assert_allclose(terms, expected[0], rtol=1e-4, atol=1e-5)
    # A derivative is per relative change, so that a tiny parameter has no huge tolerance.
    units = np.where(parameters > 0, parameters, 1)[:, None]
    assert_allclose(slopes * units, expected[1:] * units, rtol=1e-3, atol=2e-4)


class Skewed(dist.Normal):
    def log_prob(self, value):
        return super().log_prob(value) + jnp.log(2 * self.cdf(value))


class SkewedWithTails(Skewed):
    def log_tails(self, value):
        below = 2 * jax.scipy.special.log_ndtr(value)
        return below, jnp.log(-jnp.expm1(below))


@pytest.mark.parametrize(
    ("d", "family"),
    [
        (dist.VonMises(0.0, 1.0), "VonMises"),
        (dist.BetaNegativeBinomial(2.0, 3.0, 4.0), "BetaNegativeBinomial"),
        (dist.BetaBinomial(1.0, 1.0, 10**6), "BetaBinomial"),
        (dist.TransformedDistribution(dist.Poisson(1.0), transforms.ExpTransform()), "Trans.*"),
        (Skewed(), "Skewed"),
        (dist.TransformedDistribution(Skewed(), transforms.ExpTransform()), "Skewed"),
    ],
)
def test_a_family_whose_tails_are_not_known_is_refused_by_name(d, family):
    with pytest.raises(NotImplementedError, match=f"Censoring needs both tails of a {family} "):
        censored(d, np.ones(1))


def test_a_class_may_give_its_own_tails():
    assert_allclose(np.exp(censored(SkewedWithTails(), np.zeros(1))), [[0.25], [0.75]], rtol=1e-6)


@pytest.mark.parametrize("d", [dist.LogNormal(), dist.Pareto(1.0, 2.0), dist.Weibull(1.0, 2.0)])
def test_a_bound_below_the_support_leaves_all_the_mass_above_it(d):
    assert censored(d, np.array([-1.0, 0])).tolist() == [[-np.inf] * 2, [0] * 2]


@pytest.mark.parametrize("last", [np.nan, 103], ids=["a gap", "censored"])
def test_a_step_that_is_not_scored_by_its_density_adds_no_nan_to_the_gradient(last):
    def score(loc):
        model = lambda: ardist.observe("y", dist.Gumbel(loc), np.array([99, last]), upper=103)  # noqa: E731
        return log_density(model, (), {}, {})[0]

    hazard = stats.gumbel_r.pdf(3) / stats.gumbel_r.sf(3)
    assert_allclose(jax.jit(jax.grad(score))(100.0), 1 - np.e + hazard * (last == 103), rtol=1e-5)


def test_a_mass_at_an_upper_bound_is_in_its_tail():
    assert censored(dist.HurdleGamma(0.3, 2.0, 1.0), np.zeros(1))[1] == 0


@pytest.mark.slow(after=1)
@pytest.mark.parametrize("name", ["Poisson", "NegativeBinomial2", "heads.Poisson"])
def test_the_tails_of_a_large_count_lose_no_digits_to_the_log_of_its_mean(name):
    log_mean = np.linspace(16, 16.6, 20, dtype=np.float32)
    mean, r = np.exp(log_mean.astype(float)).round(), 2.0**27
    parameters, oracle = {
        "Poisson": ([mean], stats.poisson(mean)),
        "NegativeBinomial2": ([mean, np.full(20, r)], stats.nbinom(r, r / (r + mean))),
        "heads.Poisson": ([log_mean], stats.poisson(np.exp(log_mean.astype(float)))),
    }[name]
    d = FAMILIES[name][0](*(jnp.stack([jnp.asarray(p)] * 2) for p in parameters))
    count = mean + 1000
    assert_allclose(np.exp(censored(d, count)), [oracle.cdf(count), oracle.sf(count)], atol=3e-4)

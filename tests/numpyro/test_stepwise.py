"""`observe` of a distribution of single steps, and censoring."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro.infer import MCMC, NUTS
from numpyro.infer.util import log_density
from scipy import stats

import ardist
from ardist import AutoregressiveDistribution, TimeSeries, filters, heads, networks
from tests.catalog import ar1, nuts
from tests.conjugate import at_point

NAN = np.nan


def density(d, y, **bounds):
    return log_density(lambda: ardist.observe("y", d, y, **bounds), (), {}, {})[0]


def test_gaps_and_padding_are_left_out_of_the_density_and_its_gradient():
    y, rates = np.array([[1, NAN, 3, 0], [2, 5, NAN, NAN]]), np.arange(1.0, 9).reshape(2, 4)
    value, gradient = jax.value_and_grad(lambda r: density(dist.Poisson(r), TimeSeries(y)))(rates)
    assert_allclose(value, np.nansum(stats.poisson.logpmf(y, rates)), rtol=1e-6)
    assert_allclose(gradient, np.nan_to_num(y / rates - 1), atol=1e-6)


def test_large_counts_keep_their_digits():
    assert_allclose(density(dist.Poisson(1e6), [1e6]), -7.8266939, rtol=1e-5)


def test_vector_steps_are_scored_by_the_entries_that_they_have():
    y, cov = np.array([[0, 1], [NAN, NAN], [2, 1]]), np.array([[1, 0.5], [0.5, 2]])
    d = dist.MultivariateNormal(np.zeros(2), cov)
    assert_allclose(density(d, y), stats.multivariate_normal.logpdf(y[::2], cov=cov).sum(), 1e-6)
    partial = np.array([[NAN, 1], [3, NAN]])
    for score in density, jax.jit(density):
        assert_allclose(score(d, partial), stats.norm.logpdf([1, 3], 0, [2**0.5, 1]).sum(), 1e-6)
    with pytest.raises(NotImplementedError, match="partly missing, but a Dirichlet"):
        density(dist.Dirichlet(np.ones(2)), [[0.5, NAN]])
    assert not np.isfinite(jax.jit(density)(dist.Dirichlet(np.ones(2)), np.array([[0.5, NAN]])))


@pytest.mark.parametrize(
    ("d", "y", "bounds", "message"),
    [
        (dist.Normal(np.zeros(2)), np.zeros((2, 3)), {}, r"value\[:, None\]"),
        (dist.Normal(np.zeros((4, 3))), np.zeros(3), {}, "must broadcast to the values' shape"),
        (dist.Poisson(1.0), [1, 2.5], {}, "holds 2.5, which is outside the support"),
        (dist.Normal(np.array([0, NAN]), validate_args=False), [1, NAN], {}, "nan_to_num"),
        (dist.Normal(), [1, 2], {"lower": 3, "upper": 2}, "must be below `upper`"),
        (dist.Normal(), np.zeros((2, 3)), {"upper": [1, 2]}, r"bound\[:, None\]"),
    ],
)
def test_mistakes_are_named(d, y, bounds, message):
    with pytest.raises(ValueError, match=message):
        density(d, y, **bounds)


FAMILIES = {
    "normal": (dist.Normal(2.0, 0.5), stats.norm(2, 0.5)),
    "t": (dist.StudentT(4.0, 2.0, 0.5), stats.t(4, 2, 0.5)),
    "log-normal": (dist.LogNormal(1.0, 0.5), stats.lognorm(0.5, scale=np.e)),
    "gamma": (dist.Gamma(3.0, 2.0), stats.gamma(3, scale=0.5)),
    "Poisson": (dist.Poisson(3.0), stats.poisson(3)),
    "negative binomial": (dist.NegativeBinomial2(3.0, 2.0), stats.nbinom(2, 0.4)),
    "binomial": (dist.Binomial(12, 0.3), stats.binom(12, 0.3)),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_censored_value_has_the_probability_of_its_tail(name):
    """For a normal, this is the Tobit likelihood. The last bound is far out."""
    (family, reference), y = FAMILIES[name], np.array([1, 3, 4, NAN, 7, 2, 10])
    upper, is_count = [NAN, 5, 4, 4, 5, 9, 10], family.support.is_discrete
    exact = (reference.logpmf if is_count else reference.logpdf)([3, 2]).sum()
    expected = reference.logcdf(1) + exact + reference.logsf(np.array([4, 5, 10]) - is_count).sum()
    log_prob = jax.jit(lambda family: density(family, y, lower=1, upper=upper))(family)
    assert_allclose(log_prob, expected, rtol=2e-5)


def test_a_bound_that_has_ids_and_times_is_matched_by_them():
    y = TimeSeries(np.full((2, 3), 3.0), time=[2001, 2002, 2003], id=["a", "b"])
    stock = TimeSeries(np.array([[3, 9], [9, 2.0]]), time=[2003, 2004], id=["b", "a"])
    expected = 5 * stats.norm.logpdf(3) + stats.norm.logsf(3)
    assert_allclose(density(dist.Normal(), y, upper=stock), expected, rtol=1e-6)
    with pytest.raises(ValueError, match=r"`upper` is for the series \['a', 'c'\]"):
        density(dist.Normal(), y, upper=TimeSeries(y.values, id=["a", "c"]))


COUNTS = {
    "Poisson": (dist.Poisson, stats.poisson),
    "negative binomial": (
        lambda mean: dist.NegativeBinomial2(mean, 2.0),
        lambda mean: stats.nbinom(2, 2 / (2 + mean)),
    ),
}


@pytest.mark.slow(after=1)
@pytest.mark.parametrize("name", COUNTS)
def test_a_censored_count_has_the_gradient_of_its_tail_on_both_sides_of_the_mean(name):
    """The first value is at most its bound, and the second at least its bound."""
    family, reference = COUNTS[name]
    ranges = {1: (0.01, 30), 3: (0.1, 30), 5: (0.5, 40), 35: (10, 90), 400: (300, 500)}
    bounds = np.repeat(list(ranges), 25).astype(float)
    means = np.concatenate([np.geomspace(low, high, 25) for low, high in ranges.values()])

    def total(means):
        sides = {"lower": np.c_[bounds, NAN * bounds], "upper": np.c_[NAN * bounds, bounds]}
        return density(family(means), np.c_[bounds, bounds], **sides)

    def log_tails(means):
        return np.c_[reference(means).logcdf(bounds), reference(means).logsf(bounds - 1)]

    expected = (log_tails(means * (1 + 1e-6)) - log_tails(means * (1 - 1e-6))) / 2e-6
    gradients = means[:, None] * jax.jit(jax.grad(total))(np.c_[means, means])
    assert_allclose(gradients, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_a_censored_t_has_a_gradient_where_its_location_is_the_bound():
    locs = np.array([0, 0, 1e-20, -1e-4, 1e-3, 0.5])
    sides = {"lower": [0, NAN, NAN, NAN, NAN, NAN], "upper": [NAN, 0, 0, 0, 0, 0]}
    gradient = jax.jit(jax.grad(lambda at: density(dist.StudentT(4.0, at, 2.0), 0 * locs, **sides)))
    reference = stats.t(4, locs, 2)
    assert_allclose(
        gradient(locs), [-1, 1, 1, 1, 1, 1] * reference.pdf(0) / reference.sf(0), rtol=1e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "d",
    [ar1(0.8, 3), AutoregressiveDistribution(filters.SARIMA(1.0, ar=0.8), event_shape=3)],
    ids=["AR", "SARIMA"],
)
def test_a_censored_value_that_feeds_later_steps_is_latent(d):
    def model():
        ardist.observe("y", d, np.array([1, 1.5, 2]), upper=[NAN, 1.5, NAN])

    draws, sd = nuts(model, draws=4000).get_samples()["y_missing"], np.sqrt(0.6097561)
    expected = stats.truncnorm((1.5 - 1.4634146) / sd, np.inf, 1.4634146, sd)
    assert draws.min() >= 1.5
    assert_allclose([draws.mean(), draws.std()], [expected.mean(), expected.std()], atol=0.04)


@pytest.mark.slow
def test_censored_counts_follow_their_enumerated_posterior(key):
    network = networks.Transformed(networks.AR([0.6], 0.6), jnp.log1p)
    d = AutoregressiveDistribution(network, heads.Poisson(), 5)

    def model():
        numpyro.sample("unused", dist.Normal())
        ardist.observe("y", d, np.array([2, 4, 4, 1, 3]), lower=[NAN] * 3 + [1, NAN], upper=4)

    mcmc = MCMC(ardist.GapGibbs(NUTS(model)), num_warmup=100, num_samples=6000, progress_bar=False)
    mcmc.run(key)
    values = np.array(list(itertools.product([2], range(4, 25), range(4, 25), range(2), [3])))
    means = np.exp(0.6 + 0.6 * np.log1p(np.c_[0 * values[:, 0], values[:, :-1]]))
    weights = stats.poisson.pmf(values, means).prod(1)
    expected = weights @ values[:, 1:4] / weights.sum()
    assert_allclose(mcmc.get_samples()["y_missing"].mean(0), expected, atol=0.1)


def test_a_censored_count_is_recorded_beyond_a_fractional_bound():
    def model(y):
        rate = jnp.exp(numpyro.sample("log_rate", dist.Normal()))
        ardist.observe("y", dist.Poisson(rate), y, lower=1.5, upper=4.5)

    for log_rate, recorded in (5.0, 5), (-20.0, 1):
        posterior = at_point(model, np.array([1.0, 5, 2]), values={"log_rate": log_rate})
        assert (ardist.to_arviz(posterior)["posterior_predictive"]["y"] == recorded).all()

import pickle
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro.distributions import biject_to
from scipy import stats
from tensorflow_probability.substrates import jax as tfp

import ardist
from ardist import AutoregressiveDistribution, heads, networks
from tests.catalog import Y, ar1, shift

tfd = tfp.distributions
# A head, its first step in SciPy, and a value outside its support.
HEADS = {
    "Normal": (lambda out: tfd.Normal(out, 2.0), stats.norm(0, 2), np.inf),
    "Gamma": (lambda out: tfd.Gamma(2.0, jnp.exp(out)), stats.gamma(2), -1),
    "Beta": (lambda out: tfd.Beta(2.0, 3 + out), stats.beta(2, 3), 1.5),
    "Uniform": (lambda out: tfd.Uniform(out - 1, out + 1), stats.uniform(-1, 2), 1.5),
    "Poisson": (lambda out: tfd.Poisson(log_rate=out), stats.poisson(1), 0.5),
    "Bernoulli": (lambda out: tfd.Bernoulli(out), stats.bernoulli(0.5), 2),
    "Categorical": (lambda out: tfd.Categorical(out * jnp.arange(3)), stats.randint(0, 3), -1),
    "Mixture": (
        lambda out: tfd.MixtureSameFamily(tfd.Categorical([out, 0]), tfd.Exponential([2.0, 2])),
        stats.expon(scale=0.5),
        -1,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", HEADS)
def test_a_tfp_head_has_the_right_support_and_dtype(name, key):
    head, first, outside = HEADS[name]
    d = AutoregressiveDistribution(networks.AR([0.1]), head, 2)
    x, is_discrete = d.sample(key), hasattr(first, "pmf")
    assert (x.dtype == np.int32) == d.support.is_discrete == is_discrete
    assert d.has_rsample == (not is_discrete and name != "Mixture")
    expected = (first.logpmf if is_discrete else first.logpdf)(x[0])
    assert_allclose([d.step_log_probs(x)[0], d.conditionals(x).log_prob(x)[0]], expected, rtol=1e-5)
    assert jax.jit(d.log_prob)(jnp.array([outside, x[1]])) == -np.inf
    if name in ("Gamma", "Beta", "Mixture"):
        assert not d.support(jnp.array([outside, x[1]]))
        assert np.isfinite(d.log_prob(biject_to(d.support)(jnp.array([-4.0, 4]))))


@pytest.mark.parametrize(("low", "high"), [(0.0, np.inf), (-np.inf, 3.0)])
def test_a_truncated_normal_with_one_bound(low, high):
    d, y = ar1(0.5).replace(head=lambda out: tfd.TruncatedNormal(out, 1.0, low, high)), np.abs(Y)
    means = np.r_[0, y[:-1]] / 2
    expected = stats.truncnorm.logpdf(y, low - means, high - means, means)
    assert_allclose(d.step_log_probs(y), expected, rtol=1e-5)


@pytest.mark.slow
def test_a_vector_tfp_head_passes_the_checks(key):
    head = lambda loc: tfd.MultivariateNormalDiag(loc, jnp.array([1.0, 2]))  # noqa: E731
    assert AutoregressiveDistribution(networks.VAR(np.tri(2)[None] / 2), head, (3, 2)).check(key)


def test_log_prob_equals_tfps_own_autoregressions():
    y = jnp.asarray(Y)
    steps = lambda x: tfd.Independent(tfd.Normal(0.5 * shift(x), 1.0), 1)  # noqa: E731
    chain = tfd.MarkovChain(tfd.Normal(0.0, 1.0), lambda _, x: tfd.Normal(0.5 * x, 1.0), 4)
    for oracle in (tfd.Autoregressive(steps, jnp.zeros(4)), chain):
        assert_allclose(ardist.to_tfp(ar1(0.5)).log_prob(y), oracle.log_prob(y), rtol=1e-6)


def hmc(log_prob, start, key, bijector):
    kernel = tfp.mcmc.HamiltonianMonteCarlo(log_prob, 0.15, 6)
    kernel = tfp.mcmc.TransformedTransitionKernel(kernel, bijector)
    run = lambda: tfp.mcmc.sample_chain(3000, start, kernel=kernel, trace_fn=None, seed=key)  # noqa: E731
    return np.asarray(jax.jit(run)())[200:]


@pytest.mark.slow
def test_as_a_likelihood_in_a_joint_distribution(key):
    @tfd.JointDistributionCoroutineAutoBatched
    def joint():
        phi = yield tfd.Normal(0.0, 1.0, name="phi")
        yield ardist.to_tfp(ar1(phi))

    draws = joint.sample(3, seed=key)
    expected = stats.norm.logpdf(draws[0]) + ar1(draws[0]).log_prob(draws[1])
    assert_allclose(joint.log_prob(draws), expected, rtol=1e-5)
    phi = hmc(lambda phi: joint.log_prob(phi, jnp.asarray(Y)), 0.0, key, tfp.bijectors.Identity())
    assert_allclose([phi.mean(), phi.std()], [2.5 / 6.25, 0.4], atol=0.04)


def test_as_a_positive_latent(key):
    network = networks.Transformed(networks.AR([0.8]), jnp.log)
    d = ardist.to_tfp(AutoregressiveDistribution(network, lambda loc: dist.LogNormal(loc, 0.5), 2))
    logs = np.log(hmc(d.log_prob, jnp.ones(2), key, d.experimental_default_event_space_bijector()))
    assert_allclose([logs.mean(0), logs.var(0)], [[0, 0], [0.25, 0.41]], atol=0.06)


def test_as_a_pytree_with_batch_axes(key):
    d = jax.jit(lambda d: d)(pickle.loads(pickle.dumps(ardist.to_tfp(ar1([0.1, 0.5])))))
    assert d.sample((5, 3), seed=key).shape == (5, 3, 2, 4)
    assert_allclose(d.log_prob(Y), ar1([0.1, 0.5]).log_prob(Y))
    assert_allclose(
        jax.vmap(lambda phi: ardist.to_tfp(ar1(phi)))(jnp.array([0.1, 0.5])).log_prob(Y),
        d.log_prob(Y),
    )
    bits = ardist.to_tfp(ar1(0.5, 1, validate_args=False).replace(head=heads.Bernoulli()))
    assert bits.dtype == np.int32 and bits.log_prob([0.5]) == -np.inf


def test_a_missing_tfp_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_probability.substrates.jax", None)
    monkeypatch.delitem(sys.modules, "ardist._tfp.adapter", raising=False)
    with pytest.raises(ImportError, match=r"tfp-nightly.*0\.25"):
        ardist.to_tfp(ar1(0.5))

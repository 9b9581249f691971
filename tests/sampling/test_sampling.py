import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose
from scipy import stats

from ardist import AutoregressiveDistribution, heads, networks
from tests.catalog import ar1, build, shift


def bare(d):
    return d.replace(network=lambda x: d.network(x))


def limit_cycle(window):
    a, b = window
    return 1.9 * a - 0.95 * b + 0.15 * (a - a**3)


@pytest.mark.parametrize("wrap", [lambda d: d, bare])
def test_the_draw_is_fed_back_and_not_the_mean(wrap, key):
    draws = wrap(ar1(0.8)).sample(key, (100_000,))
    assert_allclose(draws.var(0), [1, 1.64, 2.0496, 2.311744], rtol=0.02)


def test_guesses_that_overflow_do_not_reach_the_settled_steps(key, x64):
    """The cubic explodes from a wrong start, and a masked product spreads NaN to every row."""
    cached = AutoregressiveDistribution(
        networks.Window(limit_cycle, 2), heads.Gaussian(0.02), 150, prefix=[1.0, 0.95]
    )
    masks = np.stack([np.eye(152, k=-1), np.eye(152, k=-2)])
    masked = cached.replace(network=lambda x: limit_cycle(masks @ x + 0 * jnp.exp(x**2).sum()))
    assert_allclose(masked.sample(key), cached.sample(key), atol=1e-8, equal_nan=False)


def test_a_series_that_really_overflows_ends_and_keeps_its_start(key):
    cached = ar1(1e10, 8, validate_args=False)
    masked = cached.replace(network=lambda x: 1e10 * (np.eye(8, k=-1) @ x))
    x = masked.sample(key)
    assert_allclose(x[:4], cached.sample(key)[:4], rtol=1e-5)
    assert not np.isfinite(x[5:]).any()


def test_a_forgetful_function_settles_in_far_fewer_passes_than_steps(key):
    passes = []

    def network(x):
        jax.debug.callback(lambda: passes.append(1))
        return 0.5 * shift(x)

    x = ar1(0.0, 2000).replace(network=network).sample(key)
    assert_allclose(x, ar1(0.5, 2000).sample(key), atol=1e-5)
    assert len(passes) < 100


@pytest.mark.slow
def test_draws_of_a_plain_function_have_the_right_derivatives(key, x64):
    def draw(weight, scale, prefix, wrap=bare):
        network = networks.Window(lambda w: jnp.sin(weight @ w), 2)
        d = AutoregressiveDistribution(network, heads.Gaussian(scale), 6, prefix=prefix)
        return wrap(d).sample(key, (2,))

    args = jnp.array([0.9, -0.4]), 0.5, jnp.ones(1)
    check_grads(jax.jit(draw), args, order=1)
    second = [
        jax.jit(jax.hessian(lambda w, f=f: draw(w, *args[1:], f).sum()))(args[0])
        for f in (bare, lambda d: d)
    ]
    assert_allclose(*second, rtol=1e-9)


@pytest.mark.parametrize("network", ["AR", "Window", "Recurrent", "Markov", "module"])
def test_the_program_does_not_grow_with_the_steps(network, key):
    head = "Categorical" if network == "Markov" else "Gaussian(scale)"

    def size(steps):
        return jax.jit(build(network, head, steps).sample).lower(key).as_text().count("\n")

    assert size(10_000) <= size(100)


class RunningMean(networks.AbstractNetwork):
    """A user's network with a cache of its own."""

    traits = networks.Traits(has_cache=True)

    def __call__(self, x):
        return shift(jnp.cumsum(x) / jnp.arange(1, len(x) + 1))

    def prefill(self, prefix, rows):
        return prefix.sum()

    def predict(self, cache, t):
        return cache / jnp.maximum(t, 1), cache

    def absorb(self, cache, t, value):
        return cache + value


def test_a_users_cache_is_used_and_agrees_with_the_full_pass(key):
    class CacheOnly(RunningMean):
        def __call__(self, x):
            return jnp.full_like(x, jnp.nan)

        predict = RunningMean.predict  # which says that the cache is still this class's

    d = ar1(0.0).replace(network=RunningMean())
    assert_allclose(d.log_prob([1, 2, 3, 4]), -7.8007541, rtol=1e-6)
    means = [d.replace(prefix=[1, 2, 3, 4][:t]).sample(key, temperature=0)[0] for t in range(4)]
    assert_allclose(stats.norm.logpdf([1, 2, 3, 4], means).sum(), -7.8007541, rtol=1e-6)
    assert_allclose(d.replace(network=CacheOnly()).sample(key), bare(d).sample(key), rtol=1e-5)


def test_old_style_keys_work():
    assert ar1(0.5).sample(jax.random.PRNGKey(0), (2, 3)).shape == (2, 3, 4)

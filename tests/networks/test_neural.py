"""Tests what each neural network can see, its cache, and its checks of sizes."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.contrib.module import eqx_module, random_eqx_module
from numpyro.infer.util import log_density

from ardist import AutoregressiveDistribution, heads, networks

KEY = jax.random.key(0)
BUILDERS = {
    "MADE": lambda **sizes: networks.MADE(12, 2, width=5, depth=2, **sizes, key=KEY),
    "CausalConv": lambda **sizes: networks.CausalConv(
        2, width=6, dilations=[1, 3, 9], kernel_size=3, **sizes, key=KEY
    ),
    "PixelCNN": lambda **sizes: networks.PixelCNN((2, 2, 3), 2, width=6, depth=1, **sizes, key=KEY),
    "Transformer": lambda **sizes: networks.Transformer(
        2, width=6, depth=2, num_heads=2, max_steps=12, **sizes, key=KEY
    ),
    "GRU": lambda **sizes: networks.GRU(2, width=6, **sizes, key=KEY),
}
each_network = pytest.mark.parametrize("name", BUILDERS)


def scrambled(network):
    """Redraws every weight, as an optimiser or a prior might. A mask held as floats would break."""
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda a: jnp.asarray(rng.normal(size=a.shape) / 3), network)


def dependence(fn, x):
    """Returns a matrix whose entry `[t, s]` is True if row `t` of `fn(x)` depends on `x[s]`."""
    jacobian = np.asarray(jax.jit(jax.jacfwd(fn))(x))
    return (jacobian.reshape(len(jacobian), 2, len(x), -1) != 0).any((1, 3))


@pytest.mark.slow
@each_network
def test_a_row_reads_every_earlier_value_and_the_context_and_nothing_later(name):
    network = scrambled(BUILDERS[name](in_size=2, covariate_size=1, context_size=1))
    x, covariates, context = jnp.split(jax.random.normal(KEY, (12, 4)), [2, 3], 1)
    context = context[0]
    assert_array_equal(dependence(lambda x: network(x, covariates, context), x), np.tri(12, k=-1))
    by_covariates = dependence(lambda c: network(x, c, context), covariates)
    assert by_covariates.diagonal().all() and not np.triu(by_covariates, 1).any()
    assert dependence(lambda c: network(x, covariates, c), context).all()


def test_the_convolution_sees_exactly_its_receptive_field():
    network = scrambled(networks.CausalConv(2, width=4, dilations=[1, 2, 4], key=KEY))
    assert_array_equal(dependence(network, jnp.ones(12)), np.tri(12, k=-1) - np.tri(12, k=-9))


def test_pixelcnn_has_no_blind_spot():
    network = scrambled(networks.PixelCNN((5, 7), 2, width=4, depth=3, key=KEY))
    is_visible = dependence(network, jnp.ones(35))[4 * 7 + 3]
    assert_array_equal(is_visible, np.arange(35) < 4 * 7 + 3)


@pytest.mark.slow
def test_a_made_with_a_hundred_direct_lags_can_be_closed_over():
    network, x = networks.MADE(200, 2, width=2, depth=1, key=KEY), jnp.sin(jnp.arange(200.0))
    assert len(network.direct) == 100
    assert_allclose(jax.jit(lambda x: network(x))(x), network(x), atol=1e-5)


LONG = {
    "MADE, narrow": lambda: networks.MADE(300, 2, width=37, depth=2, key=KEY),
    "MADE, wide": lambda: networks.MADE(300, 2, width=600, depth=1, key=KEY),
    "CausalConv": BUILDERS["CausalConv"],
    "PixelCNN": lambda: networks.PixelCNN((10, 10, 3), 2, width=4, depth=2, key=KEY),
    "Transformer": lambda: networks.Transformer(
        2, width=4, depth=2, num_heads=2, max_steps=300, key=KEY
    ),
    # Wide enough that a step splits its products, except those with an odd number of inputs.
    "Transformer, wide": lambda: networks.Transformer(
        2, width=301, depth=1, num_heads=7, max_steps=300, key=KEY
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LONG)
def test_the_cache_holds_across_blocks_lines_and_stages(name, key):
    prefix = np.random.default_rng(0).normal(size=19)
    d = AutoregressiveDistribution(LONG[name](), heads.Gaussian(), 281, prefix=prefix)
    x = d.sample(key)
    steps = d.conditionals(x)
    assert_allclose((x - steps.loc) / steps.scale, jax.random.normal(key, (281,)), atol=1e-4)


@pytest.mark.slow(after=1)
@pytest.mark.parametrize(
    ("name", "argument"),
    [("MADE", "size"), ("PixelCNN", "image_shape"), ("Transformer", "max_steps")],
)
def test_too_many_rows_is_an_error(name, argument):
    d = AutoregressiveDistribution(BUILDERS[name](), heads.Gaussian(), 10)
    with pytest.raises(ValueError, match=f"room for 12 rows, set by `{argument}`.* make 13"):
        d.forecast(np.zeros(10), 3)


@each_network
def test_inputs_must_match_the_sizes(name):
    with pytest.raises(ValueError, match="Build it with `context_size=3`"):
        AutoregressiveDistribution(BUILDERS[name](), heads.Gaussian(), 4, context=np.ones(3))
    with pytest.raises(ValueError, match="has no `covariates`"):
        AutoregressiveDistribution(BUILDERS[name](covariate_size=2), heads.Gaussian(), 4)
    with pytest.raises(ValueError, match="the head is continuous"):
        AutoregressiveDistribution(BUILDERS[name](vocab_size=2), heads.Gaussian(), 4)


@pytest.mark.slow
@each_network
def test_numpyros_module_helpers_take_the_network_as_it_is(name):
    network, y = BUILDERS[name](), np.linspace(-1, 1, 12)

    def model(register):
        d = AutoregressiveDistribution(register(), heads.Gaussian(), 12)
        numpyro.sample("y", d, obs=y)

    other_network = scrambled(network)
    expected = AutoregressiveDistribution(other_network, heads.Gaussian(), 12).log_prob(y)
    params = {"net$params": eqx.filter(other_network, eqx.is_inexact_array)}
    total, _ = log_density(model, (lambda: eqx_module("net", network),), {}, params)
    assert_allclose(total, expected, rtol=1e-5)

    draws = {
        f"net/{jax.tree_util.keystr(path)[1:]}": weight
        for path, weight in jax.tree.leaves_with_path(other_network)
    }
    register_with_prior = lambda: random_eqx_module("net", network, dist.Normal())  # noqa: E731
    total, _ = log_density(model, (register_with_prior,), {}, draws)
    prior = sum(dist.Normal().log_prob(a).sum() for a in draws.values())
    assert_allclose(total, expected + prior, rtol=1e-5)

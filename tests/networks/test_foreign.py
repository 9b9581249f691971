"""Tests networks from other libraries, as likelihoods and as samplers."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from flax import linen
from jax.tree_util import Partial
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.contrib.module import flax_module, nnx_module, random_flax_module, random_nnx_module
from numpyro.infer import SVI, Predictive, Trace_ELBO
from numpyro.infer.autoguide import AutoDelta
from numpyro.nn import AutoregressiveNN
from scipy import stats

import ardist
from ardist import AutoregressiveDistribution, heads, networks
from tests.catalog import ar1, shift

KEY = jax.random.key(0)
DATA = np.asarray(ar1(0.8, 200).sample(KEY))
SLOPE = DATA[1:] @ DATA[:-1] / (DATA[:-1] @ DATA[:-1])


@cache
def nnx_network():
    # Flax 0.12.12 has an NNX that does not import on JAX 0.12.2.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Network(nnx.Module):
        def __init__(self):
            self.linear = nnx.Linear(1, 1, use_bias=False, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return self.linear(shift(x)[:, None])

    with jax.ensure_compile_time_eval():
        return Network()


class Linen(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.Dense(1, use_bias=False)(shift(x)[:, None])


def assert_is_the_fitted_ar1(d, draws):
    assert_allclose(d.log_prob(DATA), ar1(SLOPE, 200).log_prob(DATA), atol=0.02)
    errors = draws[:, 1:] - SLOPE * draws[:, :-1]
    assert abs(errors.std() - 1) < 0.03


@pytest.mark.parametrize(
    "build", [nnx_network, lambda: Partial(Linen().apply, Linen().init(KEY, DATA))]
)
def test_a_plain_module_is_fitted_saved_and_sampled(build, tmp_path):
    d = AutoregressiveDistribution(build(), heads.Gaussian(1.0), 200)
    ardist.save(tmp_path / "d", ardist.fit(KEY, d, DATA, trainable="network", progress=False)[0])
    d = ardist.load(tmp_path / "d", d)
    assert_is_the_fitted_ar1(d, d.sample(KEY, (50,)))


HELPERS = {
    "nnx_module": lambda: nnx_module("net", nnx_network()),
    "random_nnx_module": lambda: random_nnx_module("net", nnx_network(), dist.Normal(0, 10)),
    "flax_module": lambda: flax_module("net", Linen(), input_shape=(200,)),
    "random_flax_module": lambda: random_flax_module(
        "net", Linen(), dist.Normal(0, 10), input_shape=(200,)
    ),
}


# NNX imports only on the older Python of CI, which leaves out the slow tests.
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if "nnx" in name else pytest.mark.slow) for name in HELPERS],
)
def test_through_numpyros_module_helpers(name):
    def build():
        return AutoregressiveDistribution(HELPERS[name](), heads.Gaussian(1.0), 200)

    def model(y=None):
        numpyro.sample("y", build(), obs=y)

    guide = AutoDelta(model) if name.startswith("random") else lambda y=None: None
    svi = SVI(model, guide, numpyro.optim.Adam(0.05), Trace_ELBO())
    params = svi.run(KEY, 300, DATA, progress_bar=False).params
    draws = Predictive(model, guide=guide, params=params, num_samples=50)(KEY)["y"]
    values = {site.removesuffix("_auto_loc"): value for site, value in params.items()}
    assert_is_the_fitted_ar1(handlers.substitute(handlers.seed(build, 0), values)(), draws)


@pytest.mark.slow
def test_numpyros_masked_network_with_its_permutation():
    order = np.array([2, 0, 3, 1])
    init, apply = AutoregressiveNN(4, [16], permutation=order)
    params = init(KEY, (4,))[1]
    network = networks.Reordered(Partial(apply, params), order)
    d = AutoregressiveDistribution(network, heads.Gaussian(), 4, order=order)
    x = d.sample(KEY)
    loc, log_scale = apply(params, x)
    assert_allclose(d.step_log_probs(x), stats.norm(loc, np.exp(log_scale)).logpdf(x), rtol=1e-5)
    assert d.check(KEY).passed
    with pytest.raises(ValueError, match="Pass the same `order` to both"):
        d.replace(order=None)


def test_reordered_passes_the_prefix_and_covariates_in_stored_position():
    def network_in_stored_position(x, covariates):
        return covariates[:, 0] + jnp.array([0, x[3], x[1], x[0]])

    network = networks.Reordered(network_in_stored_position, [2, 0, 1])
    inputs = {"order": [2, 0, 1], "prefix": [5], "covariates": [[0], [10], [20], [30]]}
    d = AutoregressiveDistribution(network, heads.Gaussian(1.0), 3, **inputs)
    assert d.conditionals([1, 2, 3]).loc.tolist() == [13, 21, 35]

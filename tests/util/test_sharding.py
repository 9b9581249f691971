import re
from functools import partial

import equinox as eqx
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose
from numpyro.infer.util import log_density

import ardist
from ardist import AutoregressiveDistribution, heads, networks
from ardist._fit.train import ADAM, _epoch
from tests.catalog import NETWORKS, ar1, build, nuts, release_except, slow_unless_oldest

Y = np.asarray(ar1(0.8, 21).sample(jax.random.key(1), (64,)))
LENGTHS = np.arange(64) % 16 + 5


@pytest.fixture(params=release_except([AxisType.Explicit], [AxisType.Auto, AxisType.Explicit]))
def mesh(request):
    return jax.make_mesh((4,), ("series",), axis_types=(request.param,))


def splitter(mesh):
    return lambda array: jax.device_put(array, NamedSharding(mesh, PartitionSpec("series")))


def collectives(lowered):
    return set(
        re.findall(r"all-\w+(?:-all)?(?=\()|collective-permute", lowered.compile().as_text())
    )


def panel(split=np.asarray):
    network = networks.GRU(2, width=4, key=jax.random.key(0))
    arguments = {"prefix": split(Y[:, :1]), "lengths": split(LENGTHS)}
    return AutoregressiveDistribution(network, heads.Gaussian(), 20, **arguments), split(Y[:, 1:])


@slow_unless_oldest
def test_scores_and_draws_stay_on_their_devices(mesh, key):
    both = jax.jit(lambda d, y: (d.log_prob(y), d.sample(key)))
    sharded_inputs = panel(splitter(mesh))
    assert collectives(both.lower(*sharded_inputs)) == set()
    for split, unsplit in zip(both(*sharded_inputs), both(*panel())):
        assert [len(shard.data) for shard in split.addressable_shards] == [16] * 4
        assert_allclose(split, unsplit, rtol=1e-5, atol=1e-5)


@pytest.mark.slow
def test_each_device_draws_for_its_own_keys(mesh, key):
    sizes = {"width": 8, "depth": 1, "num_heads": 2, "max_steps": 6}
    d = AutoregressiveDistribution(networks.Transformer(2, **sizes, key=key), heads.Gaussian(), 6)
    keys = jax.random.split(key, 16)
    sample = jax.jit(lambda d, keys: jax.vmap(d.sample)(keys))
    assert collectives(sample.lower(d, splitter(mesh)(keys))) == set()
    split = sample(d, splitter(mesh)(keys))
    assert [len(shard.data) for shard in split.addressable_shards] == [4] * 4
    assert_allclose(split, [d.sample(key) for key in keys], rtol=1e-5, atol=1e-5)


@pytest.mark.slow
def test_fit_sums_gradients_and_moves_no_rows(mesh, key, monkeypatch):
    options, calls = {"batch_size": 16, "max_epochs": 3, "progress": False}, []
    expected = ardist.fit(key, *panel(), validation=0, **options)[1]["train"]
    losses = ardist.fit(key, *panel(splitter(mesh)), validation=0, **options)[1]["train"]
    assert_allclose(losses, expected, 1e-5)
    monkeypatch.setattr(
        "ardist._fit.train._epoch", lambda *args: calls.append(args) or _epoch(*args)
    )
    assert ardist.fit(key, *panel(splitter(mesh)), **options)[1]["validation"]
    assert calls[0][0] is ADAM and collectives(_epoch.lower(*calls[0])) == {"all-reduce"}


def model(prefix, y):
    phi = numpyro.sample("phi", dist.Normal())
    with numpyro.plate("series", 64):
        numpyro.sample("y", ar1(phi, 20, prefix=prefix), obs=y)


@pytest.mark.slow
def test_nuts_on_a_split_panel_finds_the_closed_form(mesh):
    data = [splitter(mesh)(part) for part in np.split(Y, [1], 1)]
    gradient = jax.jit(jax.grad(lambda phi, data: log_density(model, data, {}, {"phi": phi})[0]))
    with jax.set_mesh(mesh):
        assert collectives(gradient.lower(0.5, data)) == {"all-reduce"}
        phi = np.asarray(nuts(model, *data, jit_model_args=True).get_samples()["phi"])
    precision = 1 + (Y[:, :-1] ** 2).sum()
    assert_allclose(phi.mean(), (Y[:, 1:] * Y[:, :-1]).sum() / precision, atol=0.004)
    assert_allclose(phi.std(), precision**-0.5, rtol=0.2)


UNDER_SHARD_MAP = release_except(["GARCH", "SARIMA", "GRU"], NETWORKS)


@pytest.mark.slow
@pytest.mark.parametrize("network", UNDER_SHARD_MAP)
def test_scores_gradients_and_draws_are_the_same_under_shard_map(network, key):
    d = build(network, NETWORKS[network].heads[0], 4, before=2)
    keys, x = jax.random.split(key, 4), d.sample(key, (4,))
    mesh, by_series = jax.sharding.Mesh(jax.devices()[:2], ("series",)), PartitionSpec("series")

    def results(split):
        def of_shard(d, x, keys):
            return d.log_prob(x), jax.vmap(d.sample)(keys)

        def total(d):
            log_probs, draws = split(partial(of_shard, d))(x, keys)
            return log_probs.sum(), (log_probs, draws)

        return jax.tree.leaves(eqx.filter_jit(eqx.filter_grad(total, has_aux=True))(d))

    split = jax.shard_map(mesh=mesh, in_specs=by_series, out_specs=by_series)
    for actual, expected in zip(results(split), results(lambda fn: fn), strict=True):
        assert_allclose(actual, expected, rtol=1e-3, atol=1e-4)

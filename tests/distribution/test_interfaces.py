"""A part gets what it declares, and nothing that it merely happens to have or to inherit."""

import dataclasses
import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import ardist
from ardist import AutoregressiveDistribution, heads, networks
from ardist.networks._adapter import Wrapper
from tests.catalog import NETWORKS, Dense, Y, ar1, build, shift

JOINT = np.random.default_rng(0).dirichlet(np.ones(8)).reshape(2, 2, 2)
ORDER = [2, 0, 1]


def bits(network, steps=3, **arguments):
    return AutoregressiveDistribution(network, heads.Categorical(2), steps, **arguments)


ORDERED = {
    "Table": networks.Table(JOINT, ORDER),
    "Reordered": networks.Reordered(lambda x: jnp.zeros((3, 2)), ORDER),
}


@pytest.mark.parametrize("name", ORDERED)
@pytest.mark.parametrize("wrap", [lambda n: n, lambda n: networks.Transformed(n, jnp.abs)])
def test_another_order_than_the_networks_is_refused(name, wrap):
    network = wrap(ORDERED[name])
    for order in (None, [1, 2, 0], [ORDER, [0, 1, 2]]):
        with pytest.raises(ValueError, match=r"(?s)order \[2 0 1\].*Pass the same `order`"):
            bits(network, order=order)
    score = jax.jit(lambda order: bits(network, order=order).log_prob([1, 0, 1]))
    assert np.isfinite(score(np.array(ORDER))) and np.isnan(score(np.array([1, 2, 0])))


def test_a_table_after_a_prefix_requires_the_order_of_its_other_axes():
    d = bits(networks.Table(JOINT, [1, 2, 0]), 2, prefix=[1], order=[1, 0])
    assert_allclose(np.exp(d.log_prob([0, 1])), JOINT[0, 1, 1] / JOINT[:, 1].sum(), rtol=1e-6)
    with pytest.raises(ValueError, match="same `order`"):
        d.replace(order=None)


def test_a_wrapper_passes_on_every_method_and_trait():
    methods = {name for name in vars(networks.AbstractNetwork) if not name.startswith("_")}
    assert "reserve" in methods and methods - vars(Wrapper).keys() == {"with_prefix"}
    inner = build("Transformer", "Categorical", 4).network
    expected = dataclasses.replace(inner.traits, vocab_size=None)
    assert networks.Transformed(inner, jnp.abs).traits == expected and expected.cache_grows


@pytest.mark.slow
def test_a_wrapped_transformer_grows_its_cache(key):
    sizes = {"width": 2, "depth": 1, "num_heads": 1, "max_steps": 128}
    d = AutoregressiveDistribution(networks.Transformer(2, **sizes, key=key), heads.Gaussian(), 128)
    wrapped = d.replace(network=networks.Transformed(d.network, lambda x: x))
    loops = [str(jax.make_jaxpr(each.sample)(key)).count("scan[") for each in (d, wrapped)]
    assert loops == [2, 2]
    assert_allclose(wrapped.sample(key), d.sample(key), rtol=1e-5, equal_nan=False)


def raised(network):
    """The same network, as an instance of a subclass whose first output is 50 more."""

    class Raised(type(network)):
        def __call__(self, x):
            outputs = super().__call__(x)
            return outputs + 50 * (np.arange(outputs[0].size) == 0).reshape(outputs.shape[1:])

    copy = object.__new__(Raised)
    vars(copy).update(vars(network))
    return copy


@pytest.mark.slow(after=1)
@pytest.mark.parametrize("name", ["AR", "StationaryAR", "ARMA", "GARCH", "VAR", "CausalConv"])
@pytest.mark.parametrize("wrap", [lambda n: n, lambda n: networks.Transformed(n, lambda x: x)])
def test_a_subclass_that_overrides_the_call_is_sampled_and_scored_by_it(name, wrap, key):
    d = build(name, NETWORKS[name].heads[0], 4, before=2)
    network = raised(d.network)
    d, plain = d.replace(network=wrap(network)), d.replace(network=lambda x: network(x))
    x = d.sample(key)
    assert x.ravel()[0] > 40
    assert_allclose(x, plain.sample(key), rtol=1e-5, equal_nan=False)
    assert_allclose(d.log_prob(x), plain.step_log_probs(x).sum(), rtol=1e-4)


def test_a_subclass_of_a_users_cached_class_keeps_the_cache_only_with_its_own_predict(key):
    class Cached(networks.AbstractNetwork):
        traits = networks.Traits(has_cache=True)

        def __call__(self, x):
            return shift(x) / 2

        def prefill(self, prefix, rows):
            return prefix[-1:].sum()

        def predict(self, cache, t):
            return cache / 2, cache

        def absorb(self, cache, t, value):
            return value

    class Raised(Cached):
        def __call__(self, x):
            return super().__call__(x) + 50

    class RaisedCache(Raised):
        def predict(self, cache, t):
            return cache / 2 + 50, cache

    expected = ar1(0.0).replace(network=networks.AR([0.5], 50)).sample(key)
    for network, loop in ((Raised(), "while["), (RaisedCache(), "scan[")):
        d = ar1(0.0).replace(network=network)
        assert_allclose(d.sample(key), expected, rtol=1e-6)
        assert loop in str(jax.make_jaxpr(d.sample)(key))


def test_a_subclass_of_a_head_is_sampled_scored_and_tempered_as_itself(key):
    class Heavy(heads.Gaussian):
        def __call__(self, outputs):
            return dist.Laplace(outputs, self.scale)

    class Moved(heads.Gaussian):
        def __call__(self, outputs):
            return super().__call__(outputs + 50)

    d = ar1(0.0).replace(head=Heavy(1.0))
    assert_allclose(d.log_prob(Y), stats.laplace.logpdf(Y).sum(), rtol=1e-6)
    assert stats.kstest(d.sample(key, (1000,)).ravel(), "laplace").pvalue > 0.001
    with pytest.raises(NotImplementedError, match="Heavy gives a Laplace"):
        d.tempered(0.5)
    cooled = d.replace(head=Moved(1.0)).tempered(0.25)
    assert_allclose(cooled.log_prob(Y + 50), stats.norm(0, 0.5).logpdf(Y).sum(), rtol=1e-6)


def test_a_cache_or_temper_outside_the_interfaces_is_refused_with_the_upgrade_step():
    class Old:
        prefill = predict = absorb = temper = None

        def __call__(self, x):
            return shift(x)

    with pytest.raises(TypeError, match=r"Old has the methods of a cache.*has_cache=True"):
        ar1(0.0).replace(network=Old())
    with pytest.raises(TypeError, match=r"Old has `temper`.*tempers=True"):
        ar1(0.0).replace(head=Old())


def test_unrelated_fields_declare_nothing():
    class Network(eqx.Module):
        vocab_size: int = 2
        expected_order: str = "by date"

        def __call__(self, x, from_row=1):
            return shift(x) / (1 + from_row)

    class Head(eqx.Module):
        num_positions: int = 99

        def __call__(self, loc):
            return dist.Normal(loc)

    d = AutoregressiveDistribution(Network(), Head(), 4, prefix=[7.0, 3.0])
    assert_allclose(d.log_prob(Y), ar1(0.5, prefix=[3.0]).log_prob(Y), rtol=1e-6)


def test_a_trait_without_its_method_is_named(key):
    class Boasts(networks.AbstractNetwork):
        traits = networks.Traits(has_cache=True)

        def __call__(self, x):
            return shift(x)

    with pytest.raises(NotImplementedError, match="Boasts has no `prefill`"):
        ar1(0.0).replace(network=Boasts()).sample(key)


def test_a_new_order_is_not_traced_again(key):
    traces, counts = [], set()

    class Halving(networks.AbstractNetwork):
        def __call__(self, x):
            traces.append(1)
            return shift(x) / 2

    compiled = jax.jit(lambda d: d.log_prob([1, 2, 3]))
    for order in itertools.permutations(range(3)):
        d = ar1(0.0, 3, order=order).replace(network=Halving())
        x = np.array([1, 2, 3])[list(order)]
        expected = stats.norm.logpdf(x - np.r_[0, x[:-1]] / 2).sum()
        assert_allclose([d.log_prob([1, 2, 3]), compiled(d)], expected, rtol=1e-6)
        d.sample(key)
        counts.add(len(traces))
    assert len(counts) == 1 == compiled._cache_size()


def test_an_order_may_have_batch_axes(key):
    orders, lengths = np.array([[2, 0, 1], [1, 2, 0]]), np.array([2, 3])
    d = ar1(0.5, 3, order=orders, lengths=lengths)
    x = np.where(d.counted, d.sample(key), np.nan)
    assert d.batch_shape == (2,) and d.counted.tolist() == [[1, 0, 1], [1, 1, 1]]
    each = [ar1(0.5, 3, order=o, lengths=n).log_prob(v) for o, n, v in zip(orders, lengths, x)]
    assert_allclose(d.log_prob(x), each, rtol=1e-6, equal_nan=False)


def test_an_optimiser_of_the_whole_distribution_leaves_the_order():
    d, optimizer = ar1(0.5, order=[2, 0, 3, 1]), optax.adamw(0.5, weight_decay=0.5)
    updates, _ = optimizer.update(jax.grad(lambda d: d.log_prob(Y))(d), optimizer.init(d), d)
    assert_array_equal(optax.apply_updates(d, updates).order, [2, 0, 3, 1])


def test_under_jit_only_the_default_order_has_a_future(key):
    draw = jax.jit(lambda d: d.forecast(Y, 2).sample(key))
    assert_allclose(draw(ar1(0.5, order=range(4))), draw(ar1(0.5)), equal_nan=False)
    assert np.isnan(draw(ar1(0.5, order=[1, 0, 2, 3]))).all()


def test_fit_and_load_keep_the_axes_that_vmap_stacked(key, tmp_path):
    ensemble = jax.vmap(lambda w: ar1(0.0, 50).replace(network=Dense(w)))(jnp.zeros((2, 1)))
    y = np.stack([ar1(0.0, 50).replace(network=Dense(np.array([w]))).sample(key) for w in (2, -2)])
    ardist.save(tmp_path / "d", ardist.fit(key, ensemble, y, progress=False)[0])
    loaded = ardist.load(tmp_path / "d", ensemble)
    assert loaded.batch_shape == (2,)
    assert loaded.network.weight[0] > 1 and loaded.network.weight[1] < -1

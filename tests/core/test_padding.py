"""Nothing in the padding reaches a value or a gradient, even where a recursion explodes."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import ardist
from ardist import AutoregressiveDistribution, heads, networks
from tests.catalog import shift

SERIES = np.r_[0, np.random.default_rng(0).normal(size=11)]
UNIT = heads.Gaussian(1.0)


def by_scan(p):
    step = lambda state, value: (p[1] * state + jnp.tanh(state) * value + p[0], state)  # noqa: E731
    return lambda x: jax.lax.scan(step, 0.0, x)[1]


def recurrent(p):
    return networks.Recurrent(lambda state: state, lambda state, x: p[1] * state + p[0] * x, 0.0)


EXPLOSIVE = {
    "ARMA(1, 1)": lambda p: (networks.ARMA(p[:1], p[1:]), UNIT),
    "ARMA(2, 2), t": lambda p: (networks.ARMA(p, p), heads.StudentT(4.0, 1.0)),
    "GARCH": lambda p: (networks.GARCH(1.0, p[0], p[1], initial_variance=1.0), heads.Gaussian()),
    "t GARCH": lambda p: (networks.GARCH(1.0, *p, initial_variance=1.0), heads.StudentT(5.0)),
    "Recurrent": lambda p: (recurrent(p), UNIT),
    "Transformed": lambda p: (networks.Transformed(networks.ARMA(p[:1], p[1:]), jnp.sin), UNIT),
    "function": lambda p: (by_scan(p), UNIT),
    "Shifted": lambda p: (networks.Shifted(by_scan(p), 0.0), UNIT),
    "growing sum": lambda p: (lambda x: shift(jnp.cumprod(p[1] + p[0] * x)), UNIT),
    "singular on a constant": lambda p: (
        networks.Window(lambda w: (p[0] * w[0], p[1] * jnp.log(w.var())), 3),
        heads.Gaussian(),
    ),
}


@pytest.mark.slow(after=1)
@pytest.mark.parametrize("name", EXPLOSIVE)
def test_value_and_gradient_are_those_of_the_short_series(name):
    def model(p, steps, **arguments):
        return AutoregressiveDistribution(*EXPLOSIVE[name](p), steps, **arguments)

    def short(p, y):
        return model(p, 10, prefix=SERIES[-2:]).log_prob(y)

    def padded(p, y):
        d = model(p, 500, prefix=SERIES[-2:], lengths=[10, 7])
        return d.log_prob(jnp.pad(y, (0, 490), constant_values=np.nan))[0]

    def after_a_padded_prefix(p, y):
        prefix = np.pad(SERIES[-2:], (0, 500), constant_values=np.inf)
        return model(p, 10, prefix=prefix, prefix_lengths=2).step_log_probs(y).sum()

    expected, *found = (
        jax.tree.leaves(jax.jit(jax.value_and_grad(f, (0, 1)))(np.array([0.3, 1.5]), SERIES[:10]))
        for f in (short, padded, after_a_padded_prefix)
    )
    for results in found:
        for got, wanted in zip(results, expected):
            assert_allclose(got, wanted, rtol=2e-4, atol=1e-5, equal_nan=False)


@pytest.mark.slow
def test_forward_mode_and_second_derivatives_and_conditionals():
    def loss(ma, steps, **arguments):
        d = AutoregressiveDistribution(networks.ARMA([0.3], ma), UNIT, steps, **arguments)
        y = np.resize(SERIES, steps)
        return d.log_prob(y) + d.conditionals(y).mean[:10].sum()

    for derivative in (jax.jacfwd, jax.grad):
        found = derivative(loss)(1.5, 500, lengths=10)
        assert_allclose(found, derivative(loss)(1.5, 10), rtol=1e-4, equal_nan=False)
    found = jax.hessian(loss)(1.5, 310, lengths=10)
    assert_allclose(found, jax.hessian(loss)(1.5, 10), rtol=1e-4, equal_nan=False)


def test_a_network_with_its_own_reverse_rule():
    double = jax.custom_vjp(lambda x: 2 * x)
    double.defvjp(lambda x: (2 * x, None), lambda _, cotangent: (2 * cotangent,))

    def log_prob(phi, steps, **arguments):
        network = jax.tree_util.Partial(lambda phi, x: double(phi * shift(x)), phi)
        y = np.tile(SERIES[:steps], (2, 1))
        return AutoregressiveDistribution(network, UNIT, steps, **arguments).log_prob(y).sum()

    found = jax.grad(log_prob)(np.float32(0.2), 12, lengths=[5, 5])
    assert_allclose(found, jax.grad(log_prob)(np.float32(0.2), 5), rtol=1e-5)


def test_scheduled_sampling_stays_finite(key):
    d = AutoregressiveDistribution(networks.ARMA([0.3], [1.5]), UNIT, 500, lengths=10)
    options = {"scheduled_sampling": 0.5, "optimizer": optax.adam(1e-3), "max_epochs": 2}
    fitted, history = ardist.fit(key, d, np.resize(SERIES, 500), **options, progress=False)
    assert np.isfinite(history["train"]).all() and fitted.network.ma != 1.5

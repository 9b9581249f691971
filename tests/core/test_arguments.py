"""Each mistake gets an error that names its cause."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

from ardist import AutoregressiveDistribution, heads, networks
from tests.catalog import Y, ar1, build, shift

KEY = jax.random.key(0)


def with_parts(network=shift, head=heads.Gaussian(1.0), event_shape=4, **arguments):  # noqa: B008
    return AutoregressiveDistribution(network, head, event_shape, **arguments)


def tokens(**arguments):
    return build("Markov", "Categorical", 3, **arguments)


def regression(covariates):
    return with_parts(networks.AR([0.5], covariate_coef=[1.0]), covariates=covariates)


VALUE_ERRORS = {
    r"`order` must be a permutation.*lacks 3": lambda: ar1(0.5, order=[0, 1, 2, 2]),
    r"`order` must be a permutation.*lacks 0": lambda: ar1(0.5, order=[-1, 1, 2, 3]),
    r"`order` must be a permutation.*shape \(3,\)": lambda: ar1(0.5, order=[0, 1, 2]),
    r"`order` must be a permutation.*float32": lambda: ar1(0.5, order=[0, 1, 2, 2.5]),
    r"`event_shape` must be at least 0, but got -1": lambda: ar1(0.5, -1),
    r"event shape \(4,\), but has shape \(1,\)": lambda: ar1(0.5).log_prob([1.0]),
    r"event shape \(4,\), but has shape \(\)": lambda: ar1(0.5).log_prob(1.0),
    r"event shape \(4,\), but has shape \(4, 1\)": lambda: ar1(0.5).log_prob(Y[:, None]),
    r"distribution \(2,\), value \(3,\)": lambda: ar1([0.1, 0.2]).log_prob(np.ones((3, 4))),
    r"network \(2,\), prefix \(3,\)": lambda: ar1([0.1, 0.2], prefix=np.ones((3, 1))),
    r"1 NaN.*ardist.observe": lambda: ar1(0.5).log_prob([1, np.nan, 0, 0]),
    r"has `context`, but AR takes no argument": lambda: ar1(0.5, context=[1.0]),
    r"1 NaN.*discrete.*impute": lambda: tokens().log_prob([1, np.nan, 0]),
    r"1 NaN.*lengths": lambda: ar1(0.5).log_prob(np.ma.array(Y, mask=[0, 1, 0, 0])),
    r"4294967297, which does not fit": lambda: tokens().log_prob(np.array([0, 2**32 + 1, 0])),
    r"`prefix` must have shape \(..., n\), but has \(\)": lambda: ar1(0.5, prefix=1.0),
    r"`prefix` must be finite, but holds nan": lambda: ar1(0.5, prefix=[np.nan]),
    r"`prefix` must hold integers, not 0.5": lambda: tokens(prefix=[0.5]),
    r"0..2.*`prefix` holds 3": lambda: tokens(prefix=[3]),
    r"`lengths` must hold integers from 0 to 4, but got 5": lambda: ar1(0.5, lengths=5),
    r"`prefix_lengths`.*0 to 1, but got 2": lambda: ar1(0.5, prefix=[1], prefix_lengths=2),
    r"`prefix_lengths`.*there is none": lambda: ar1(0.5, prefix_lengths=0),
    r"`covariates` must have shape \(..., 4, C\).*\(3, 1\)": lambda: regression(np.ones((3, 1))),
    r"`covariates` must have shape \(..., 4, C\).*\(4,\)": lambda: regression(Y),
    r"`covariates` has 2 columns": lambda: regression(np.ones((4, 2))),
    r"`covariates` must be finite": lambda: regression(np.full((4, 1), np.inf)),
    r"needs `covariates=`": lambda: regression(None),
    r"AR would ignore the `covariates`": lambda: ar1(0.5, covariates=np.ones((4, 1))),
    r"ignores `context`": lambda: with_parts(lambda x, **_: shift(x), context=[1.0]),
    r"`context` must have shape \(..., C\)": lambda: with_parts(context=1.0),
    r"one row for each of its 4.*\(3,\)": lambda: with_parts(lambda x: x[:-1]),
    r"Gaussian needs 2 output.*gives 1": lambda: with_parts(head=heads.Gaussian()),
    r"cannot read the network's outputs": lambda: with_parts(head=lambda o: dist.Normal(o[1])),
    r"batch shape \(2,\).*to_event": lambda: with_parts(head=lambda o: dist.Normal(jnp.ones(2))),
    r"numpyro.sample\('w'\)": lambda: with_parts(lambda x: numpyro.sample("w", dist.Normal()) * x),
    r"`scale` of Gaussian.*-1.0": lambda: heads.Gaussian(-1.0),
    r"`coef` of AR must be finite": lambda: networks.AR([np.nan]),
    r"`lags` must list 2 distinct": lambda: networks.AR([1, 2], lags=[1]),
    r"`lags` must be at least 1, but got 0": lambda: networks.AR([1, 2], lags=[0, 1]),
    r"`edges` must be sorted": lambda: heads.Discretized([0, 2, 1]),
    r"`edges` must be a flat list": lambda: heads.Discretized([-np.inf, 0, np.inf]),
    r"`joint` of Table.*a sum of 1": lambda: networks.Table(np.ones((2, 2))),
    r"all of one size": lambda: networks.Markov(np.ones((2, 3))),
    r"values up to 3": lambda: tokens().replace(head=lambda o: dist.Categorical(jnp.ones(4) / 4)),
    r"`temperature`.*got -1": lambda: ar1(0.5).sample(KEY, temperature=-1),
    r"`temperature`.*got nan": lambda: ar1(0.5).tempered(np.nan),
    r"`temperature`.*single numbers": lambda: ar1(0.5).tempered([1.0, 2.0]),
    r"`top_k` must be at least 1, but got 0": lambda: tokens().tempered(top_k=0),
    r"`top_p`.*got 0": lambda: tokens().tempered(top_p=0),
    r"`top_p`.*got 1.5": lambda: tokens().tempered(top_p=1.5),
    r"no density": lambda: ar1(0.5).tempered(0).log_prob(Y),
    r"forecast's `covariates`.*\(2, 1\)": lambda: regression(Y[:, None]).forecast(Y, 2),
    r"forecast's `covariates`.*None": lambda: ar1(0.5).forecast(Y, 2, covariates=np.ones((2, 1))),
}
TYPE_ERRORS = {
    r"`event_shape` must be a concrete integer, but got 4.0": lambda: ar1(0.5, 4.0),
    r"`top_k` must be a concrete integer": lambda: tokens().tempered(top_k=1.5),
    r"`head` must be.*instance": lambda: with_parts(head=heads.Bernoulli),
    r"`network` must be": lambda: with_parts(Y),
    r"must return a NumPyro or TFP": lambda: with_parts(head=jnp.exp),
    r"`prefix` must be a rectangular": lambda: ar1(0.5, prefix=[[1], [1, 2]]),
    r"`value` must hold real numbers": lambda: ar1(0.5).log_prob("abcd"),
    r"`lengths` must hold integers.*bool": lambda: ar1(0.5, lengths=[True] * 4),
    r"`key` must be a JAX random key": lambda: ar1(0.5).sample(0),
    r"got \['steps'\]": lambda: ar1(0.5).replace(steps=3),
}
UNSUPPORTED = {
    r"default `order`": lambda: ar1(0.5, order=[1, 0, 2, 3]).forecast(Y, 2),
    r"reads `position=`": lambda: build("Window", "lambda position", 4).forecast(Y, 2),
    r"Gaussian.*cannot do `top_k`": lambda: ar1(0.5).sample(KEY, top_k=2),
    r"GaussianMixture.*`top_p`": lambda: build("Window", "GaussianMixture", 4).tempered(top_p=0.5),
    r"no `temper` method": lambda: build("Window", "Gamma", 4).tempered(0.5),
}
KINDS = {ValueError: VALUE_ERRORS, TypeError: TYPE_ERRORS, NotImplementedError: UNSUPPORTED}


@pytest.mark.parametrize(("kind", "message"), [(k, m) for k, cases in KINDS.items() for m in cases])
def test_mistake(kind, message):
    with pytest.raises(kind, match=message):
        KINDS[kind][message]()


def test_shapes_and_concrete_values_are_checked_under_jit():
    with pytest.raises(ValueError, match="event shape"):
        jax.jit(ar1(0.5).log_prob)(jnp.ones(1))
    with pytest.raises(ValueError, match="permutation"):
        jax.jit(lambda phi: ar1(phi, order=[0, 0, 1, 2]))(0.5)

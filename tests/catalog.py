"""Every network and head. An entry here earns the whole contract suite."""

import math
import sys
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC, NUTS

from ardist import AutoregressiveDistribution, filters, heads, networks

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests/fixtures"
# The smoke set of the oldest Python leaves out the slow tests, but these matter most there.
slow_unless_oldest = pytest.mark.slow(after=math.inf if sys.version_info < (3, 12) else 0)
Y = np.array([1, 2, 0.5, -1])


def release_except(in_ci, cases):
    """The cases of a test, of which all but those `in_ci` are left to the release tier."""
    assert all(case in cases for case in in_ci), in_ci
    return [
        pytest.param(
            *case if isinstance(case, tuple) else [case],
            marks=() if case in in_ci else pytest.mark.release,
        )
        for case in cases
    ]


def weights(*shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape) / 2)


def shift(x):
    return jnp.concatenate([jnp.zeros_like(x[:1]), x[:-1]])


def ar1(phi, steps=4, **arguments):
    network = networks.AR(jnp.asarray(phi)[..., None])
    return AutoregressiveDistribution(network, heads.Gaussian(1.0), steps, **arguments)


class HeadCase(NamedTuple):
    head: Any
    outputs: int
    step_shape: tuple = ()
    classes: int | None = None


def seasonal(out, position):
    return dist.Normal(out + position % 2, 1 + position / 4)


COLUMNS = heads.Gaussian(), heads.Poisson(), heads.Categorical(3), heads.Gaussian()
HEADS = {
    "Gaussian": HeadCase(heads.Gaussian(), 2),
    "Gaussian(scale)": HeadCase(heads.Gaussian(0.7), 1),
    "GaussianMixture": HeadCase(heads.GaussianMixture(2), 6),
    "Spline": HeadCase(heads.Spline(3), 10),
    "Discretized": HeadCase(heads.Discretized([-np.inf, -1, 0, 0.2, 2]), 4),
    "LogisticMixture": HeadCase(heads.DiscretizedLogisticMixture(2, 3), 6, classes=3),
    "Categorical": HeadCase(heads.Categorical(3), 3, classes=3),
    "Bernoulli": HeadCase(heads.Bernoulli(), 1, classes=2),
    "StudentT": HeadCase(heads.StudentT(), 3),
    "StudentT(df)": HeadCase(heads.StudentT(5.0, standardized=True), 2),
    "Poisson": HeadCase(heads.Poisson(), 1),
    "NegativeBinomial": HeadCase(heads.NegativeBinomial(), 2),
    "ZeroInflated": HeadCase(heads.ZeroInflated(heads.NegativeBinomial(2.0)), 2),
    "LogNormal": HeadCase(heads.LogNormal(), 2),
    "Gamma": HeadCase(heads.Gamma(), 2),
    "Hurdle(counts)": HeadCase(heads.Hurdle(heads.Poisson()), 2),
    "Hurdle(amounts)": HeadCase(heads.Hurdle(heads.Gamma(2.0)), 2),
    "MultivariateGaussian": HeadCase(heads.MultivariateGaussian(2), 5, (2,)),
    "MultivariateGaussian(tril)": HeadCase(
        heads.MultivariateGaussian(2, [[1, 0], [0.5, 2]]), 2, (2,)
    ),
    "MultivariateGaussian(wide)": HeadCase(
        heads.MultivariateGaussian(6, np.eye(6) + np.tri(6) / 4), 6, (6,)
    ),
    "MultivariateStudentT": HeadCase(
        heads.MultivariateStudentT(2, 6.0, standardized=True), 5, (2,)
    ),
    "PerPosition": HeadCase(heads.PerPosition(COLUMNS), 3),
    "Joint": HeadCase(heads.Joint(heads.LogNormal(), heads.Categorical(3)), 5, (2,)),
    "Joint(reals)": HeadCase(heads.Joint(heads.Gaussian(0.7), heads.LogNormal()), 3, (2,)),
    "lambda count": HeadCase(lambda out: dist.Poisson(jnp.exp(out)), 1),
    "lambda positive": HeadCase(lambda out: dist.LogNormal(out, 0.5), 1),
    "lambda moving support": HeadCase(lambda out: dist.Uniform(out - 1, out + 1), 1),
    "lambda vector": HeadCase(lambda out: dist.Normal(out, 1).to_event(1), 2, (2,)),
    "lambda position": HeadCase(seasonal, 1),
}


def features(x, covariates=None, context=None):
    """One bounded number from each row's values and inputs."""
    extra = sum(inputs.sum(-1) for inputs in (covariates, context) if inputs is not None)
    return jnp.tanh(x.reshape(*x.shape[:1], -1).mean(-1) + extra)


class Dense(eqx.Module):
    """A user's module, with no cache."""

    weight: jax.Array
    activation: Any = jax.nn.tanh

    def __call__(self, x, **inputs):
        return self.activation(features(jnp.cumsum(shift(x), 0), **inputs)[:, None] * self.weight)


def window(case, rows, **_):
    w = weights(case.outputs)
    return networks.Window(lambda x, **row: w * features(x[None] * 0.7, **row)[0], 2)


def recurrent(case, rows, **_):
    w = weights(case.outputs)
    return networks.Recurrent(
        lambda state, **row: w * features(state[None], **row)[0],
        lambda state, x, **row: state / 2 + features(x[None], **row)[0],
        0,
    )


def shifted(case, rows, **_):
    w = weights(case.outputs)
    return networks.Shifted(lambda x, **given: features(jnp.cumsum(x, 0), **given)[:, None] * w, 1)


def table(case, rows):
    joint = np.random.default_rng(0).dirichlet(np.ones(3**rows))
    return networks.Table(joint.reshape((3,) * rows))


def covariate_coef(size, *first):
    return None if size is None else weights(*first, size)


def linear(case, rows, covariate_size=None):
    return networks.AR([0.5, -0.3], 0.1, lags=[1, 3], covariate_coef=covariate_coef(covariate_size))


def regressed(network, *first):
    return lambda case, rows, covariate_size=None: network(
        covariate_coef=covariate_coef(covariate_size, *first)
    )


def gjr(case, rows, covariate_size=None):
    mean = networks.ARMA([0.5], [0.4], covariate_coef=covariate_coef(covariate_size))
    return networks.GARCH(0.2, [0.1], [0.5], mean, gamma=[0.2, 0.1])


def ets(**options):
    return lambda *_: networks.ETS(0.4, level=2.0, beta=0.1, damping=0.9, gamma=0.2, **options)


def dcc(case, rows, covariate_size=None):
    mean = networks.ARMA([0.5], [], covariate_coef=covariate_coef(covariate_size))
    margins = (
        networks.GARCH(0.2, 0.1, 0.5, mean),
        networks.EGARCH(0.1, 0.2, gamma=-0.1, beta=0.5, mean=mean),
    )
    return networks.DCC(margins, 0.2, 0.6, [[1, 0.3], [0.3, 1]])


def state_space(case, rows, covariate_size=None):
    matrices = weights(3, 3) / 2, weights(2, 3, seed=1), np.diag([1, 0.5, 0]), [[1, 0.3], [0.3, 1]]
    return filters.StateSpace(
        *matrices, state_intercept=0.2, covariate_coef=covariate_coef(covariate_size, 2)
    )


def sarima(case, rows, covariate_size=None):
    terms = {"ar": 0.5, "ma": 0.3, "seasonal_ar": -0.2, "d": 1, "period": 2, "mean": 0.1}
    return filters.SARIMA(0.8, **terms, covariate_coef=covariate_coef(covariate_size))


def structural(case, rows, covariate_size=None):
    parts = {"level": filters.Trend(np.array(0.5)), "rest": filters.SARIMA(0.3, ar=0.5)}
    return filters.Structural(0.4, **parts, covariate_coef=covariate_coef(covariate_size))


def switching(case, rows, **sizes):
    calm = linear(case, rows, **sizes), heads.Gaussian(0.5)
    return filters.Switching(
        [[0.8, 0.2], [0.4, 0.6]], [calm, (calm[0], heads.StudentT(4.0, 2.0))], start=1
    )


def hidden_markov(case, rows):
    regimes = [(networks.AR([], logit), heads.Bernoulli()) for logit in (-2.0, 1.0)]
    return filters.Switching([[0.8, 0.2], [0.4, 0.6]], regimes)


def neural(name, *first, **options):
    def build(case, rows, **sizes):
        shape = [argument(rows) for argument in first]
        sizes |= {"vocab_size": case.classes, "in_size": (*case.step_shape, None)[0]}
        network = getattr(networks, name)
        return network(*shape, case.outputs, **options, **sizes, key=jax.random.key(0))

    return build


def perturbed(build):
    """With every weight off its start, where many are zero."""

    def build_and_perturb(*args, **sizes):
        return jax.tree.map(lambda a: a + weights(*a.shape) / 2, build(*args, **sizes))

    return build_and_perturb


def scaled(*args, **sizes):
    return networks.Scaled(neural("CausalConv", width=4, dilations=[1, 2])(*args, **sizes), 3)


class NetworkCase(NamedTuple):
    build: Any
    heads: tuple = ("Gaussian", "Categorical")
    inputs: tuple = ("covariates", "context")
    least_prefix: int = 0


NETWORKS = {
    "module": NetworkCase(lambda case, rows, **_: Dense(weights(case.outputs)), tuple(HEADS)),
    "Window": NetworkCase(window, ("Gaussian", "Categorical", "lambda vector", "PerPosition")),
    "Recurrent": NetworkCase(recurrent),
    "Shifted": NetworkCase(shifted),
    "AR": NetworkCase(linear, ("Gaussian(scale)", "Bernoulli"), ("covariates",)),
    "Transformed": NetworkCase(
        lambda *a, **k: networks.Transformed(linear(*a, **k), jnp.log1p),
        ("Poisson", "lambda positive"),
        ("covariates",),
    ),
    "StationaryAR": NetworkCase(
        lambda *_: networks.StationaryAR([0.8, -0.4, 0.2], 0.5, 1.0), ("Gaussian",), ()
    ),
    "ARMA": NetworkCase(
        lambda *_: networks.ARMA([0.5], [0.4, -0.2], 0.1), ("Gaussian(scale)", "Bernoulli"), ()
    ),
    "GARCH": NetworkCase(
        lambda *_: networks.GARCH(0.2, [0.2, 0.1], [0.3, 0.2], 0.1),
        ("Gaussian", "StudentT(df)"),
        (),
    ),
    "VAR": NetworkCase(
        lambda *_: networks.VAR(weights(2, 2, 2), [1, 2]), ("MultivariateGaussian(tril)",), ()
    ),
    "StationaryAR(covariates)": NetworkCase(
        regressed(lambda **k: networks.StationaryAR([0.8, -0.4], 0.5, 1.0, **k)),
        ("Gaussian",),
        ("covariates",),
    ),
    "ARMA(covariates)": NetworkCase(
        regressed(lambda **k: networks.ARMA([0.5], [0.4], 0.1, **k)),
        ("Gaussian(scale)",),
        ("covariates",),
    ),
    "VAR(covariates)": NetworkCase(
        regressed(lambda **k: networks.VAR(weights(1, 2, 2), **k), 2),
        ("MultivariateGaussian(tril)",),
        ("covariates",),
    ),
    "GJR": NetworkCase(gjr, ("Gaussian", "StudentT(df)"), ("covariates",)),
    "EGARCH": NetworkCase(
        regressed(
            lambda **k: networks.EGARCH(0.1, [0.2, 0.1], gamma=-0.1, beta=[0.5, 0.2], mean=0.1, **k)
        ),
        ("Gaussian",),
        ("covariates",),
    ),
    "ETS": NetworkCase(ets(trend=0.1, season=[0.5, 0, -0.5]), ("Gaussian", "StudentT(df)"), ()),
    "ETS(mul)": NetworkCase(
        ets(season=[1.2, 0.8], scale=0.3, error="mul", seasonality="mul"), ("Gaussian",), ()
    ),
    "DCC": NetworkCase(dcc, ("MultivariateGaussian", "MultivariateStudentT"), ("covariates",)),
    "Markov": NetworkCase(lambda *_: networks.Markov(weights(3, 3, 3)), ("Categorical",), ()),
    "Markov(lags)": NetworkCase(
        lambda *_: networks.Markov(weights(3, 3), lags=1), ("Categorical",), ()
    ),
    "Table": NetworkCase(table, ("Categorical",), ()),
    "MADE": NetworkCase(neural("MADE", int, width=11, depth=2), ("Categorical", "lambda vector")),
    "CausalConv": NetworkCase(
        neural("CausalConv", width=4, dilations=[1, 2]), ("Gaussian", "Bernoulli")
    ),
    "PixelCNN": NetworkCase(
        neural("PixelCNN", lambda rows: (2, 2, 2), width=4, depth=1),
        ("LogisticMixture", "Gaussian"),
    ),
    "Transformer": NetworkCase(
        neural("Transformer", width=4, depth=1, num_heads=2, max_steps=8),
        ("Categorical", "Discretized"),
    ),
    "GRU": NetworkCase(neural("GRU", width=4, depth=2), ("GaussianMixture", "Categorical")),
    "AnyOrder": NetworkCase(
        perturbed(neural("AnyOrder", int, width=8, depth=2)),
        ("Categorical", "Spline", "PerPosition", "MultivariateGaussian"),
    ),
    "Scaled": NetworkCase(scaled, ("StudentT",)),
    "StateSpace": NetworkCase(state_space, ("MultivariateGaussian",), ("covariates",)),
    "SARIMA": NetworkCase(sarima, ("Gaussian", "StudentT(df)"), ("covariates",), 1),
    "Trend": NetworkCase(lambda *_: filters.Trend(np.array(0.5)), ("Gaussian",), (), 1),
    "Seasonal": NetworkCase(lambda *_: filters.Seasonal(2, np.array(0.5)), ("Gaussian",), (), 1),
    "Structural": NetworkCase(structural, ("Gaussian",), ("covariates",), 1),
    "Switching": NetworkCase(switching, ("real regimes",), ("covariates",)),
    "hidden Markov": NetworkCase(hidden_markov, ("binary regimes",), ()),
}
ANY_NETWORK = tuple(HEADS)  # The heads below suit only their own filter.
HEADS["real regimes"] = HeadCase(hidden_markov(None, 0).head, 0)
HEADS["binary regimes"] = HeadCase(hidden_markov(None, 0).head, 0, classes=2)
PAIRS = [(network, head) for network, case in NETWORKS.items() for head in case.heads]


@cache
def network_of(network, head, rows, x64, **sizes):
    """Built once, so that tests share its functions, and so their compiled code."""
    with jax.ensure_compile_time_eval():
        return NETWORKS[network].build(HEADS[head], rows, **sizes)


def build(network, head, steps, before=0, inputs=False, batch=(), **arguments):
    """A distribution with `before` prefix values, and with all the inputs that it can take."""
    case, rng, sizes = HEADS[head], np.random.default_rng(1), {}
    if before:
        arguments["prefix"] = rng.integers(
            1 if case.classes is None else 0, case.classes or 3, (*batch, before, *case.step_shape)
        )
    if inputs and "covariates" in NETWORKS[network].inputs:
        arguments["covariates"] = rng.normal(size=(*batch, before + steps, 2)) / 2
        sizes["covariate_size"] = 2
    if inputs and "context" in NETWORKS[network].inputs:
        arguments["context"] = rng.normal(size=(*batch, 3)) / 2
        sizes["context_size"] = 3
    built = network_of(network, head, before + steps, jax.config.jax_enable_x64, **sizes)
    return AutoregressiveDistribution(built, case.head, (steps, *case.step_shape), **arguments)


def nuts(model, *args, draws=500, **options):
    mcmc = MCMC(NUTS(model), num_warmup=300, num_samples=draws, progress_bar=False, **options)
    mcmc.run(jax.random.key(0), *args)
    return mcmc

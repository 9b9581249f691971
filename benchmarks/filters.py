"""A filter's log-likelihood and gradient in float64, against statsmodels, TFP and dynamax.

Ours and the JAX peers run inside a compiled loop. Those peers have no diffuse start, so they get a
wide one, and dynamax has no gaps.
"""

import importlib.util
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from statsmodels.tsa.api import SARIMAX, UnobservedComponents

from ardist import filters
from benchmarks.gradients import looped
from benchmarks.timing import race, seconds, show, table
from tests.filters.models import AIRLINE, airline, local_level, log_prob, with_gaps

WALK = np.random.default_rng(0).normal(size=1000).cumsum() / 10
NOISE = np.random.default_rng(1).normal(size=1000)


def arma(p):
    return filters.SARIMA(p[4], ar=p[:2], ma=p[2:4])


def trend_and_season(p):
    return filters.Structural(p[0], trend=filters.Trend(*p[1:3]), season=filters.Seasonal(12, p[3]))


def their_airline(y):
    return SARIMAX(y, order=(0, 1, 1), seasonal_order=(0, 1, 1, 12))


# Ours from its parameters, how many it has, the series, the prefix, and statsmodels' model.
WORKLOADS = {
    "local level, 1,000 steps": (
        lambda p: local_level(*p), 2, WALK, 1, lambda y: UnobservedComponents(y, "llevel"),
    ),
    "ARMA(2, 2), 1,000 steps": (arma, 5, NOISE, 0, lambda y: SARIMAX(y, order=(2, 0, 2))),
    "airline, 144 steps": (lambda p: airline(*p), 3, AIRLINE, 13, their_airline),
    "airline with 5 gaps": (
        lambda p: airline(*p), 3, with_gaps(AIRLINE, 30, 31, 32, 70, 100), 13, their_airline,
    ),
    "trend and 12 seasons, 200 steps": (
        trend_and_season, 4, WALK[:200], 13, lambda y: UnobservedComponents(y, "lltrend", 12),
    ),
}  # fmt: skip


def matrices(network):
    """Dense, and with the smallest state that we know of."""
    dynamics, start = network.model()(None), network.start(None)
    identity = jnp.eye(len(start.mean))
    # The peers factor their covariances, which must then be definite.
    return (
        dynamics.advance(identity),
        dynamics.state_cov + 1e-10 * identity,
        dynamics.observe(identity),
        dynamics.observation_cov + 1e-10,
        start.cov + 1e4 * start.diffuse @ start.diffuse.T + 1e-10 * identity,
    )


def by_tfp(network, y):
    from tensorflow_probability.substrates.jax import distributions as tfd

    transition, state_cov, observation, observation_cov, first = matrices(network)
    normal = lambda cov: tfd.MultivariateNormalTriL(0 * cov[0], jnp.linalg.cholesky(cov))  # noqa: E731
    model = tfd.LinearGaussianStateSpaceModel(
        len(y), transition, normal(state_cov), observation, normal(observation_cov), normal(first)
    )
    mask = np.isnan(y) if np.isnan(y).any() else None
    return model.log_prob(np.nan_to_num(y)[:, None], mask=mask)


def by_dynamax(network, y):
    from dynamax.linear_gaussian_ssm.inference import lgssm_filter, make_lgssm_params

    *system, first = matrices(network)
    params = make_lgssm_params(0 * first[0], first, *system)
    return lgssm_filter(params, jnp.asarray(y)[:, None]).marginal_loglik


def measure(name):
    build, size, y, before, their_model = WORKLOADS[name]
    theirs, point = their_model(y), np.full(size, 0.1)
    runs = {
        "ardist": (200, looped(lambda p: log_prob(build(p), y, before), size, 200)),
        "statsmodels": (1, lambda: (theirs.loglike(point), theirs.score(point))),
    }
    if importlib.util.find_spec("tensorflow_probability"):
        runs["TFP"] = 5, looped(lambda p: by_tfp(build(p), y), size, 5)
    if importlib.util.find_spec("dynamax") and not np.isnan(y).any():
        runs["dynamax"] = 5, looped(lambda p: by_dynamax(build(p), y), size, 5)
    first = seconds(runs["ardist"][1])
    times = race({peer: run for peer, (_, run) in runs.items()})
    each = {peer: times[peer] / repeats for peer, (repeats, _) in runs.items()}
    peers = ("statsmodels", "TFP", "dynamax")
    ratios = (f"{each[peer] / each['ardist']:.1f}" if peer in each else "not run" for peer in peers)
    return name, show(each["ardist"]), show(first), *ratios


def hourly(**options):
    return lambda p: filters.Structural(
        p[0], level=filters.Trend(p[1]), week=filters.Seasonal(168, p[2], **options)
    )


def hourly_sarima(p):
    return filters.SARIMA(p[0], ar=p[1], seasonal_ma=p[2], seasonal_d=1, period=168)


GROWING = {
    "trend and 12 seasons": (trend_and_season, 13),
    "SARIMA, period 168": (hourly_sarima, 168),
    "level and 10 harmonics of 168": (hourly(harmonics=10), 168),
    "level and 168 seasons": (hourly(), 168),
}


def grow(name, steps):
    (build, before), y = GROWING[name], np.resize(WALK, GROWING[name][1] + steps)
    gradient = jax.jit(jax.value_and_grad(lambda p: log_prob(build(p), y, before)))
    point, compiled = jnp.full(4, 0.1), []
    compiling = seconds(lambda: compiled.append(gradient.lower(point).compile()))
    memory = compiled[0].memory_analysis().temp_size_in_bytes
    time = race({"": lambda: compiled[0](point)}, budget=1)[""]
    return name, f"{steps:,}", show(time), f"{memory / 1e6:.2g} MB", show(compiling)


def main():
    warnings.simplefilter("ignore")
    header = (
        "gradient",
        "ardist",
        "first call",
        "statsmodels / ours",
        "TFP / ours",
        "dynamax / ours",
    )
    with jax.enable_x64():
        table(header, map(measure, WORKLOADS))
        rows = (grow(name, steps) for name in GROWING for steps in (1000, 10_000))
        table(("gradient", "steps", "time", "memory", "compiling"), rows)

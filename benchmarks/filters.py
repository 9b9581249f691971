"""A filter's log-likelihood and gradient in float64, against statsmodels, TFP and dynamax.

Ours and the JAX peers run inside a compiled loop. Those peers have no diffuse start, so they get a
wide one, and dynamax has no gaps. They get the airline model's series differenced, which halves its
states. statsmodels runs in each of its ways that give the same likelihood and gradient, and the
fastest one counts.
"""

import importlib.util
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from statsmodels.tsa.api import SARIMAX, UnobservedComponents
from statsmodels.tsa.innovations.arma_innovations import arma_loglike, arma_score

from ardist import AutoregressiveDistribution, TimeSeries, filters
from benchmarks.gradients import looped
from benchmarks.timing import race, seconds, show, table
from tests.filters.models import AIRLINE, airline, local_level, log_prob, with_gaps

WALK = np.random.default_rng(0).normal(size=1000).cumsum() / 10
NOISE = np.random.default_rng(1).normal(size=1000)


def arma(p):
    return filters.SARIMA(p[4], ar=p[:2], ma=p[2:4])


def trend_and_season(p):
    return filters.Structural(p[0], trend=filters.Trend(*p[1:3]), season=filters.Seasonal(12, p[3]))


def differenced_airline(p):
    return filters.SARIMA(p[0], ma=p[1], seasonal_ma=p[2], period=12)


def their_airline(y, **options):
    return SARIMAX(y, order=(0, 1, 1), seasonal_order=(0, 1, 1, 12), **options)


def settings_of(build, point, is_stationary=False):
    """statsmodels' ways to the likelihood and the gradient of the model that `build` makes."""

    def run(model, **options):
        return model.loglike(point), model.score(point, **options)

    runs = {
        "complex step": partial(run, build()),
        "finite differences": partial(run, build(), approx_complex_step=False),
        "`filter_univariate`": partial(run, build(filter_univariate=True)),
    }
    if is_stationary:
        runs["`filter_chandrasekhar`"] = partial(run, build(filter_chandrasekhar=True))
    return runs


def structural_settings(y, variances, level, **parts):
    def build(**methods):
        model = UnobservedComponents(y, level, **parts)
        model.ssm.set_filter_method(**methods)
        return model

    return settings_of(build, np.full(variances, 0.01))


def arma_settings(y):
    arguments = y, [0.1, 0.1], [0.1, 0.1], 0.01
    runs = settings_of(partial(SARIMAX, y, order=(2, 0, 2)), np.hstack(arguments[1:]), True)
    return runs | {"`arma_loglike`": lambda: (arma_loglike(*arguments), arma_score(*arguments))}


def airline_settings(y):
    is_whole = not np.isnan(y).any()
    build = partial(their_airline, y, simple_differencing=is_whole)
    return settings_of(build, np.array([0.1, 0.1, 0.01]), is_whole)


# Ours from its parameters, how many it has, the series, the prefix, and statsmodels' settings.
WORKLOADS = {
    "local level, 1,000 steps": (
        lambda p: local_level(*p), 2, WALK, 1, lambda y: structural_settings(y, 2, "llevel"),
    ),
    "ARMA(2, 2), 1,000 steps": (arma, 5, NOISE, 0, arma_settings),
    "airline, 144 steps": (lambda p: airline(*p), 3, AIRLINE, 13, airline_settings),
    "airline with 5 gaps": (
        lambda p: airline(*p), 3, with_gaps(AIRLINE, 30, 31, 32, 70, 100), 13, airline_settings,
    ),
    "local level with 50 gaps": (
        lambda p: local_level(*p), 2, with_gaps(WALK, *range(10, 1000, 20)), 1,
        lambda y: structural_settings(y, 2, "llevel"),
    ),
    "airline with 30 gaps": (
        lambda p: airline(*p), 3, with_gaps(AIRLINE, *range(20, 140, 4)), 13, airline_settings,
    ),
    "trend and 12 seasons, 200 steps": (
        trend_and_season, 4, WALK[:200], 13,
        lambda y: structural_settings(y, 4, "lltrend", seasonal=12),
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


def fastest_setting(runs):
    """Of those whose gradient is that of the first, to three digits."""
    results = {name: run() for name, run in runs.items()}
    gradient = next(iter(results.values()))[1]
    error = 1e-3 * np.abs(gradient).max()
    same = [name for name, (_, own) in results.items() if np.allclose(own, gradient, 0, error)]
    times = race({name: runs[name] for name in same}, rounds=5)
    return min(times, key=times.get)


def measure(name):
    build, size, y, before, their_settings = WORKLOADS[name]
    data, settings = TimeSeries(y, condition_on=before), their_settings(y)
    setting = fastest_setting(settings)

    def ours(p, data=data):
        return AutoregressiveDistribution(build(p), data=data).log_prob(data)

    their_value = settings[setting]()[0]
    # By default statsmodels' start is wide, and not diffuse.
    np.testing.assert_allclose(jax.jit(ours)(jnp.full(size, 0.1)), their_value, rtol=1e-3)
    runs = {
        "constant": (100, looped(ours, size, 100)),
        "argument": (100, looped(ours, size, 100, data)),
        "statsmodels": (1, settings[setting]),
    }
    if y is AIRLINE:
        their_build, y = differenced_airline, np.diff(y[12:] - y[:-12])
    else:
        their_build = build
    if importlib.util.find_spec("tensorflow_probability"):
        runs["TFP"] = 100, looped(lambda p: by_tfp(their_build(p), y), size, 100)
    if importlib.util.find_spec("dynamax") and not np.isnan(y).any():
        runs["dynamax"] = 100, looped(lambda p: by_dynamax(their_build(p), y), size, 100)
    first_calls = [show(seconds(runs[form][1])) for form in ("constant", "argument")]
    times = race({peer: run for peer, (_, run) in runs.items()})
    each = {peer: times[peer] / repeats for peer, (repeats, _) in runs.items()}
    ratios = {peer: f"{time / each['constant']:.3g}" for peer, time in each.items()}
    return (
        name,
        show(each["constant"]),
        ratios["argument"],
        " and ".join(first_calls),
        f"{ratios['statsmodels']} ({setting})",
        *(ratios.get(peer, "not run") for peer in ("TFP", "dynamax")),
    )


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
        "with the data as an argument / ours",
        "first calls of the two",
        "statsmodels / ours",
        "TFP / ours",
        "dynamax / ours",
    )
    with jax.enable_x64():
        table(header, map(measure, WORKLOADS))
        rows = (grow(name, steps) for name in GROWING for steps in (1000, 10_000))
        table(("gradient", "steps", "time", "memory", "compiling"), rows)

"""One local level under NUTS, in ardist, numpyro-forecast and dynestyx, and then a forecast.

The rivals pin other versions of JAX, so run this in the environment of each. It runs those that
are installed, each in all of its `SETTINGS`. Each function is all that a user writes, apart from
the imports and the priors.
"""

import importlib.metadata
import inspect
import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS, Predictive
from numpyro.infer.reparam import LocScaleReparam

from benchmarks.timing import seconds, show, table

KEY, RNG, STEPS, HORIZON = jax.random.key(0), np.random.default_rng(0), 500, 12
Y = 0.3 * RNG.normal(size=STEPS).cumsum() + RNG.normal(size=STEPS)


def priors():
    return [numpyro.sample(name, dist.HalfNormal(2)) for name in ("noise", "level")]


def with_ardist(run):
    import ardist
    from ardist import AutoregressiveDistribution, filters

    def model(data):
        noise, level = priors()
        f = filters.Structural(noise, trend=filters.Trend(level))
        ardist.observe("y", AutoregressiveDistribution(f, data=data), data)

    mcmc = run(model, ardist.TimeSeries(Y, condition_on=1))
    return ardist.to_arviz(mcmc, horizon=HORIZON).predictions["y"].values[0]


def with_numpyro_forecast(run, centered):
    from numpyro_forecast import Horizon, forecast, innovations, predict

    def model(covariates, data=None):
        noise, level = priors()
        h = Horizon.from_data(covariates, data)
        first = numpyro.sample("first", dist.Normal(0, 10))
        drift = innovations(h, "drift", dist.Normal(0, level), reparam=LocScaleReparam(centered))
        predict(h, dist.Normal(0, noise), first + jnp.cumsum(drift, axis=-2))

    covariates, y = jnp.zeros((STEPS + HORIZON, 0)), jnp.asarray(Y[:, None])
    mcmc = run(model, covariates[:STEPS], y)
    return forecast(KEY, model, mcmc.get_samples(), y, covariates)[..., 0]


def with_dynestyx(run, **backend):
    import dynestyx as dsx
    from dynestyx.inference.configs.filter import KFConfig

    def model(**data):
        noise, level = priors()
        one = jnp.eye(1)
        dynamics = dsx.LTI_discrete(one, level**2 * one, one, noise**2 * one, initial_cov=100 * one)
        with dsx.Filter(KFConfig(**backend)):
            dsx.sample("y", dynamics, **data)

    times = jnp.arange(STEPS + HORIZON, dtype=float)
    data = {"obs_times": times[:STEPS], "obs_values": jnp.asarray(Y[:, None])}
    mcmc = run(model, **data)
    with dsx.DiscreteTimeSimulator():
        found = Predictive(model, mcmc.get_samples())(KEY, **data, predict_times=times[STEPS:])
    return found["y_predicted_observations"][:, 0, :, 0]


SETTINGS = {
    with_ardist: [{}],
    with_numpyro_forecast: [{"centered": 0}, {"centered": 1}],
    with_dynestyx: [{}, {"filter_source": "cuthbert", "associative": False}],
}


def measure(job, setting):
    found, spans = {}, []
    jax.monitoring.register_event_time_span_listener(lambda *span, **_: spans.append(span))

    def run(model, *args, **kwargs):
        mcmc = MCMC(NUTS(model), num_warmup=1000, num_samples=4000, progress_bar=False)
        found["all"] = seconds(lambda: (mcmc.run(KEY, *args, **kwargs), mcmc.get_samples()))
        # The sampling loop is the longest compilation, and it runs from its end on.
        loop = max((s for s in spans if "backend_compile" in s[0]), key=lambda s: s[2] - s[1])
        found.update(running=time.time() - loop[2], draws=mcmc.get_samples(True))
        return mcmc

    paths = np.asarray(job(run, **setting))
    draws = [np.asarray(found["draws"][name]) for name in ("noise", "level")]
    least = min(map(effective_sample_size, draws))
    lines = [line for line in inspect.getsourcelines(job)[0][1:] if line.strip()]
    return (
        job.__name__.removeprefix("with_") + f" {setting}" * bool(setting),
        sum("import " not in line for line in lines),
        ", ".join(f"{x.mean():.3f}" for x in draws),
        f"{paths[:, -1].mean():.2f} ± {paths[:, -1].std():.2f}",
        f"{least / found['running']:,.0f}",
        show(found["all"]),
    )


def main():
    installed = {package.name.replace("-", "_") for package in importlib.metadata.distributions()}
    jobs = [job for job in SETTINGS if job.__name__.removeprefix("with_") in installed]
    header = "library", "lines", "posterior means", "last forecast", "effective draws per second"
    rows = (measure(job, setting) for job in jobs for setting in SETTINGS[job])
    table((*header, "NUTS with compiling"), rows)

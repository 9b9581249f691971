"""The gradient that NUTS needs, against hand-written JAX: float64, inside a compiled loop."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import lax
from numpyro.contrib.control_flow import scan
from numpyro.infer.util import log_density

from ardist import AutoregressiveDistribution, heads, networks
from tests.benchmarks.timing import race, show, table


def normal(errors, scale):
    return (-0.5 * (errors / scale) ** 2 - jnp.log(scale) - 0.5 * np.log(2 * np.pi)).sum()


def lag_matrix(y, lags):
    return np.stack([y[..., lags - k : y.shape[-1] - k] for k in range(1, lags + 1)], -1)


def ar(steps):
    y = np.random.default_rng(0).normal(size=steps + 5)
    matrix = lag_matrix(y, 5)

    def ours(p):
        network, head = networks.AR(p[:5], p[5]), heads.Gaussian(jnp.exp(p[6]))
        return AutoregressiveDistribution(network, head, steps, prefix=y[:5]).log_prob(y[5:])

    def by_slices(p):
        mean = p[5] + sum(p[k] * y[4 - k : -1 - k] for k in range(5))
        return normal(y[5:] - mean, jnp.exp(p[6]))

    def scan_model(p):
        def step(window, value):
            numpyro.sample("y", dist.Normal(p[5] + p[:5] @ window, jnp.exp(p[6])), obs=value)
            return jnp.concatenate([value[None], window[:-1]]), None

        scan(step, jnp.asarray(matrix[0]), jnp.asarray(y[5:]))

    return 7, {
        "ardist": ours,
        "lag matrix": lambda p: normal(y[5:] - p[5] - matrix @ p[:5], jnp.exp(p[6])),
        "slices": by_slices,
        "NumPyro scan": lambda p: log_density(scan_model, (p,), {}, {})[0],
    }


MODELS = {"AR(5)": ar}


def looped(log_prob, size, repeats):
    def step(p, _):
        value, gradient = jax.value_and_grad(log_prob)(p)
        return p + 1e-15 * (gradient + value), None

    run = jax.jit(lambda p: lax.scan(step, p, length=repeats)[0])
    start = jnp.full(size, 0.1)
    return lambda: run(start)


def measure(name, steps):
    size, rivals = MODELS[name](steps)
    point = jnp.full(size, 0.1)
    values = [jax.jit(log_prob)(point) for log_prob in rivals.values()]
    np.testing.assert_allclose(values, values[0], rtol=1e-9)
    repeats = max(2_000_000 // (steps * max(size // 10, 1)), 1)
    times = race({k: looped(log_prob, size, repeats) for k, log_prob in rivals.items()})
    ours, by_scan = times.pop("ardist"), times.pop("NumPyro scan", None)
    best = min(times, key=times.get)
    return (
        name,
        f"{steps:,}",
        show(ours / repeats),
        f"{show(times[best] / repeats)} ({best})",
        f"{ours / times[best]:.2f}",
        "" if by_scan is None else f"{by_scan / ours:.1f}",
    )


def main():
    header = "gradient", "steps", "ardist", "best by hand", "ratio", "NumPyro `scan` / ardist"
    with jax.enable_x64():
        table(header, (measure(name, steps) for name in MODELS for steps in (200, 10_000)))

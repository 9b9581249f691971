"""The gradient that NUTS needs, against hand-written JAX: float64, inside a compiled loop."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import lax
from numpyro.contrib.control_flow import scan
from numpyro.infer.util import log_density
from scipy.special import gammaln

from ardist import AutoregressiveDistribution, heads, networks
from benchmarks.timing import race, show, table


def normal(errors, scale):
    """With one scale for the last axis, which is applied once, to the sum of squares."""
    log_constant = errors.shape[-1] * (jnp.log(scale) + 0.5 * np.log(2 * np.pi))
    return (-0.5 * (errors**2).sum(-1) / scale**2 - log_constant).sum()


def lag_matrix(y, lags):
    """A row for each lag, and one of ones for the intercept."""
    rows = [y[..., lags - k : y.shape[-1] - k] for k in range(1, lags + 1)]
    return np.stack([*rows, np.ones_like(rows[0])])


def scans(log_prob):
    """The rivals that `log_prob(p, unroll)` gives."""
    return {"`lax.scan`": partial(log_prob, unroll=1), "unrolled": partial(log_prob, unroll=4)}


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

        scan(step, jnp.asarray(matrix[:5, 0]), jnp.asarray(y[5:]))

    return 7, {
        "ardist": ours,
        "lag matrix": lambda p: normal(y[5:] - p[:6] @ matrix, jnp.exp(p[6])),
        "slices": by_slices,
        "NumPyro scan": lambda p: log_density(scan_model, (p,), {}, {})[0],
    }


def stationary_ar(steps):
    y = np.random.default_rng(0).normal(size=steps)
    matrix = lag_matrix(y, 5)

    def ours(p):
        network = networks.StationaryAR(p[:5], jnp.exp(p[6]), p[5])
        return AutoregressiveDistribution(network, heads.Gaussian(), steps).log_prob(y)

    def by_hand(p):
        coef, total = jnp.zeros(0), 0
        scales = jnp.exp(p[6]) / jnp.sqrt(jnp.cumprod(1 - p[4::-1] ** 2)[::-1])
        for t in range(5):
            total += normal(y[t : t + 1] - p[5] - coef @ (y[:t][::-1] - p[5]), scales[t])
            coef = jnp.append(coef - p[t] * coef[::-1], p[t])
        means = jnp.append(coef, p[5] * (1 - coef.sum())) @ matrix
        return total + normal(y[5:] - means, jnp.exp(p[6]))

    return 7, {"ardist": ours, "lag matrix": by_hand}


def arma(steps):
    y = np.random.default_rng(0).normal(size=steps)

    def ours(p):
        network, head = networks.ARMA(p[:1], p[1:2], p[2]), heads.Gaussian(jnp.exp(p[3]))
        return AutoregressiveDistribution(network, head, steps).log_prob(y)

    def by_scan(p, unroll):
        step = lambda error, residual: (residual - p[1] * error,) * 2  # noqa: E731
        errors = lax.scan(step, 0.0, y - p[2] - p[0] * np.r_[0, y[:-1]], unroll=unroll)[1]
        return normal(errors, jnp.exp(p[3]))

    def by_running_sum(p):
        def step(carry, values):
            error = values[0] - p[2] - p[0] * values[1] - p[1] * carry[0]
            return (error, carry[1] + error**2), None

        (_, squares), _ = lax.scan(step, (0.0, 0.0), (y, np.r_[0, y[:-1]]), unroll=4)
        return -0.5 * squares * jnp.exp(-2 * p[3]) - steps * (p[3] + 0.5 * np.log(2 * np.pi))

    return 4, {"ardist": ours, "running sum": by_running_sum} | scans(by_scan)


def garch(steps):
    y = np.random.default_rng(0).normal(size=steps)

    def ours(p):
        network = networks.GARCH(p[0], p[1:2], p[2:3], p[3], initial_variance=1.0)
        return AutoregressiveDistribution(network, heads.Gaussian(), steps).log_prob(y)

    def by_scan(p, unroll):
        squares = (y - p[3]) ** 2
        step = lambda variance, drive: (drive + p[2] * variance, variance)  # noqa: E731
        variances = lax.scan(step, 1.0, p[0] + p[1] * squares, unroll=unroll)[1]
        return -0.5 * (squares / variances + jnp.log(variances) + np.log(2 * np.pi)).sum()

    return 4, {"ardist": ours} | scans(by_scan)


def student_garch(steps):
    y = np.random.default_rng(0).standard_t(5, steps)

    def ours(p):
        network = networks.GARCH(p[0], p[1:2], p[2:3], p[3], initial_variance=1.0)
        head = heads.StudentT(4 + p[4], standardized=True)
        return AutoregressiveDistribution(network, head, steps).log_prob(y)

    def by_scan(p, unroll):
        squares, df = (y - p[3]) ** 2, 4 + p[4]
        step = lambda variance, drive: (drive + p[2] * variance, variance)  # noqa: E731
        spreads = (df - 2) * lax.scan(step, 1.0, p[0] + p[1] * squares, unroll=unroll)[1]
        peak = lax.lgamma((df + 1) / 2) - lax.lgamma(df / 2) - np.log(np.pi) / 2
        return (
            steps * peak - 0.5 * (jnp.log(spreads) + (df + 1) * jnp.log1p(squares / spreads)).sum()
        )

    return 5, {"ardist": ours} | scans(by_scan)


def var(steps):
    y = np.random.default_rng(0).normal(size=(steps + 2, 3))
    data = np.vstack([y[2:].T, y[1:-1].T, y[:-2].T, np.ones(steps)])

    def unpack(p):
        return p[:18].reshape(2, 3, 3), p[18:21], jnp.tril(p[21:].reshape(3, 3)) + jnp.eye(3)

    def ours(p):
        coef, intercept, factor = unpack(p)
        network, head = networks.VAR(coef, intercept), heads.MultivariateGaussian(3, factor)
        return AutoregressiveDistribution(network, head, (steps, 3), prefix=y[:2]).log_prob(y[2:])

    def by_inverse(p):
        coef, intercept, factor = unpack(p)
        inverse = jax.scipy.linalg.solve_triangular(factor, jnp.eye(3), lower=True)
        errors = y[2:].T - intercept[:, None] - jnp.hstack(coef) @ data[3:9]
        return score([inverse @ errors], factor)

    def by_variable(p):
        coef, intercept, factor = unpack(p)
        errors = [data[k] - intercept[k] - coef[:, k].ravel() @ data[3:9] for k in range(3)]
        return score(whiten(factor, *errors), factor)

    def by_whitened_coefficients(p):
        coef, intercept, factor = unpack(p)
        rows = whiten(factor, *jnp.hstack([jnp.eye(3), *-coef, -intercept[:, None]]))
        return score([row @ data for row in rows], factor)

    def whiten(factor, a, b, c):
        a = a / factor[0, 0]
        b = (b - factor[1, 0] * a) / factor[1, 1]
        return a, b, (c - factor[2, 0] * a - factor[2, 1] * b) / factor[2, 2]

    def score(whitened, factor):
        return sum(normal(z, 1.0) for z in whitened) - steps * jnp.log(factor.diagonal()).sum()

    return 30, {
        "ardist": ours,
        "inverse": by_inverse,
        "by variable": by_variable,
        "whitened coefficients": by_whitened_coefficients,
    }


def poisson_ar(steps):
    y = np.random.default_rng(0).poisson(3, steps + 5)
    matrix, constant = lag_matrix(np.log1p(y), 5), gammaln(y[5:] + 1).sum()

    def ours(p):
        network = networks.Transformed(networks.AR(p[:5], p[5]), jnp.log1p)
        d = AutoregressiveDistribution(network, heads.Poisson(), steps, prefix=y[:5])
        return d.log_prob(y[5:])

    def by_hand(p):
        log_mean = p[:6] @ matrix
        return (y[5:] * log_mean - jnp.exp(log_mean)).sum() - constant

    return 6, {"ardist": ours, "lag matrix": by_hand}


def negative_binomial_ar(steps):
    y = np.random.default_rng(0).negative_binomial(3, 0.5, steps + 5)
    matrix, constant = lag_matrix(np.log1p(y), 5), gammaln(y[5:] + 1).sum()

    def ours(p):
        network = networks.Transformed(networks.AR(p[:5], p[5]), jnp.log1p)
        head = heads.NegativeBinomial(jnp.exp(p[6]))
        return AutoregressiveDistribution(network, head, steps, prefix=y[:5]).log_prob(y[5:])

    def by_hand(p):
        log_mean, r = p[:6] @ matrix, jnp.exp(p[6])
        terms = lax.lgamma(y[5:] + r) + y[5:] * log_mean
        terms -= (y[5:] + r) * jnp.log(r + jnp.exp(log_mean))
        return terms.sum() + steps * (r * p[6] - lax.lgamma(r)) - constant

    return 7, {"ardist": ours, "lag matrix": by_hand}


def panel(steps, series=1000):
    y = np.random.default_rng(0).normal(size=(series, steps + 2))

    def ours(p):
        p = p.reshape(series, 4)
        network, head = networks.AR(p[:, :2], p[:, 2]), heads.Gaussian(jnp.exp(p[:, 3]))
        d = AutoregressiveDistribution(network, head, steps, prefix=y[:, :2])
        return d.log_prob(y[:, 2:]).sum()

    def by_slices(p):
        a, b, intercept, log_scale = p.reshape(series, 4).T[..., None]
        means = intercept + a * y[:, 1:-1] + b * y[:, :-2]
        return normal(y[:, 2:] - means, jnp.exp(log_scale[:, 0]))

    def by_matrix(p):
        p = p.reshape(series, 4)
        means = jnp.einsum("nkt,nk->nt", lag_matrix(y, 2).swapaxes(0, 1), p[:, :3])
        return normal(y[:, 2:] - means, jnp.exp(p[:, 3]))

    return 4 * series, {"ardist": ours, "slices": by_slices, "lag matrix": by_matrix}


MODELS = {
    "AR(5)": ar,
    "stationary AR(5)": stationary_ar,
    "ARMA(1, 1)": arma,
    "GARCH(1, 1)": garch,
    "Student-t GARCH(1, 1)": student_garch,
    "VAR(2) of 3": var,
    "Poisson AR(5)": poisson_ar,
    "negative binomial AR(5)": negative_binomial_ar,
    "1,000 AR(2) series": panel,
}


def looped(log_prob, size, repeats, *arguments):
    """Runs the gradient of `log_prob(p, *arguments)` so many times in one program."""

    @jax.jit
    def run(start, *arguments):
        def step(p, _):
            value, gradient = jax.value_and_grad(log_prob)(p, *arguments)
            return p + 1e-15 * (gradient + value), None

        return lax.scan(step, start, length=repeats)[0]

    return partial(run, jnp.full(size, 0.1), *jax.device_put(arguments))


def repeats_for(steps, size):
    return max(2_000_000 // (steps * max(size // 10, 1)), 10)


def measure(name, steps):
    size, rivals = MODELS[name](steps)
    point = jnp.full(size, 0.1)
    values = [jax.jit(log_prob)(point) for log_prob in rivals.values()]
    np.testing.assert_allclose(values, values[0], rtol=1e-9)
    repeats = repeats_for(steps, size)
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

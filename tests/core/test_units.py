"""In float32, other units and levels change a result only as the mathematics says, or it raises."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, signal

from ardist import AutoregressiveDistribution, filters, heads, networks
from tests.catalog import release_except

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
NOISE = RNG.normal(size=(5000, 2))
BEFORE, STEPS = 40, 60
COEF, FACTOR = np.array([[[0.6, 0.2], [-0.1, 0.3]]]), np.array([[1, 0], [0.3, 0.8]])


def own_head(f):
    return f, f.head


def under(head, *rest):
    """A network of one's own, which gives a loc, a log scale and any other outputs."""

    def outputs(unit, level, window):
        return jnp.array([level + 0.6 * (window[0] - level), jnp.log(unit), *rest])

    return lambda u, c: (networks.Window(jax.tree_util.Partial(outputs, *as_arrays(u, c)), 1), head)


def as_arrays(*numbers):
    return [np.array(number, float) for number in numbers]


def mixture(unit, level, window):
    loc = level + 0.6 * (window[0] - level)
    return jnp.array([0.3, 0, loc - unit, loc + unit, jnp.log(unit), jnp.log(unit / 2)])


def histogram(unit, level, window):
    return jnp.tanh((window[0] - level) / unit) * jnp.arange(4)


def window(fn, unit, level):
    return networks.Window(jax.tree_util.Partial(fn, *as_arrays(unit, level)), 1)


def regime(mean, sd):
    return networks.AR([0.3], 0.7 * mean), heads.Gaussian(sd)


def state_space(u, c):
    state_cov, noise = u**2 * np.diag([0.1, 0.5]), u**2 * FACTOR @ FACTOR.T
    matrices = np.diag([1, 0.7]), [[1, 1], [1, -0.5]], state_cov, noise
    return own_head(filters.StateSpace(*matrices, diffuse=[True, False]))


def dcc(u, c):
    margins = [networks.GARCH(0.1 * u**2, 0.1, 0.7, m) for m in (networks.AR([0.7], 0.3 * c), c)]
    network = networks.DCC(margins, 0.1, 0.8, [[1, 0.3], [0.3, 1]])
    return network, heads.MultivariateStudentT(2, 6.0, standardized=True)


def structural(u, c):
    parts = {"trend": filters.Trend(0.3 * u, 0.01 * u), "season": filters.Seasonal(3, 0.1 * u)}
    return own_head(filters.Structural(u, **parts))


# From a unit and a level to the parts for `level + unit * x`.
MODELS = {
    "AR": lambda u, c: (networks.AR([0.7, -0.1], 0.4 * c + 0.1 * u), heads.Gaussian(u)),
    "StationaryAR": lambda u, c: (networks.StationaryAR([0.7], u, c + 0.3 * u), heads.Gaussian()),
    "ARMA": lambda u, c: (networks.ARMA([0.7], [0.3], 0.3 * c), heads.Gaussian(u)),
    "GARCH": lambda u, c: (
        networks.GARCH(0.1 * u**2, 0.1, 0.7, networks.AR([0.7], 0.3 * c), gamma=0.1),
        heads.Gaussian(),
    ),
    "GARCH, t": lambda u, c: (
        networks.GARCH(0.1 * u**2, 0.1, 0.8, c),
        heads.StudentT(5.0, standardized=True),
    ),
    "EGARCH": lambda u, c: (
        networks.EGARCH(0.4 * np.log(u), 0.1, gamma=-0.1, beta=0.8, mean=c),
        heads.Gaussian(),
    ),
    "VAR": lambda u, c: (
        networks.VAR(COEF, c * (1 - COEF[0].sum(1))),
        heads.MultivariateGaussian(2, u * FACTOR),
    ),
    "ETS": lambda u, c: (
        networks.ETS(0.5, level=c, beta=0.1, damping=0.9, gamma=0.2, season=[u, -u], scale=u),
        heads.Gaussian(),
    ),
    "DCC": dcc,
    "SARIMA": lambda u, c: own_head(filters.SARIMA(u, ar=[0.7], ma=[0.2], mean=c + 0.3 * u)),
    "differenced": lambda u, c: own_head(filters.SARIMA(u, ma=[-0.4], d=1, mean=0.01 * u)),
    "Trend": lambda u, c: own_head(filters.Trend(u)),
    "Structural": structural,
    "StateSpace": state_space,
    "Switching": lambda u, c: own_head(
        filters.Switching([[0.9, 0.1], [0.2, 0.8]], [regime(c, u), regime(c + u, 2 * u)], start=1)
    ),
    "StudentT": under(heads.StudentT(), 1.5),
    "Spline": under(heads.Spline(2), 0.3, -0.2, 0.1, 0.4, -0.5),
    "GaussianMixture": lambda u, c: (window(mixture, u, c), heads.GaussianMixture(2)),
    "Discretized": lambda u, c: (
        window(histogram, u, c),
        heads.Discretized(c + u * np.array([-np.inf, -1, 0, 1, np.inf])),
    ),
}
ONE_OF_EACH_KIND = "AR", "GARCH", "VAR", "ETS", "SARIMA", "Structural", "StudentT", "Discretized"
HIDDEN = {"SARIMA": "errors", "Trend": "level", "Structural": "trend"}


def series(name):
    x = signal.lfilter([1], [1, -0.7], NOISE[: BEFORE + STEPS], axis=0)
    return x if name in ("VAR", "DCC", "StateSpace") else x[:, 0]


def results(name, unit, level):
    """Each in the units of the standard series."""
    y = level + unit * series(name)
    d = AutoregressiveDistribution(*MODELS[name](unit, level), y[BEFORE:].shape, prefix=y[:BEFORE])
    y, future = y[BEFORE:], d.forecast(y[BEFORE:], 3)
    back = lambda values: (np.asarray(values, float) - level) / unit  # noqa: E731
    found = {
        "log_prob": float(d.log_prob(y)) + y.size * np.log(unit),
        "forecast's log_prob": float(future.log_prob(y[:3])) + y[:3].size * np.log(unit),
        "conditionals": back(d.conditionals(y).mean),
        "forecast": back(future.conditionals(y[:3]).mean),
    }
    if name in HIDDEN:
        part = d.smooth(y)[HIDDEN[name]]
        found |= {"smooth": back(part.mean), "smoothed sd": np.asarray(part.scale, float) / unit}
    return found


@pytest.mark.slow(after=1)
@pytest.mark.parametrize("name", release_except(ONE_OF_EACH_KIND, MODELS))
def test_units_and_levels_change_nothing(name):
    expected = results(name, 1.0, 0.0)
    for unit, level in (1e-12, 0.0), (1e12, 0.0), (1.0, 1e3), (2**-30, 1e3 * 2**-30):
        for what, values in results(name, unit, level).items():
            # A mean is a float32 near the level, and a mixture's is rounded twice.
            is_mean = what in ("conditionals", "forecast", "smooth")
            tolerance = 3e-3 + is_mean * 2.2 * np.spacing(np.float32(level)) / unit
            assert_allclose(
                values, expected[what], atol=tolerance, err_msg=f"{what}, {unit, level}"
            )


@pytest.mark.slow(after=4)
@pytest.mark.parametrize("name", [name for name in MODELS if name != "Discretized"])
def test_the_gradient_that_nuts_follows_is_in_the_same_units(name):
    gradient = jax.jit(jax.grad(lambda d, y: d.log_prob(y), (0, 1)))

    def slopes(unit):
        y = unit * series(name)
        parts, shape = MODELS[name](unit, 0.0), y[BEFORE:].shape
        of_d, of_y = gradient(
            AutoregressiveDistribution(*parts, shape, prefix=y[:BEFORE]), y[BEFORE:]
        )
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(of_d))
        return unit * np.asarray(of_y, float)

    for unit in 1e-12, 1e12:
        assert_allclose(slopes(unit), slopes(1.0), atol=2e-3)


def local_level(y, **options):
    f = filters.Structural(1.0, level=filters.Trend(0.01))
    return AutoregressiveDistribution(f, f.head, len(y) - 1, prefix=y[:1], **options)


def test_a_long_local_level_near_ten_thousand_is_that_near_zero():
    w = 0.01 * NOISE[:, 0].cumsum() + NOISE[:, 1]
    bands = np.array([np.full(4999, 2 + 1e-4), np.full(4999, -1.0)])
    factor = linalg.cholesky_banded(bands, lower=True)
    squares = np.diff(w) @ linalg.cho_solve_banded((factor, True), np.diff(w))
    expected = -squares / 2 - np.log(factor[0]).sum() - 4999 * np.log(2 * np.pi) / 2
    y = w + 1e4
    assert_allclose(local_level(y).log_prob(y[1:]), expected, atol=0.05)
    # The data are rounded before the model sees them, but nothing more is lost.
    rounded = np.float32(y) - 1e4
    traced = jax.jit(lambda y: local_level(y).log_prob(y[1:]))(y)
    assert_allclose(traced, local_level(rounded).log_prob(rounded[1:]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "build",
    [
        lambda s: filters.SARIMA(s, ar=[0.999], seasonal_ar=[0.999], period=12),
        lambda s: filters.StateSpace(1.0, 1.0, s**2, 1.0, initial_cov=1e9),
    ],
)
def test_a_vast_first_variance_gives_what_float64_gives(build):
    def score(scale):
        return AutoregressiveDistribution(*own_head(build(scale)), 60).log_prob(NOISE[:60, 0])

    found = jax.value_and_grad(score)(1.0)
    with jax.enable_x64():
        assert_allclose(found, jax.value_and_grad(score)(1.0), rtol=1e-5)


@pytest.mark.slow
def test_float64_inside_float32_takes_every_transformation():
    def terms(scale):
        f = filters.Trend(scale)
        y = NOISE[:6, 0]
        return AutoregressiveDistribution(f, f.head, 5, prefix=y[:1]).step_log_probs(y[1:])

    def expected(scale):
        return dist.Normal(0, scale).log_prob(np.diff(NOISE[:6, 0]))

    scales = jnp.array([0.5, 2.0])
    for transform in (
        lambda fn: jax.vmap(jax.jacfwd(fn)),
        lambda fn: jax.grad(lambda s: jax.vmap(jax.jit(fn))(s).sum()),
        lambda fn: jax.hessian(lambda s: jax.lax.map(fn, s).sum()),
    ):
        assert_allclose(transform(terms)(scales), transform(expected)(scales), rtol=1e-4)


@pytest.mark.slow
def test_garch_holds_back_the_prefix_that_only_fills_its_lags():
    def model(mean, steps, **arguments):
        network = networks.GARCH(0.1, [0.1], [0.8], mean)
        return AutoregressiveDistribution(network, heads.Gaussian(), steps, **arguments)

    x = series("AR")[:30]
    far = model(networks.AR([0.5], 500), 29, prefix=1000 + x[:1])
    assert_allclose(
        far.log_prob(1000 + x[1:]), model(0, 29).log_prob(x[1:] - x[:-1] / 2), atol=0.01
    )
    assert far.replace(event_shape=4).check(KEY)["incremental"].passed
    # A forecast goes on as the model would have, though its own prefix is longer.
    whole = model(networks.AR([0.5], 1), 4)
    future = whole.replace(event_shape=2).forecast(x[:2], 2)
    assert_allclose(future.step_log_probs(x[2:4]), whole.step_log_probs(x[:4])[2:], rtol=1e-5)


def test_an_arma_whose_prefix_is_too_short_to_forget_its_start_is_refused():
    y = 1000 + series("AR")
    d = AutoregressiveDistribution(*MODELS["ARMA"](1.0, 1000.0), 99, prefix=y[:1])
    with pytest.raises(ValueError, match=r"ARMA starts from values of 0.*SARIMA"):
        d.log_prob(y[1:])


def precisions(jaxpr):
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            yield equation.params["precision"]
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from precisions(inner)


@pytest.mark.slow(after=1)
@pytest.mark.parametrize("name", ["AR", "StationaryAR", "VAR", "StateSpace", "Structural"])
def test_statistical_parts_ask_for_full_precision_in_their_products(name, monkeypatch):
    jax.clear_caches()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    y = series(name)
    d = AutoregressiveDistribution(*MODELS[name](1.0, 0.0), y[BEFORE:].shape, prefix=y[:BEFORE])

    def everything(d):
        return d.log_prob(y[BEFORE:]), d.sample(KEY), d.network(jnp.asarray(y))

    found = set(precisions(jax.make_jaxpr(everything)(d).jaxpr))
    assert found == {(jax.lax.Precision.HIGHEST,) * 2}

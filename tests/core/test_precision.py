"""Data whose noise float32 cannot hold are refused on every path, and no other data are."""

import importlib
import pkgutil

import arch.data
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import statsmodels.datasets
from numpy.testing import assert_allclose
from numpyro.distributions.transforms import AffineTransform, SigmoidTransform
from numpyro.infer.util import log_density
from scipy import stats

import ardist
from ardist import AutoregressiveDistribution, TimeSeries, filters, heads, networks
from ardist._util.precision import lost_noise
from tests.catalog import ar1, nuts

KEY, T = jax.random.key(0), np.arange(400.0)
NOISE = np.random.default_rng(0).normal(size=400)
WALK = 1e7 + 0.3 + NOISE[:60].cumsum()
REFUSAL = r"float32 cannot hold.*level of 1e\+07.*noise is about.*enable_x64.*subtract the level"


def is_refused(values):
    values = np.asarray(values)
    return lost_noise(values.reshape(-1, values.shape[-1], 1)) is not None


def with_a_reset(at):
    meter = 5e7 + (10 + NOISE).cumsum()
    return meter - meter[at - 1] * (at <= T)


LOST = {
    "noise": 1e6 + NOISE,
    "a walk": 1e6 + NOISE.cumsum(),
    "below zero": -1e6 + NOISE,
    "in a small unit": 1e-12 * (1e6 + NOISE),
    "in a large unit": 1e12 * (1e6 + NOISE),
    "ten values": 1e6 + NOISE[:10],
    "far below the spacing": 1e7 + 0.4 + 0.1 * NOISE[:41].cumsum(),
    "a late reset": with_a_reset(300),
    "an early reset": with_a_reset(20),
    "a zero each week": np.where(T % 7, 1e7 + NOISE, 0),
    "every other value missing": np.where(T % 2, np.nan, 1e6 + NOISE),
    "filled forward": np.repeat(1e6 + NOISE[:40], 10),
    "under a season": 1e7 + 1e3 * np.sin(T * np.pi / 6) + NOISE,
    "under a weekly pattern": 5e6 + np.resize(1e3 * NOISE[:7], 400) + NOISE,
    "under a pattern and a trend": 5e6 + np.resize(1e3 * NOISE[:24], 400) + 20 * T + NOISE,
    "under a trend": 1e6 + 50 * T + NOISE,
    "one series of a panel": np.array([NOISE, 1e6 + NOISE, NOISE]),
    "one column of a table": NOISE.reshape(-1, 4) + np.array([0, 1e6, 0, 0]),
}
# Rounding leaves no trace of the noise of these.
LOST_UNSEEN_ONCE_ROUNDED = {
    "all one float32": 1e10 + NOISE,
    "under a steep trend": 1e7 + 1e3 * T + NOISE,
    "quiet at first": 1e8 + NOISE * np.where(T < 200, 1, 1e4),
}
HELD = {
    "noise": 3e4 + NOISE,
    "a walk": 3e4 + NOISE.cumsum(),
    "a long walk": 3e4 + np.random.default_rng(0).normal(size=200_000).cumsum(),
    "many short series": 1e4 + np.random.default_rng(0).normal(size=(100_000, 4)),
    "sorted rows": np.sort(100 + np.random.default_rng(0).normal(size=100_000))[:, None],
    "one wild reading": np.where(T == 99, 1e12, NOISE),
    "a constant": np.full(100, 1e8 + 0.3),
    "a constant but for rounding": np.where(T % 2, 0.3, 0.1 + 0.2),
    "a computed constant": np.diff(np.linspace(100, 101, 200)),
    "a wave to six decimals": np.sin(T / 50).round(6),
    "interest in cents": (1000 * 1.005**T).round(2),
    "a pattern": 1e6 + np.resize(1e3 * NOISE[:7], 400),
    "a log computed in float32": jnp.log(jnp.linspace(1, 1.1, 200)),
    "steps": np.repeat([1e6, 2e6, 1.5e6], 50),
    "a ramp of integers": 1e6 + T,
    "a ramp with a reset": np.r_[1e6 + T, T],
    "a fine ramp": np.linspace(0, 1, 100_000),
    "years": 1959 + T / 12,
    "a wave": 100 + np.sin(T / 30),
    "a slow wave": np.sin(np.arange(20_000) / 2000),
    "a wave computed in float32": jnp.sin(jnp.linspace(0, 100, 1000)),
    "tanh computed in float32": jnp.tanh(jnp.linspace(-20, 20, 1000)),
    "a logistic curve": 1 / (1 + np.exp(100 - T)),
    "a bump": 1 + np.exp(-(((T - 200) / 20) ** 2)),
    "growth": np.exp(T / 10),
    "a damped oscillation": 5 + 0.9**T * np.cos(T),
    "interpolated": np.interp(T, T[::20], 300 + NOISE[:20]),
}
HELD_UNLESS_ROUNDED = {"a ramp": 1e6 + 0.1 * T, "a wave": 1e6 + np.sin(T / 10)}


@pytest.mark.parametrize("name", LOST)
def test_lost_noise_is_found_before_and_after_rounding(name):
    assert is_refused(LOST[name]) and is_refused(np.float32(LOST[name]))


@pytest.mark.parametrize("name", LOST_UNSEEN_ONCE_ROUNDED)
def test_noise_that_rounding_would_erase_is_found_before(name):
    assert is_refused(LOST_UNSEEN_ONCE_ROUNDED[name])


@pytest.mark.parametrize("name", HELD)
def test_no_false_alarm(name):
    assert not is_refused(HELD[name]) and not is_refused(np.float32(HELD[name]))


@pytest.mark.parametrize("name", HELD_UNLESS_ROUNDED)
def test_a_smooth_curve_at_a_high_level_passes_every_door(name):
    y = HELD_UNLESS_ROUNDED[name]
    d = ar1(1.0, 390, prefix=y[:10])
    assert np.isfinite(log_density(lambda: ardist.observe("y", d, y[10:]), (), {}, {})[0])
    assert np.isfinite(d.forecast(y[10:], 1).log_prob(y[-1:]))
    assert is_refused(np.float32(y))  # The rounding is then all that a model could find.


def shipped_frames():
    for package in statsmodels.datasets, arch.data:
        for module in pkgutil.iter_modules(package.__path__):
            if module.ispkg and module.name != "tests":
                data = importlib.import_module(f"{package.__name__}.{module.name}")
                yield module.name, data.load() if package is arch.data else data.load_pandas().data


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_no_series_of_statsmodels_or_arch_is_refused():
    series = {
        (source, name): column.to_numpy(float)
        for source, frame in shipped_frames()
        for name, column in pd.DataFrame(frame).select_dtypes("number").items()
    }
    assert len(series) > 200
    forms = np.asarray, np.float32, np.log
    assert [k for k, y in series.items() if any(is_refused(form(y)) for form in forms)] == []
    for source, frame in shipped_frames():
        table = pd.DataFrame(frame).select_dtypes("number").to_numpy(float)[None]
        for column in range(table.shape[-1]):
            others = np.delete(table, column, -1)
            assert lost_noise(table[..., [column]], others) is None, (source, column)


def walk(scale=1.0, **arguments):
    arguments = arguments or {"event_shape": 59, "prefix": WALK[:1]}
    return AutoregressiveDistribution(networks.AR([1.0]), heads.Gaussian(scale), **arguments)


def trend():
    return AutoregressiveDistribution(filters.Trend(1.0), event_shape=59, prefix=WALK[:1])


def in_a_model(statement):
    return jax.jit(lambda scale: log_density(lambda: statement(scale), (), {}, {})[0])(1.0)


def masked_twice(scale):
    flags = np.ones(2, bool)
    with (
        numpyro.handlers.mask(mask=flags),
        numpyro.plate("p", 2),
        numpyro.handlers.mask(mask=flags),
    ):
        numpyro.sample("y", walk(scale), obs=np.tile(WALK[1:], (2, 1)))


def with_a_covariate(rows):
    return AutoregressiveDistribution(
        filters.SARIMA(1.0, covariate_coef=[1.0]), None, len(rows), covariates=rows
    )


def shifted(data, level):
    return jax.tree.map(lambda x: x + level if x.dtype == float else x, data)


def with_a_latent_scale(y):
    numpyro.sample("y", walk(numpyro.sample("scale", dist.LogNormal())), obs=y[1:])


DOORS = {
    "prefix": lambda: walk(event_shape=1, prefix=WALK),
    "covariates": lambda: with_a_covariate(WALK[:, None]),
    "shifted since it was read": lambda: walk(data=shifted(TimeSeries(WALK - 1e7), 1e7)),
    "data": lambda: walk(data=TimeSeries(WALK)),
    "replace": lambda: ar1(0.5).replace(data=TimeSeries(WALK)),
    "log_prob": lambda: walk().log_prob(WALK[1:]),
    "rounded": lambda: walk().log_prob(jnp.asarray(WALK[1:])),
    "a Series": lambda: walk().log_prob(pd.Series(WALK[1:])),
    "step_log_probs": lambda: walk().step_log_probs(WALK[1:]),
    "conditionals": lambda: walk().conditionals(WALK[1:]),
    "residuals": lambda: walk().residuals(KEY, WALK[1:]),
    "forecast": lambda: walk().forecast(WALK[1:], 1),
    "impute": lambda: walk().impute(KEY, WALK[1:], T[:59] != 9, 1),
    "sample": lambda: walk().sample(KEY),
    "draws of one step": lambda: walk().replace(event_shape=1).sample(KEY, (20,)),
    "smooth": lambda: trend().smooth(WALK[1:]),
    "a transform": lambda: walk().replace(transform=AffineTransform(1e7, 1)).log_prob(WALK[1:]),
    "fit": lambda: ardist.fit(KEY, walk(), WALK[1:]),
    "tabular": lambda: ardist.tabular(KEY, pd.DataFrame({"x": WALK})),
    "obs": lambda: in_a_model(lambda scale: numpyro.sample("y", walk(scale), obs=WALK[1:])),
    "masks": lambda: in_a_model(masked_twice),
    "observe": lambda: in_a_model(lambda scale: ardist.observe("y", walk(scale), WALK[1:])),
    "single steps": lambda: in_a_model(lambda s: ardist.observe("y", dist.Normal(1e7, s), WALK)),
    "censored": lambda: in_a_model(lambda s: ardist.observe("y", walk(s), WALK[1:], upper=1e7)),
    "an argument of jit": lambda: jax.jit(lambda d: d.log_prob(WALK[1:]))(walk()),
    "a traced TimeSeries": lambda: jax.jit(ar1(1.0, 60).log_prob)(TimeSeries(WALK)),
    "NUTS": lambda: nuts(with_a_latent_scale, WALK),
    "jit_model_args": lambda: nuts(with_a_latent_scale, WALK, jit_model_args=True),
}


@pytest.mark.parametrize("door", DOORS)
def test_every_door_refuses(door):
    with pytest.raises(ValueError, match=REFUSAL):
        DOORS[door]()


def test_both_fixes_give_the_right_density():
    expected = stats.norm.logpdf(np.diff(WALK)).sum()
    centred = WALK - 1e7
    assert_allclose(walk(event_shape=59, prefix=centred[:1]).log_prob(centred[1:]), expected, 1e-6)
    with jax.enable_x64():
        assert_allclose(walk().log_prob(WALK[1:]), expected, rtol=1e-9)
        assert_allclose(
            walk(data=TimeSeries(WALK, condition_on=1)).log_prob(WALK[1:]), expected, 1e-9
        )


def test_only_the_values_that_a_time_series_has_now_count():
    late, expected = TimeSeries(np.r_[NOISE[:40], WALK]), stats.norm.logpdf(NOISE[:40]).sum()
    for data in late.before(40), shifted(TimeSeries(1e7 + NOISE[:40]), -1e7):
        assert_allclose(ar1(0.0, 40).log_prob(data), expected, rtol=1e-6)


def test_a_covariate_needs_only_its_spread_and_a_draw_only_some_noise():
    population = 3e8 + 2e5 * T + 100 * NOISE
    assert_allclose(with_a_covariate(population[:, None]).covariates[:, 0], population, rtol=1e-6)
    d = AutoregressiveDistribution(networks.AR([0.5], 1.0), heads.Gaussian(1e-6), 100)
    assert_allclose(d.sample(KEY)[-1], 2, rtol=1e-5)
    saturating = walk(20.0, event_shape=100, prefix=[1 - 1e-7], transform=SigmoidTransform())
    assert (saturating.sample(KEY, (20,)) > 0.999).all(1).any()


def regression(**arguments):
    network = networks.AR([], 0.0, covariate_coef=[1.0])
    return AutoregressiveDistribution(network, heads.Gaussian(1.0), **arguments)


DRIVER = 1e3 * np.random.default_rng(1).normal(size=(400, 1))
UNDER_A_COVARIATE = {
    "arrays": lambda y: regression(event_shape=400, covariates=DRIVER).log_prob(y),
    "a panel": lambda y: regression(event_shape=400, covariates=DRIVER).log_prob([NOISE, y]),
    "a TimeSeries": lambda y: regression(data=TimeSeries(y, covariates=DRIVER, condition_on=3)),
    "other covariates": lambda y: regression(data=TimeSeries(y), covariates=DRIVER),
    "traced": lambda y: jax.jit(regression(event_shape=400, covariates=DRIVER).log_prob)(
        TimeSeries(y, covariates=DRIVER)
    ),
    "single steps with gaps": lambda y: in_a_model(
        lambda s: ardist.observe(
            "y", dist.Normal(0, s), TimeSeries(np.where(T % 9 == 4, np.nan, y), covariates=DRIVER)
        )
    ),
}


@pytest.mark.parametrize("route", UNDER_A_COVARIATE)
def test_noise_that_a_covariate_hides_is_found(route):
    explained = DRIVER[:, 0] + NOISE
    UNDER_A_COVARIATE[route](3e4 + explained)
    for y in 1e7 + explained, np.float32(1e7 + explained), 1e7 + DRIVER[:, 0] + NOISE.cumsum():
        with pytest.raises(ValueError, match=REFUSAL):
            UNDER_A_COVARIATE[route](y)


def test_exact_relations_and_useless_covariates_raise_no_alarm():
    waves = np.float32([np.sin(T / 10), np.cos(T / 10), np.ones(400), np.sin(T / 10)]).T
    many = np.random.default_rng(1).normal(size=(400, 390))
    cases = [
        (1e6 + np.sin(T / 10), waves),
        (1e6 + 0.1 * T, T[:, None]),
        (1e6 + 2 * DRIVER[:, 0], DRIVER),
        (np.repeat([1e6, 1e6 + 1], 200), DRIVER),
        (3e4 + NOISE, many),
    ]
    assert [lost_noise(y[None, :, None], rows[None]) for y, rows in cases] == [None] * len(cases)


def test_counts_and_padding_are_not_checked():
    counts = 2_000_000 + np.arange(60) % 3
    expected = stats.poisson.logpmf(counts, 2e6).sum()
    d = AutoregressiveDistribution(networks.AR([], np.log(2e6)), heads.Poisson(), 60)
    for value in counts, TimeSeries(counts):
        assert_allclose(d.log_prob(value), expected, rtol=1e-4)
        log_joint = in_a_model(
            lambda s, value=value: ardist.observe("y", dist.Poisson(2e6 * s), value)
        )
        assert_allclose(log_joint, expected, rtol=1e-4)
    padded = np.r_[NOISE[:9], WALK]
    assert_allclose(
        ar1(0.0, 69, lengths=9).log_prob(padded), stats.norm.logpdf(NOISE[:9]).sum(), 1e-6
    )


def test_an_exact_fit_has_no_maximum_though_rounding_looks_like_noise():
    y = 0.1 * T[:40]
    d = AutoregressiveDistribution(networks.AR([0.5], 0.0), heads.Gaussian(1.0), 39, prefix=y[:1])
    with pytest.raises(RuntimeError, match="no maximum"):
        ardist.fit(KEY, d, y[1:], progress=False)

"""A chain for each series, against the closed form of each series' own posterior."""

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.infer import MCMC, NUTS, SA
from scipy import stats

import ardist
from ardist import AutoregressiveDistribution, PerSeries, TimeSeries, filters, heads, networks

DAYS, KEY = pd.date_range("2024-01-01", periods=16, name="day"), jax.random.key(0)
SCALES = pd.Series({"a": 1.0, "b": 100.0, "c": 0.01})
WIDE = SCALES * pd.DataFrame(np.random.default_rng(0).normal(3, 1, (16, 3)), DAYS, SCALES.index)
WIDE.iloc[:3, 1] = WIDE.iloc[-4:, 2] = WIDE.iloc[-2:] = WIDE.iloc[6, 0] = np.nan
FRAME = WIDE.rename_axis(columns="shop").melt(ignore_index=False, value_name="y").reset_index()
FRAME["price"] = FRAME["shop"].map(SCALES) * (1 + FRAME["day"].dt.day % 3)


def read(frame=FRAME, **options):
    options = {"covariates": ["price"]} | options
    return TimeSeries(frame, time="day", id="shop", value="y", **options)


def with_a_filter(data):
    scale = jnp.nanstd(data.values)
    f = filters.SARIMA(scale, covariate_coef=numpyro.sample("slope", dist.Normal(0, 3))[None])
    ardist.observe("y", AutoregressiveDistribution(f, data=data), data)


def with_single_steps(data):
    slope = numpyro.sample("slope", dist.Normal(0, 3))
    mean = numpyro.deterministic("mean", slope * data.covariates[:, 0])
    ardist.observe("y", dist.Normal(mean, jnp.nanstd(data.values)), data)


def exact(frame):
    """By shop: the mean and the sd of the slope, and the scale of the noise."""

    def of_shop(rows):
        scale = rows["y"].std(ddof=0)
        variance = 1 / (1 / 9 + (rows["price"] ** 2).sum() / scale**2)
        return pd.Series([variance * rows["price"] @ rows["y"] / scale**2, variance**0.5, scale])

    return frame.dropna().groupby("shop")[["price", "y"]].apply(of_shop).to_numpy().T


def run(model, data, *args, draws=1000, fields=(), **options):
    mcmc = MCMC(
        PerSeries(NUTS(model)), num_warmup=150, num_samples=draws, progress_bar=False, **options
    )
    mcmc.run(KEY, data, *args, extra_fields=fields)
    return mcmc


@pytest.fixture(
    scope="module", params=[with_a_filter, pytest.param(with_single_steps, marks=pytest.mark.slow)]
)
def mcmc(request):
    return run(request.param, read(), fields=["adapt_state.step_size"])


def assert_forecasts(draws, past, prices):
    """`draws` is `(draws, shops, steps)`, and `prices` is `(shops, steps)`."""
    mean, sd, scale = exact(past)[..., None]
    z = (draws - mean * prices) / np.hypot(scale, sd * prices)
    assert_allclose(z.mean(0), 0, atol=0.12)
    assert_allclose(z.std(0), 1, atol=0.08)


def test_each_series_has_its_own_posterior_terms_and_forecast(mcmc):
    slopes, (mean, sd, scale) = mcmc.get_samples()["slope"], exact(FRAME)
    assert_allclose((slopes.mean(0) - mean) / sd, 0, atol=0.2)
    assert_allclose(slopes.std(0), sd, rtol=0.15)
    fit = ardist.to_arviz(mcmc, until="2024-01-16", paths_per_draw=3)
    assert fit["posterior"]["slope"].dims == ("chain", "draw", "shop")
    assert len(np.unique(fit["sample_stats"]["step_size"].sel(shop=["a", "b", "c"]))) == 3
    rows, terms = FRAME.dropna(), fit["log_likelihood"]["y"][0, -1]
    shops = pd.factorize(rows["shop"])[0]
    assert_array_equal(terms["time"], rows["day"])
    assert_allclose(
        terms,
        stats.norm(slopes[-1, shops] * rows["price"], scale[shops]).logpdf(rows["y"]),
        atol=1e-4,
    )
    future = fit["predictions"]["y"].values.reshape(3000, 3, -1)[..., -2:]
    assert_forecasts(future, FRAME, FRAME["price"].to_numpy().reshape(3, -1)[:, -2:])
    assert abs(np.corrcoef(future[:, :, 0].T) - np.eye(3)).max() < 0.08


@pytest.mark.slow
def test_a_saved_fit_forecasts_a_scenario(mcmc, tmp_path):
    ardist.to_arviz(mcmc).to_netcdf(tmp_path / "fit.nc")
    options = {"model": mcmc.sampler.model, "horizon": 2}
    prices = np.outer(SCALES, [5, 7])
    saved = az.from_netcdf(tmp_path / "fit.nc")
    fit = ardist.to_arviz(
        saved, model_args=(read(),), covariates=prices[..., None], paths_per_draw=3, **options
    )
    assert_forecasts(fit["predictions"]["y"].values.reshape(3000, 3, 2), FRAME, prices)
    with pytest.raises(ValueError, match="The fit is for the 3 series"):
        ardist.to_arviz(saved, model_args=(read(FRAME.replace("a", "z")),), **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "spans"),
    [({}, [(1, 7), (1, 8)]), ({"refit_every": 2}, [(1, 7)] * 2), ({"window": 4}, [(4, 7), (5, 8)])],
)
def test_a_backtest_fits_each_series_to_its_past(mcmc, options, spans):
    result = ardist.backtest(
        KEY, mcmc, start="2024-01-08", horizon=2, paths_per_draw=3, progress=False, **options
    )
    prices = FRAME["price"].to_numpy().reshape(3, -1)
    for origin, span in enumerate(spans):
        draws = result["draws"].isel(origin=origin).transpose("draw", "shop", "lead").values
        assert_forecasts(
            draws, FRAME[FRAME["day"].dt.day.between(*span)], prices[:, 7 + origin : 9 + origin]
        )
    assert_allclose(result["observed"].isel(lead=0), WIDE[7:13])


def of_logs(data):
    network = networks.AR([0.0], intercept=numpyro.sample("mean", dist.Normal(0, 5)))
    d = AutoregressiveDistribution(
        network, heads.Gaussian(1.0), data=data, transform=dist.transforms.ExpTransform()
    )
    ardist.observe("y", d, data)


@pytest.mark.slow
def test_a_series_that_fails_is_named_and_the_others_stay():
    frame = FRAME.assign(y=FRAME["y"].mask(FRAME.index == 6, 2.0))
    sound = run(of_logs, read(frame, covariates=None, condition_on=1), draws=60)
    frame.loc[20, "y"] = -1
    with pytest.warns(UserWarning, match=r"1 of the 3 series, \['b'\], could not start"):
        mcmc = run(of_logs, read(frame, covariates=None, condition_on=1), draws=60)
    assert_array_equal(
        mcmc.get_samples()["mean"], np.where([1, 0, 1], sound.get_samples()["mean"], np.nan)
    )
    with pytest.warns(UserWarning, match=r"\['b'\], failed"):
        fit = ardist.to_arviz(mcmc, horizon=1)
    assert ardist.forecast_table(fit)["mean"].isna().tolist() == [False, True, False]
    assert set(fit["log_likelihood"]["shop"].values) == {"a", "c"}
    with pytest.raises(ValueError, match="No chain could start"):
        run(of_logs, read(frame.assign(y=-1.0), covariates=None, condition_on=1), draws=60)


@pytest.mark.slow
def test_a_forecast_that_overflows_loses_only_its_series():
    def model(data):
        network = networks.AR(
            [0.0], covariate_coef=numpyro.sample("slope", dist.Uniform(1, 2))[None]
        )
        ardist.observe(
            "y", AutoregressiveDistribution(network, heads.LogNormal(1.0), data=data), data
        )

    frame = FRAME.assign(y=2.0, price=np.where(FRAME.index == 47, 1000, 1.0))
    mcmc = run(model, read(frame.assign(y=frame["y"].mask(frame["day"] == DAYS[-1]))), draws=20)
    with pytest.warns(UserWarning, match=r"forecast of 'y' failed for 1 of the 3 series, \['c'\]"):
        assert ardist.forecast_table(ardist.to_arviz(mcmc, horizon=1))["mean"].isna().tolist() == [
            0,
            0,
            1,
        ]


@pytest.mark.slow
def test_a_latent_series_and_bounds_from_the_data_agree_with_the_filter():
    def latent(data):
        scale = jnp.nanstd(data.values)
        numpyro.sample("bounded", dist.Uniform(scale, 2 * scale))
        walk = AutoregressiveDistribution(
            filters.Trend(0.5, initial_scale=3.0), event_shape=len(data)
        )
        ardist.observe("y", dist.Normal(scale * numpyro.sample("level", walk), scale), data)

    fit = ardist.to_arviz(run(latent, read(covariates=None), draws=2000), horizon=2)
    assert_allclose(
        fit["posterior"]["bounded"].mean(["chain", "draw"]), 1.5 * WIDE.std(ddof=0), rtol=0.03
    )
    for shop, column in WIDE.items():
        y = (column / column.std(ddof=0))[column.first_valid_index() : column.last_valid_index()]
        steps, is_known = np.arange(len(y) + 2), np.r_[y.notna(), False, False]
        cov = 9 + 0.25 * np.minimum.outer(steps, steps) + np.eye(len(steps))
        weights = np.linalg.solve(cov[is_known][:, is_known], cov[is_known, -2:]).T
        draws = fit["predictions"]["y"].sel(shop=shop).values[0] / column.std(ddof=0)
        assert_allclose(draws.mean(0), weights @ y.dropna(), atol=0.15)
        assert_allclose(
            draws.var(0), np.diag(cov[-2:, -2:] - weights @ cov[is_known, -2:]), rtol=0.12
        )


@pytest.mark.slow
@pytest.mark.parametrize("method", ["sequential", "vectorized", "parallel"])
def test_several_chains(method):
    slopes = run(
        with_single_steps, read(), draws=300, num_chains=2, chain_method=method
    ).get_samples(True)["slope"]
    mean, sd, _ = exact(FRAME)
    assert slopes.shape == (2, 300, 3) and (slopes[0] != slopes[1]).all()
    assert_allclose((slopes.mean(1) - mean) / sd, 0, atol=0.4)


@pytest.mark.slow
def test_the_draws_are_the_same_on_any_number_of_devices():
    def slopes():
        return np.asarray(run(with_single_steps, read(), draws=20).get_samples()["slope"])

    with jax.set_mesh(jax.make_mesh((1,), ("series",))):
        expected = slopes()
    assert_array_equal(slopes(), expected)
    with jax.set_mesh(jax.make_mesh((3,), ("series",))):
        assert_array_equal(slopes(), expected)


def with_scale(of_data):
    def model(data):
        ardist.observe("y", dist.Normal(numpyro.sample("mean", dist.Normal()), of_data(data)), data)

    return model


def with_a_sum(data):
    with_a_filter(data)
    numpyro.deterministic("effect", data.covariates.sum())


@pytest.mark.slow(after=3)
@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (with_a_filter, [WIDE.to_numpy()], "needs one `ardist.TimeSeries`"),
        (with_a_filter, [TimeSeries(WIDE["a"])], "needs a panel"),
        (with_scale(len), [read()], "The density of 'y' changes if its series is padded"),
        (with_scale(lambda data: 1 + jnp.std(jnp.nan_to_num(data.values))), [read()], "padded"),
        (
            with_scale(lambda data: jnp.std(data.values)),
            [read(FRAME.query("shop != 'a'"))],
            "jnp.nanmean",
        ),
        (with_scale(lambda data: data.covariates.mean()), [read()], "padded"),
        (
            with_scale(lambda data: data.covariates.mean()),
            [read(FRAME.assign(price=FRAME["price"].where(FRAME["shop"] == "b", 1.0)))],
            "padded",
        ),
        (with_a_sum, [read()], "The value of 'effect' changes if its series is padded"),
        (with_scale(lambda data: np.nanstd(data.values)), [read()], "is traced"),
        (with_scale(lambda data: data.time.day.to_numpy()), [read()], "`ardist.features`"),
        (of_logs, [read(covariates=None)], "gaps, which cannot be latent"),
    ],
)
def test_what_one_program_cannot_serve_is_refused(model, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run(model, *arguments, draws=2)


def test_only_hamiltonian_kernels_are_taken():
    with pytest.raises(TypeError, match="must be a `NUTS` or an `HMC`"):
        PerSeries(SA(with_a_filter))


@pytest.mark.slow
def test_a_backtest_refuses_a_scale_from_the_whole_frame():
    mcmc = run(with_scale(lambda data: FRAME["y"].std()), read(), draws=4)
    with pytest.raises(ValueError, match="would see its future"):
        ardist.backtest(KEY, mcmc, start="2024-01-08", progress=False)
    with pytest.raises((NotImplementedError, ImportError), match=r"PerSeries|needs ArviZ"):
        ardist.lfo(KEY, mcmc, start="2024-01-08")


@pytest.mark.slow
def test_a_start_from_zeros_is_checked_for_every_series():
    mcmc = run(of_logs, read(FRAME.drop(6), covariates=None, freq="rows"), draws=2)
    with pytest.raises(ValueError, match="AR starts from values of 0, but the series 'b' starts"):
        ardist.to_arviz(mcmc)


@pytest.mark.slow
def test_a_compiled_chain_fits_other_data_by_their_own_values():
    mcmc, doubled = run(with_a_filter, read(), jit_model_args=True), FRAME.assign(y=2 * FRAME["y"])
    mcmc.run(KEY, read(doubled))
    mean, sd, _ = exact(doubled)
    assert_allclose((mcmc.get_samples()["slope"].mean(0) - mean) / sd, 0, atol=0.2)


@pytest.mark.slow
def test_components_and_calendar_features_keep_each_series_own_dates():
    def model(data):
        effects = numpyro.sample("effects", dist.Normal(np.arange(1, 7), 1e-3).to_event())
        f = filters.Structural(1e-2, level=filters.Trend(1e-2), covariate_coef=effects)
        ardist.observe("y", AutoregressiveDistribution(f, data=data), data)

    levels = pd.Series({"a": 10.0, "b": 20.0, "c": 30.0})
    y = FRAME["shop"].map(levels) + FRAME["day"].dt.day_of_week
    frame = FRAME.assign(y=y.where(FRAME["y"].notna()), region="north")
    options = {"value": "y", "covariates": [ardist.features.weekday()], "condition_on": 1}
    data = TimeSeries(frame, time="day", id=["region", "shop"], **options)
    fit = ardist.to_arviz(run(model, data, draws=40), until="2024-01-21", smooth=True)
    table = ardist.forecast_table(fit)
    expected = table["shop"].map(levels) + table["day"].dt.day_of_week
    assert_allclose(table["mean"], expected, atol=0.05)
    level = fit["posterior"]["y_level"].mean(["chain", "draw"]).to_pandas().T
    spans = (WIDE.ffill().shift().notna() & WIDE.bfill().notna()).loc[level.index]
    assert_allclose(level, spans.where(spans).astype(float) * levels, atol=0.05)


@pytest.mark.slow
def test_a_chain_without_a_gradient_has_no_draws():
    with pytest.warns(UserWarning, match=r"\['a'\], could not start.*`jnp.nan_to_num`"):
        mcmc = run(with_single_steps, read(FRAME.drop(6)), draws=10)
    assert_array_equal(np.isnan(mcmc.get_samples()["slope"]).all(0), [True, False, False])


@pytest.mark.slow
def test_the_draws_of_a_chain_that_never_moved_are_not_exported():
    kernel = NUTS(with_single_steps, step_size=0.1, adapt_step_size=False)
    mcmc = MCMC(PerSeries(kernel), num_warmup=0, num_samples=60, progress_bar=False)
    mcmc.run(KEY, read(FRAME.assign(price=FRAME["price"].mask(FRAME["shop"] == "b", 1e7))))
    with pytest.warns(UserWarning, match=r"\['b'\], failed"):
        slopes = ardist.to_arviz(mcmc)["posterior"]["slope"]
    assert_array_equal(slopes.isnull().all(["chain", "draw"]), [False, True, False])


@pytest.mark.parametrize("is_a_panel", [False, True])
def test_a_dated_bound_is_refused(is_a_panel):
    days = pd.date_range("2024-01-01", periods=8)
    frame = pd.DataFrame({"id": np.repeat(["a", "b"], 4), "day": days, "y": 3.0})
    panel = TimeSeries(frame, time="day", id="id", value="y")
    bound = panel if is_a_panel else TimeSeries(pd.Series(3.0, days[:4]))

    def model(data):
        ardist.observe("y", dist.Normal(numpyro.sample("mean", dist.Normal())), data, upper=bound)

    with pytest.raises((TypeError, ValueError), match="a covariate of the panel"):
        MCMC(PerSeries(NUTS(model)), num_warmup=2, num_samples=2).run(jax.random.key(0), panel)

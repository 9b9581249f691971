"""Tests that labelled inputs are matched by their labels, or else refused."""

import itertools

import jax
import numpy as np
import optax
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.distributions.transforms import AffineTransform
from scipy import stats

import ardist
from ardist import AutoregressiveDistribution, TimeSeries, filters, heads, networks
from tests.catalog import ar1

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
MONTHS = pd.date_range("2021-01-01", periods=8, freq="MS")
SHOPS, DRIVERS = ["a", "b", "c"], ["price", "promo"]
Y = xr.DataArray(RNG.normal(size=(3, 8)), {"shop": SHOPS, "month": MONTHS})
X = xr.DataArray(RNG.normal(size=(3, 8, 2)), {"shop": SHOPS, "month": MONTHS, "driver": DRIVERS})
PANEL = {
    "prefix": Y[:, :1],
    "value": Y[:, 1:6],
    "covariates": X[:, :6],
    "future": X[:, 6:],
    "coef": pd.Series([1.0, -2.0], DRIVERS),
    "scale": pd.Series([1.0, 2.0, 3.0], SHOPS),
    "lengths": pd.Series([5, 5, 5], SHOPS),
}


def panel_results(prefix, value, covariates, future, coef, scale, lengths):
    """Returns the total log density, and a weighted sum of the forecast's means."""
    network, head = networks.AR([0.5], covariate_coef=coef), heads.Gaussian(scale)
    d = AutoregressiveDistribution(
        network, head, 5, prefix=prefix, covariates=covariates, lengths=lengths
    )
    total = d.log_prob(value).sum()
    means = d.forecast(value, 2, covariates=future).conditionals(np.zeros(2)).mean
    return [total, (means * d.head.scale[:, None] * np.array([1, 2])).sum()]


def shuffles(value):
    """Yields a copy of `value` for each axis, with that axis in another order."""
    for axis, size in enumerate(value.shape):
        order = np.roll(np.arange(size), 1)
        if isinstance(value, pd.Series):
            yield value.take(order)
        else:
            yield value.isel({value.dims[axis]: order})


def test_a_panel_is_scored_by_its_labels():
    y, x, scale = Y.values, X.values @ [1, -2], np.array([[1], [2], [3]])
    expected = stats.norm.logpdf(y[:, 1:6], 0.5 * y[:, :5] + x[:, 1:6], scale).sum()
    means = np.c_[0.5 * y[:, 5] + x[:, 6], x[:, 7]]
    assert_allclose(panel_results(**PANEL), [expected, (means * scale * [1, 2]).sum()], rtol=1e-5)


@pytest.mark.parametrize("name", PANEL)
def test_shuffling_any_axis_of_any_input_changes_no_result_or_raises(name):
    expected, num_refused = panel_results(**PANEL), 0
    for shuffled in shuffles(PANEL[name]):
        try:
            assert_allclose(panel_results(**PANEL | {name: shuffled}), expected, rtol=1e-5)
        except ValueError as error:
            assert "order" in str(error)
            num_refused += 1
    assert num_refused == {"prefix": 1, "value": 2, "covariates": 1}.get(name, 0)


def test_lengths_go_to_their_own_series():
    d = ar1(0.5, 5, prefix=Y[:, :1], lengths=pd.Series({"c": 1, "a": 5, "b": 2}))
    assert_array_equal(d.lengths, [5, 2, 1])
    with pytest.raises(ValueError, match=r"\['a', 'b', 'z'\].*`prefix` is for \['a', 'b', 'c'\]"):
        d.replace(lengths=pd.Series({"a": 1, "b": 1, "z": 1}))
    with pytest.raises(ValueError, match="`value` is one series, but `lengths`"):
        d.log_prob(Y[0, 1:6].to_series())


SERIES, PRICES = Y[0].to_series(), X[0].to_pandas()


def regression(covariates, **arguments):
    network = networks.AR([0.5], covariate_coef=[1.0, -2.0])
    return AutoregressiveDistribution(
        network, heads.Gaussian(1.0), covariates=covariates, **arguments
    )


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.DataFrame, pa.table])
def test_every_frame_library_is_matched_by_name(convert):
    d = regression(convert({"price": [0.0], "promo": [0.0]}), event_shape=1)
    future = d.forecast([0.0], 1, covariates=convert({"promo": [1.0], "price": [10.0]}))
    assert future.conditionals([0]).mean == 8
    with pytest.raises(TypeError, match=r"column 'price'.*holds dates"):
        regression(
            convert({"price": MONTHS[:1].to_pydatetime().tolist(), "promo": [0.0]}), event_shape=1
        )


MISTAKES = {
    "skips from 2021-02-01 to 2021-04-01.*TimeSeries": lambda: ar1(0.5, 7).log_prob(
        SERIES.drop(MONTHS[2])
    ),
    "2021-03-01 twice": lambda: ar1(0.5, 6, prefix=SERIES[:"2021-03"]).log_prob(SERIES["2021-03":]),
    "followed by `value` skips": lambda: ar1(0.5, 5, prefix=SERIES[:2]).log_prob(SERIES[3:]),
    "newest first": lambda: ar1(0.5, 8).forecast(SERIES[::-1], 1),
    "`value` is at 2021-01-01.*`covariates`.*2021-02-01": lambda: regression(
        PRICES[1:], event_shape=7
    ).log_prob(SERIES[:7]),
    "the forecast is for 2021-07-01 to 2021-08-01": lambda: regression(
        PRICES[:6], event_shape=6
    ).forecast(SERIES[:6], 2, covariates=PRICES[:2]),
    "one series or 2 series": lambda: ar1(0.5, prefix=pd.DataFrame({"y": [1.0, 2.0]})),
    "same labels": lambda: ar1(0.5, 5, prefix=pd.DataFrame(Y.values[:, :1])).log_prob(
        pd.DataFrame(Y.values[:, 1:6])[::-1]
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_labels_that_do_not_fit_are_refused(message):
    with pytest.raises(ValueError, match=message):
        MISTAKES[message]()


def test_a_frame_of_one_dated_column_is_one_series():
    d = ar1(0.5, 6, prefix=SERIES[:2].to_frame("y"))
    assert d.batch_shape == () and d.log_prob(SERIES[2:].to_frame("y")) == d.log_prob(
        SERIES.values[2:]
    )


def test_holidays_are_rows_unless_the_model_has_a_period():
    trading = SERIES.set_axis(pd.bdate_range("2024-12-19", periods=9).delete(4))
    assert ar1(0.5, 8).log_prob(trading) == ar1(0.5, 8).log_prob(trading.values)
    sarima = filters.SARIMA(1.0, seasonal_ma=0.5, period=5)
    for weekly in (sarima, networks.ETS(0.5, level=0.0, season=np.zeros(5))):
        with pytest.raises(ValueError, match="some are missing, such as 2024-12-25"):
            AutoregressiveDistribution(weekly, heads.Gaussian(), 8).log_prob(trading)


def test_a_transform_and_a_mask_follow_a_tables_columns():
    table = pd.DataFrame(RNG.normal(size=(4, 3)) * [1, 10, 100], columns=[*"xyz"])
    network = networks.AnyOrder(3, 2, width=4, depth=1, key=KEY)

    def score(value, transform_columns, mask_columns):
        transform = AffineTransform(
            table.mean()[[*transform_columns]], table.std()[[*transform_columns][::-1]]
        )
        observed = (table > 0)[[*mask_columns]]
        d = AutoregressiveDistribution(network, heads.Gaussian(), 3, observed=table > -np.inf)
        return d.replace(observed=observed, transform=transform).log_prob(table[[*value]])

    for orders in itertools.product(["xyz", "zxy"], repeat=3):
        assert_allclose(score(*orders), score("xyz", "xyz", "xyz"), rtol=1e-6)


def test_a_var_remembers_the_columns_that_it_was_fitted_to():
    frame = pd.DataFrame(RNG.normal(size=(30, 2)) * [1, 10], columns=["gdp", "cpi"])
    parts = networks.VAR(np.zeros((1, 2, 2))), heads.MultivariateGaussian(2, np.eye(2))
    d, _ = ardist.fit(KEY, AutoregressiveDistribution(*parts, (30, 2)), frame, progress=False)
    assert d.log_prob(frame[["cpi", "gdp"]]) == d.log_prob(frame.values)


def test_an_optimiser_and_jit_leave_the_labels():
    d, optimizer = regression(PRICES, event_shape=8), optax.adamw(0.5, weight_decay=0.5)
    updates, _ = optimizer.update(jax.grad(lambda d: d.log_prob(SERIES))(d), optimizer.init(d), d)
    d = optax.apply_updates(d, updates)
    assert_array_equal(d.replace(covariates=PRICES[DRIVERS[::-1]]).covariates, np.float32(PRICES))
    with pytest.raises(ValueError, match="puts that step at 2021-01-01"):
        d.log_prob(SERIES.shift(1, "MS"))
    identity = jax.jit(lambda d: d)
    for lag in 0, 1, 0:  # The second result must not keep the first one's dates.
        shifted_d = identity(regression(PRICES.shift(lag, "MS"), event_shape=8))
        assert np.isfinite(shifted_d.log_prob(SERIES.shift(lag, "MS")))
        with pytest.raises(ValueError, match="puts that step at"):
            shifted_d.log_prob(SERIES.shift(1 - lag, "MS"))
    assert identity._cache_size() == 2


LONG = Y.to_dataframe("sales").join(X.to_dataset("driver").to_dataframe()).reset_index()
LONG = LONG.assign(sales=LONG["sales"].where(LONG["month"] < MONTHS[6]))
OPTIONS = {
    "time": "month",
    "id": "shop",
    "value": "sales",
    "covariates": DRIVERS,
    "condition_on": 1,
}
DATA = TimeSeries(LONG, **OPTIONS)


def model_of(data, scale=(1.0, 2.0, 3.0)):
    network = networks.AR([0.5], covariate_coef=PANEL["coef"][::-1])
    return AutoregressiveDistribution(network, heads.Gaussian(scale), data=data)


def test_a_time_series_gives_every_argument_and_its_own_future():
    d = model_of(DATA)
    means = d.forecast(DATA, 2).conditionals(np.zeros(2)).mean
    results = [d.log_prob(DATA).sum(), (means * d.head.scale[:, None] * np.array([1, 2])).sum()]
    assert_allclose(results, panel_results(**PANEL), rtol=1e-5)
    higher_prices = (
        LONG.drop(columns="sales")
        .assign(price=LONG["price"] + 1)
        .sample(frac=1, axis=1, random_state=0)
    )
    assert_allclose(
        d.forecast(DATA, 2, covariates=higher_prices).conditionals([0, 0]).mean, means + 1, 1e-5
    )
    assert_allclose(
        jax.jit(lambda data: model_of(data).log_prob(data))(DATA), d.log_prob(DATA), 1e-6
    )
    with pytest.raises(ValueError, match="covariates for the series 'a' at 2021-09-01"):
        d.forecast(DATA, 3)


def test_other_data_bring_their_own_prefix_and_covariates():
    later_data = TimeSeries(
        LONG[LONG["month"] > MONTHS[1]], **OPTIONS | {"covariates": DRIVERS[::-1]}
    )
    d = model_of(DATA)
    expected = d.step_log_probs(DATA)[:, 2:].sum(1)
    for log_probs in (
        d.log_prob(later_data),
        d.replace(data=later_data).log_prob(later_data.values),
    ):
        assert_allclose(log_probs, expected, rtol=1e-5)
    other_shops = TimeSeries(LONG.replace({"shop": {"a": "z"}}), **OPTIONS)
    with pytest.raises(ValueError, match=r"`head` is for the series \['a', 'b', 'c'\].*'z'"):
        d.log_prob(other_shops)
    assert model_of(DATA, 1.0).log_prob(other_shops)[2] == d.log_prob(DATA)[0]
    with pytest.raises(ValueError, match="`covariates` puts that step"):
        d.replace(data=DATA, covariates=DATA.covariates[:, :6]).log_prob(
            TimeSeries(LONG.assign(month=LONG["month"] + pd.DateOffset(months=1)), **OPTIONS)
        )


@pytest.mark.slow
def test_a_skipped_month_is_a_gap_that_needs_no_covariates_under_a_filter():
    rows = LONG[(LONG["shop"] == "a") & (LONG["month"] != MONTHS[3])]
    data = TimeSeries(rows, **OPTIONS | {"id": None, "condition_on": 2})

    def model(scale):
        f = filters.SARIMA(scale, seasonal_d=1, period=2, covariate_coef=[1.0, -2.0])
        return AutoregressiveDistribution(f, data=data)

    errors = Y.values[0] - X.values[0] @ [1, -2]

    def exact(scale):
        changes = errors[[2, 4, 5]] - errors[[0, 2, 1]]
        return stats.norm.logpdf(changes, 0, scale * np.sqrt([1, 1, 2])).sum()

    value_and_gradient = jax.value_and_grad(lambda scale: model(scale).log_prob(data))(1.0)
    assert_allclose(value_and_gradient, [exact(1), (exact(1 + 1e-6) - exact(1)) / 1e-6], rtol=1e-4)
    mean = model(1.0).forecast(data, 1).conditionals([0]).mean
    assert_allclose(mean, errors[4] + X.values[0, 6] @ [1, -2], rtol=1e-5)
    with pytest.raises(ValueError, match="covariates are missing at a gap"):
        model(1.0).sample(KEY)
    with pytest.raises(ValueError, match="'price' is missing for the series at 2021-04-01"):
        ardist.observe("y", model_of(data, 1.0), data)


def test_a_gap_in_the_prefix_is_refused_only_where_it_would_be_read():
    data = TimeSeries([1, np.nan, 2, 1], condition_on=3)
    d = AutoregressiveDistribution(networks.AR([0.5]), heads.Gaussian(1.0), data=data)
    assert_allclose(d.log_prob(data), stats.norm.logpdf(0))
    assert_allclose(jax.jit(d.log_prob)(data), stats.norm.logpdf(0))
    with pytest.raises(ValueError, match="prefix has a gap, in the series at 1"):
        d.replace(network=networks.AR([0.5, 0.1]), data=data)


def test_labels_survive_a_file(tmp_path):
    d = model_of(DATA)
    ardist.save(tmp_path / "d", d)
    swapped_data = TimeSeries(LONG, **OPTIONS | {"covariates": DRIVERS[::-1]})
    other_shops = TimeSeries(LONG.replace({"shop": {"a": "z"}}), **OPTIONS)
    like = regression(DATA.covariates, event_shape=5, prefix=DATA.prefix).replace(head=d.head)
    for loaded in ardist.load(tmp_path / "d"), ardist.load(tmp_path / "d", like):
        assert_array_equal(
            loaded.replace(data=swapped_data).log_prob(swapped_data), d.log_prob(DATA)
        )
        with pytest.raises(ValueError, match=r"is for the series \['a', 'b', 'c'\]"):
            loaded.replace(data=other_shops)
    with pytest.raises(ValueError, match="puts that step at 2021-02-01"):
        ardist.load(tmp_path / "d").log_prob(Y[:, 2:7])

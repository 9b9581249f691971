"""Covariates of classes, and covariates that are functions of the date."""

import datetime
import pickle

import holidays
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ardist
from ardist import AutoregressiveDistribution, TimeSeries, features, heads, networks
from tests.conjugate import at_point

DAYS = pd.date_range("2024-01-01", periods=24, name="day")  # from a Monday
FRAME = pd.DataFrame({"day": DAYS, "y": np.random.default_rng(0).normal(size=24)})
FRAME["sky"] = np.resize(["sun", "rain", "fog", "sun", "sun"], 24)
FRAME["price"], FRAME["offer"] = np.arange(24.0) ** 0.5, np.arange(24) % 4 == 0
FRAME.loc[21:, "y"] = np.nan
PAST = FRAME[:21]


def read(covariates, frame=FRAME, **options):
    return TimeSeries(frame, time="day", value="y", covariates=covariates, **options)


def regression(data, coef=None):
    """Its forecast is all but its mean, in which each covariate has a power of two."""
    coef = 2.0 ** np.arange(data.covariates.shape[-1]) if coef is None else coef
    network = networks.AR([0.0], covariate_coef=coef)
    return AutoregressiveDistribution(network, heads.Gaussian(1e-4), data=data)


def means(d):
    return np.asarray(d.sample(jax.random.key(0)))


@pytest.mark.parametrize(
    "frame",
    [
        FRAME,
        FRAME[::-1].assign(sky=FRAME["sky"] + " "),
        FRAME.astype({"sky": "category", "offer": "boolean"}),
        FRAME.astype({"sky": "string[pyarrow]"}),
        pl.from_pandas(FRAME),
        pl.from_pandas(FRAME).cast({"sky": pl.Categorical}),
        pa.Table.from_pandas(FRAME.astype({"sky": "category"})),
    ],
)
def test_classes_become_indicators_without_the_first(frame):
    expected = pd.get_dummies(PAST[["sky"]], drop_first=True).join(PAST[["offer", "price"]])
    for data in (
        read(["sky", "offer", "price"], frame),
        read(FRAME[["day", "sky", "offer", "price"]]),
    ):
        assert data.covariate_names == ["sky_rain", "sky_sun", "offer", "price"]
        assert_array_equal(data.covariates, expected.astype(float))


def test_declared_categories_keep_their_order_if_the_past_has_them():
    order = ["snow", "sun", "rain", "fog"]
    frames = (
        FRAME.astype({"sky": pd.CategoricalDtype(order)}),
        pl.from_pandas(FRAME).cast({"sky": pl.Enum(order)}),
    )
    assert [read(["sky"], frame).covariate_names for frame in frames] == [
        ["sky_rain", "sky_fog"]
    ] * 2


def test_the_calendar_agrees_with_pandas_on_the_local_clock():
    hours = pd.date_range("2024-03-20", periods=600, freq="h", tz="Europe/Berlin")
    calendar = [features.weekday(), features.hour(), features.month()]
    data = TimeSeries(pd.Series(0.0, hours[:500]), covariates=calendar)
    columns = pd.DataFrame({"a": hours.day_of_week, "b": hours.hour, "c": hours.month}).astype(
        "category"
    )
    assert_array_equal(data.extended(100).covariates, pd.get_dummies(columns, drop_first=True))
    assert data.covariate_names[::6][:2] == ["weekday_Tuesday", "hour_1"]
    waves = features.fourier("24h", 2)(hours)
    angles = 2 * np.pi * hours.hour.to_numpy() / 24
    assert_allclose(
        waves,
        np.c_[np.sin(angles), np.cos(angles), np.sin(2 * angles), np.cos(2 * angles)],
        atol=1e-9,
    )


def test_a_day_has_its_own_event_or_else_the_nearest():
    dates = {"2024-01-03": "fair", datetime.date(2024, 1, 4): "match", "2024-01-08": "fair"}
    classes = features.events(dates, before=1, after=2)(DAYS[:11])
    assert classes.tolist() == [
        *("no event", "fair-1", "fair", "match", "match+1", "match+2"),
        *("fair-1", "fair", "fair+1", "fair+2", "no event"),
    ]


def test_a_calendar_of_holidays_is_read_for_any_year_and_left_as_it_was():
    calendar, days = holidays.Germany(language="en_US"), pd.date_range("2022", "2023-12-31")
    data = TimeSeries(
        pd.Series(0.0, days), covariates=[features.weekday(), features.events(calendar, before=1)]
    )
    future = pd.DataFrame(data.extended(366).covariates[730:], pd.date_range("2024", periods=366))
    future.columns = data.covariate_names
    assert future.index[future["event_Good Friday-1"] == 1].tolist() == [pd.Timestamp("2024-03-28")]
    assert not calendar


def test_functions_need_no_future_rows_and_go_on_from_each_end():
    frame = pd.concat([PAST.assign(shop="a"), PAST[:19].assign(shop="b")])
    data = read([features.weekday()], frame, id="shop")
    d = regression(pickle.loads(pickle.dumps(data)), np.arange(1.0, 7))
    assert_allclose(means(d.forecast(data, 3)), [[0, 1, 2], [5, 6, 0]], atol=1e-2)


def test_a_model_that_reads_the_covariates_itself_forecasts_them():
    def model(data):
        effects = numpyro.sample("effects", dist.Normal().expand([7]).to_event())
        ardist.observe("y", dist.Normal(data.covariates @ effects, 1e-4), data)

    posterior = at_point(
        model, read([features.weekday(), "price"]), values={"effects": np.arange(1.0, 8)}
    )
    table = ardist.forecast_table(ardist.to_arviz(posterior, horizon=3))
    assert_allclose(table["mean"], np.arange(3) + 7 * FRAME["price"][21:], atol=1e-2)
    table = ardist.forecast_table(ardist.to_arviz(posterior, horizon=4, covariates=np.ones((4, 1))))
    assert_allclose(table["mean"], np.arange(4) + 7, atol=1e-2)


@pytest.mark.parametrize("columns", [["day", "sky"], ["sky"]])
def test_a_scenario_holds_the_classes_as_they_were_given(columns):
    data = read(["sky", features.weekday()])
    scenario = FRAME[21:].assign(sky=["sun", "rain", "sun"])[columns]
    future = regression(data).forecast(data, 3, covariates=scenario)
    assert_allclose(means(future), [2, 1 + 4, 2 + 8], atol=1e-2)
    with pytest.raises(ValueError, match="'sky' is 'hail' for the series at 2024-01-22"):
        regression(data).forecast(data, 3, covariates=scenario.assign(sky="hail"))


def test_a_fitted_model_reads_data_that_have_fewer_classes():
    d, fewer = regression(read(["sky"])), read(["sky"], FRAME[3:7])
    assert fewer.covariate_names == ["sky_sun"]
    assert_allclose(means(d.replace(data=fewer)), [2, 2, 2, 1], atol=1e-2)
    with pytest.raises(ValueError, match="'sky' is 'dust' in these data"):
        d.replace(data=read(["sky"], FRAME.replace("fog", "dust")))  # The indicators are the same.


def test_a_saved_model_forecasts_the_same(tmp_path):
    events = features.events({"2024-01-10": "fair", "2025-01-10": "fair"}, after=1)
    data = read([features.weekday(), features.fourier(datetime.timedelta(30), 1), events], PAST)
    d = regression(data)
    ardist.save(tmp_path / "d", d)
    expected = means(d.forecast(data, 400))
    assert expected[354] > 200 > expected[353]  # the fair of 2025
    for past in (data, data.values):
        assert_array_equal(means(ardist.load(tmp_path / "d").forecast(past, 400)), expected)


def test_a_function_of_ones_own_comes_from_like(tmp_path):
    def payday(dates):
        return dates.day % 15 == 0

    d = regression(data := read([payday], PAST))
    assert data.covariate_names == ["payday"]
    ardist.save(tmp_path / "d", d)
    with pytest.raises(ValueError, match="no copy of the covariate `payday`"):
        ardist.load(tmp_path / "d")
    loaded = ardist.load(tmp_path / "d", like=regression(data, [0.0]))
    assert_allclose(means(loaded.forecast(data.values, 10)), np.arange(22, 32) == 30, atol=1e-2)


def test_a_forecast_refuses_what_the_past_never_had_once_it_gets_there():
    data = read([features.events({"2024-01-10": "fair", "2024-01-24": "strike"})])
    assert regression(data).forecast(data, 2).event_shape == (2,)
    with pytest.raises(ValueError, match="'event' is 'strike' for 2024-01-24, but the past had"):
        regression(data).forecast(data, 3)


@pytest.mark.parametrize(
    ("covariates", "frame", "message"),
    [
        (
            ["sky"],
            FRAME.assign(sky=[*FRAME["sky"][:23], "hail"]),
            "'hail' for the series at 2024-01-24",
        ),
        (["sky"], FRAME.assign(sky=["", *FRAME["sky"][1:]]), "'sky_rain' is missing"),
        (["price"], FRAME.assign(price=["?", *map(str, range(23))]), r"as text.*beside \['\?'\]"),
        (
            [features.weekday(), features.fourier("7D", 1)],
            FRAME,
            "'sin_1_7D' is collinear with .*weekday",
        ),
        ([features.fourier("7D", 4)], FRAME, "'sin_4_7D' is collinear with 'sin_3_7D'"),
        ([features.fourier("2D", 1)], FRAME, "'sin_1_2D' is collinear with a constant"),
        ([features.weekday(), "sky"], FRAME.assign(sky=DAYS.day_name()), "collinear"),
        ([features.month(), "price"], FRAME, r"'month' has only \['January'\]"),
        (["sky"], FRAME.assign(sky=["sun", None] * 12), "only 'sun' and empty cells"),
        ([features.weekday()] * 2, FRAME, "Two covariates are named 'weekday_Tuesday'"),
        ([features.weekday()], FRAME.assign(day=range(24)), "function of dates"),
        ([lambda dates: np.arange(len(dates))], FRAME, "changes with the other dates"),
        ([lambda dates: 1.0], FRAME, "a row for each of the 21 dates"),
        (
            [features.events(["2024-01-10"])],
            FRAME.assign(day=pd.date_range("2024", periods=24, freq="W")),
            "between two steps",
        ),
        (
            [features.events(["2024-01-04", "2024-01-11"])],
            FRAME.assign(day=pd.date_range("2024", periods=24, freq="3D")),
            "2024-01-11 falls between two steps",
        ),
    ],
)
def test_bad_covariates_are_named(covariates, frame, message):
    with pytest.raises((ValueError, TypeError), match=message):
        read(covariates, frame)


@pytest.mark.parametrize(
    ("feature", "arguments", "message"),
    [
        (features.fourier, (7, 2), "positive duration"),
        (features.fourier, ("1Y", 2), "positive duration"),
        (features.fourier, ("7D", 0), "order"),
        (features.events, ("2024-01-01",), "a list of dates"),
        (features.events, ([],), "no event"),
        (features.events, (["1/2/2024"],), "no ISO date"),
        (features.events, (["2024-01-01"], -1), "before"),
    ],
)
def test_bad_features_are_named(feature, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        feature(*arguments)


def test_a_categorical_of_integers_stays_one_in_arrow():
    frame = FRAME.assign(tier=pd.Categorical(np.resize([3, 1, 2], 24)))
    data = read(["tier"], pa.Table.from_pandas(frame))
    assert list(data.covariate_names) == ["tier_2", "tier_3"]
    assert_array_equal(data.covariates[:3], [[0, 1], [0, 0], [1, 0]])


def test_a_flag_for_each_day_marks_its_events():
    assert features.events(pd.Series(DAYS.day % 10 == 0, DAYS)) == features.events(DAYS[[9, 19]])


def test_a_feature_must_be_called():
    with pytest.raises(TypeError, match=r"Call it, as in `features.weekday\(\)`"):
        read([features.weekday])

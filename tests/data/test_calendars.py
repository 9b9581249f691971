"""Times are read in any spelling, and go on as pandas' own ranges do."""

import ast
import re
from datetime import datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from ardist import TimeSeries

SANTIAGO = pd.date_range("2024-09-03", periods=9).tz_localize(
    "America/Santiago", nonexistent="shift_forward"
)
REGULAR = {
    "a day without a midnight": SANTIAGO,
    "years round a leap day": pd.DatetimeIndex([f"{year}-03-15" for year in range(2017, 2026)]),
    "last business days": pd.date_range("2023-09-01", periods=9, freq="BME"),
    "six local hours": pd.date_range("2024-03-30", periods=9, freq="6h").tz_localize(
        "Europe/Paris"
    ),
    "month ends": pd.date_range("2023-09-30", periods=9, freq="ME"),
    "month starts": pd.date_range("2023-09-01", periods=9, freq="MS"),
    "mid-month": pd.date_range("2023-09-15", periods=9, freq=pd.DateOffset(months=1)),
    "each 30th": pd.DatetimeIndex([f"2023-{m}-{28 if m == 2 else 30}" for m in range(1, 10)]),
    "half months": pd.date_range("2023-09-01", periods=9, freq="SMS"),
    "every other business day": pd.date_range("2024-01-04", periods=9, freq="2B"),
    "quarters": pd.date_range("2023-03-31", periods=9, freq="QE"),
    "business days": pd.bdate_range("2024-01-04", periods=9),
    "weeks": pd.date_range("2024-01-07", periods=9, freq="2W"),
    "hours into summer time": pd.date_range(
        "2024-03-30 19:00", periods=9, freq="h", tz="Europe/Paris"
    ),
    "hours out of it": pd.date_range("2024-10-27", periods=9, freq="h", tz="Europe/Paris"),
    "days into summer time": pd.date_range("2024-03-25", periods=9, freq="D", tz="Europe/Paris"),
    "periods": pd.period_range("2023Q3", periods=9, freq="Q"),
    "every other period": pd.period_range("2023-01", periods=18, freq="M")[::2],
    "periods of 15 minutes": pd.period_range("2023-01-01", periods=9, freq="15min"),
    "durations": pd.timedelta_range("0h", periods=9, freq="90min"),
    "years": pd.Index(np.arange(1990, 2035, 5)),
    "quarters as numbers": pd.Index(1959.25 + np.arange(9) / 4),
}


@pytest.mark.parametrize("name", REGULAR)
def test_times_go_on_at_their_own_spacing(name):
    times = REGULAR[name]
    for first_times in (times[:6], list(times[:6])):  # A list has no `freq`.
        assert list(TimeSeries(np.ones(6), time=first_times).extended(3).time) == list(times)


def test_three_years_without_a_leap_day_do_not_go_on_by_365_days():
    years = REGULAR["years round a leap day"]
    assert TimeSeries(np.ones(3), time=list(years[:3])).extended(1).time[-1] == years[3]


# A skipped business day is ambiguous, and has its own test.
@pytest.mark.parametrize(
    "name", [name for name in REGULAR if name not in ("business days", "every other business day")]
)
def test_a_skipped_time_is_a_gap(name):
    positions = np.array([8, 0, 1, 2, 4, 5, 6, 7])
    data = TimeSeries(positions, time=list(REGULAR[name][positions]))
    assert list(data.time) == list(REGULAR[name])
    assert_array_equal(data.values, [0, 1, 2, np.nan, 4, 5, 6, 7, 8])


MONTHS = pd.date_range("2023-11-01", periods=4, freq="MS")
SPELLINGS = [
    MONTHS.strftime("%Y-%m"),
    MONTHS.strftime(" %Y-%m-%d "),
    MONTHS.strftime("%Y-%m-%dT%H:%M:%S"),
    MONTHS.date,
    MONTHS.strftime("%Y%m"),
    [202311, 202312, 202401, 202402],
    [202311.0, 202312.0, 202401.0, 202402.0],
    [20231101, 20231201, 20240101, 20240201],
    pd.Series(MONTHS).astype("timestamp[ns][pyarrow]"),
    pd.Series(MONTHS).astype("category"),
]


@pytest.mark.parametrize("time", SPELLINGS)
def test_every_spelling_gives_the_same_dates(time):
    assert list(TimeSeries(np.ones(3), time=time[:3]).extended(1).time) == list(MONTHS)


def test_the_months_of_one_year_go_on_into_the_next():
    data = TimeSeries(np.ones(12), time=np.arange(202301, 202313))
    assert data.extended(1).time[-1] == pd.Timestamp("2024-01-01")


def test_weekdays_with_holidays_are_gaps_or_no_steps_as_the_user_says():
    days = pd.bdate_range("2024-12-19", periods=10).delete(4)
    with pytest.raises(ValueError, match=r'such as 2024-12-25.*freq="B".*freq="rows"'):
        TimeSeries(np.ones(9), time=days)
    assert np.flatnonzero(np.isnan(TimeSeries(np.ones(9), time=days, freq="B").values)) == [4]
    by_rows = TimeSeries(np.ones(9), time=days, freq="rows")
    assert list(by_rows.time) == list(days) and pd.isna(by_rows.extended(1).time[-1])
    calendar = pd.offsets.CustomBusinessDay(holidays=["2024-12-25", "2025-01-02"])
    on_calendar = TimeSeries(np.ones(9), time=days, freq=calendar)
    assert len(on_calendar) == 9 and on_calendar.extended(1).time[-1] == pd.Timestamp("2025-01-03")


MINUTES = pd.date_range("2024", periods=50, freq="min")
REFUSED = {
    r"2200-01-01, which is 92,.* limit is 100": [*MINUTES, pd.Timestamp("2200")],
    r"1970-01-01, which is": [pd.Timestamp(0), *MINUTES],
    r"00:07:30, which does not fit": [*MINUTES, pd.Timestamp("2024-01-01 00:07:30")],
    r"does not fit the spacing": pd.to_datetime(
        ["2024-01-15", "2024-02-14", "2024-03-17", "2024-04-15"]
    ),
    r"'03/04/2024'.*to_datetime": ["03/04/2024", "04/04/2024"],
    r"between 2023-01-12 and 2024-01-01.*a day and a month that were swapped": pd.to_datetime(
        list(pd.date_range("2023", periods=24, freq="MS").strftime("%d/%m/%Y"))
    ),
    r"'Total'": ["2024-01", "2024-02", "Total"],
    r"'2001-02' and '2002-03', which look like fiscal years": ["2001-02", "2002-03", "2003-04"],
    r"with an offset from UTC, and 2024-01-02, without one": ["2024-01-01 00:00Z", "2024-01-02"],
    r"at both UTC\+01:00 and UTC\+02:00.*tz_convert": REGULAR["hours into summer time"].astype(str),
    r"2 rows for the series at 2024-10-27 02:00.*tz_localize": REGULAR[
        "hours out of it"
    ].tz_localize(None),
}


@pytest.mark.parametrize("message", REFUSED)
def test_times_that_make_no_calendar_are_named(message):
    with pytest.raises(ValueError, match=message):
        TimeSeries(np.ones(len(REFUSED[message])), time=REFUSED[message])


DAYS = pd.date_range("2024-01-01", periods=70)
WEEKS = pd.date_range("2018-12-31", periods=104, freq="7D")
OLD_MONTHS = pd.date_range("1749-01-01", periods=30, freq="MS")
HOURS = pd.date_range("2024-01-01", periods=60, freq="h")
QUARTERS = pd.period_range("2000Q1", periods=9, freq="Q")
CODES = {
    "2024.01": (MONTHS[2:].append(DAYS[60:61]), lambda t: t.strftime("%Y.%m").astype(float)),
    "1749.01": (OLD_MONTHS, lambda t: t.strftime("%Y.%m").astype(float)),
    "174901": (OLD_MONTHS, lambda t: t.strftime("%Y%m").astype(int)),
    "2000.1": (QUARTERS, lambda t: t.year + t.quarter / 10),
    "20001": (QUARTERS[:4], lambda t: 10 * t.year + t.quarter),
    "the weeks of one year": (WEEKS[:52], lambda t: t.strftime("%G%V").astype(int)),
    "2019.52": (WEEKS, lambda t: t.strftime("%G.%V").astype(float)),
    "2024070": (DAYS, lambda t: t.strftime("%Y%j").astype(int)),
    "240101": (DAYS, lambda t: t.strftime("%y%m%d").astype(int)),
    "2024010100": (HOURS, lambda t: t.strftime("%Y%m%d%H").astype(int)),
    "202401010000": (HOURS[:20], lambda t: t.strftime("%Y%m%d%H%M").astype(int)),
}


@pytest.mark.parametrize("name", CODES)
def test_numbers_that_spell_dates_are_refused_with_a_conversion_that_works(name):
    times, spell = CODES[name]
    column = pd.Series(spell(times))
    with pytest.raises(ValueError, match="which looks like") as error:
        TimeSeries(np.ones(len(times)), time=column)
    conversion = re.search("`(pd.*?)`", str(error.value))[1]
    converted = eval(conversion, {"pd": pd, "column": column})
    assert list(TimeSeries(np.ones(len(times)), time=converted).time) == list(times)


def test_a_step_makes_such_numbers_plain():
    for first, count in (201901, 52), (202001, 12):  # These look like weeks, and like months.
        data = TimeSeries(np.ones(count), time=first + np.arange(count), freq=1)
        assert data.extended(1).time[-1] == first + count and len(data.before(first + 4)) == 4


@pytest.mark.parametrize(
    "time",
    [
        1990 + np.arange(30) / 12,
        (1990 + np.arange(30) / 12).round(2),
        1990.5 + np.arange(5),
        1990.25 + np.arange(5),
        np.arange(30) / 10,
        1_704_067_200 + 3600 * np.arange(30),
        45292 + np.arange(30),
    ],
)
def test_plain_numbers_are_not_taken_for_dates(time):
    assert_array_equal(TimeSeries(np.ones(len(time)), time=time).time, time)


@pytest.mark.parametrize("name", [k for k in REGULAR if k not in ("business days", "half months")])
def test_sparse_times_are_refused_until_freq_says_that_they_have_gaps(name):
    positions = np.array([0, 1, 2, 8])
    time = list(REGULAR[name][positions])
    with pytest.raises(ValueError, match="freq=") as error:
        TimeSeries(positions, time=time)
    if suggestion := re.search(r"5 of the 9 steps.*?`freq=(.*?)`", str(error.value)):
        data = TimeSeries(positions, time=time, freq=ast.literal_eval(suggestion[1]))
        assert list(data.time) == list(REGULAR[name]) and np.isnan(data.values).sum() == 5
    else:
        assert "only weekdays" in str(error.value)


def test_a_third_of_the_steps_may_lack_rows_and_any_number_may_lack_values():
    assert len(TimeSeries(np.ones(6), time=DAYS[[0, 2, 3, 4, 5, 8]])) == 9
    assert len(TimeSeries([1, *[np.nan] * 68, 1], time=list(DAYS))) == 70
    rare = pd.date_range("2020-01-01", "2024-01-01")[[0, 40, 41, 700, 1461]]
    assert len(TimeSeries(np.ones(5), time=rare, freq="D")) == 1462


@pytest.mark.parametrize("freq", ["M", "MS", "ME", pd.offsets.MonthEnd(), pd.DateOffset(months=1)])
@pytest.mark.parametrize("name", ["month starts", "month ends", "mid-month", "each 30th"])
def test_a_monthly_freq_in_any_spelling_keeps_the_day_of_the_dates(name, freq):
    data = TimeSeries(np.ones(3), time=list(REGULAR[name][[0, 2, 7]]), freq=freq)
    assert list(data.extended(1).time) == list(REGULAR[name])


@pytest.mark.parametrize("alias", ["Y", "Q", "M", "W", "D", "h"])
def test_periods_take_their_own_frequency(alias):
    periods = pd.period_range("2020-01-01", periods=9, freq=alias)
    for freq in alias, periods.freq:
        data = TimeSeries(np.ones(3), time=periods[[0, 2, 7]], freq=freq)
        assert list(data.extended(1).time) == list(periods)


def test_quarters_as_text_are_periods():
    for spelling in "%FQ%q", "%F-Q%q", "%F Q%q":
        assert TimeSeries(np.ones(9), time=QUARTERS.strftime(spelling)).time.equals(QUARTERS)


def panel(*times):
    return pd.concat([pd.DataFrame({"id": i, "t": t, "y": 1.0}) for i, t in enumerate(times)])


@pytest.mark.parametrize(
    ("freqs", "period"), [(("YE-JUN", "YE-DEC"), "Y"), (("MS", "ME"), "M"), (("W-MON", "W"), "W")]
)
def test_series_that_are_dated_on_different_days_are_refused_until_they_are_periods(freqs, period):
    frame = panel(*(pd.date_range("2024-01-01", periods=20, freq=freq) for freq in freqs))
    with pytest.raises(ValueError, match=r"dated on different days.*to_period"):
        TimeSeries(frame, time="t", id="id")
    data = TimeSeries(frame.assign(t=frame["t"].dt.to_period(period)), time="t", id="id")
    assert data.values.shape == (2, 20) and not np.isnan(data.values).any()


def test_the_step_of_a_panel_is_that_within_its_series():
    with pytest.raises(ValueError, match="does not fit"):
        TimeSeries(panel(np.arange(0, 40, 2), np.arange(1, 41, 2)), time="t", id="id")
    with pytest.raises(ValueError, match="no row for 54 of the 64 steps of the series 1"):
        TimeSeries(panel(DAYS, DAYS[::7]), time="t", id="id")
    apart = TimeSeries(panel(DAYS[:5], DAYS[60:]), time="t", id="id")
    assert list(apart.lengths) == [5, 10] and apart.time.equals(DAYS)


ZONED = {
    "Tokyo": pd.date_range("2024-01-01", periods=12, freq="MS", tz="Asia/Tokyo"),
    "days across a change of clocks": REGULAR["days into summer time"],
    "hours": pd.date_range("2024-07-01", periods=9, freq="h", tz="America/St_Johns"),
}
HOLDERS = {
    "to_csv": lambda times: times.astype(str),
    "ISO": lambda times: [time.isoformat() for time in times],
    "Postgres": lambda times: times.astype(str).str.replace(r"(\+\d\d):00$", r"\1", regex=True),
    "objects": lambda times: [datetime.fromisoformat(time.isoformat()) for time in times],
    "polars": lambda times: pl.from_pandas(pd.Series(times)),
    "pyarrow": pa.array,
    "chunked": lambda times: pa.chunked_array([pa.array(times)]),
    "Arrow dtype": lambda times: pd.Series(pd.arrays.ArrowExtensionArray(pa.array(times))),
}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("name", ZONED)
def test_a_time_keeps_its_local_clock_whatever_holds_it(name, holder):
    local = ZONED[name].tz_localize(None)
    data = TimeSeries(np.ones(len(local) - 1), time=HOLDERS[holder](ZONED[name][:-1]))
    assert list(data.extended(1).time.tz_localize(None)) == list(local)
    assert len(data.before(str(local[3]))) == 3


def test_covariates_may_be_for_longer_periods_but_not_for_shorter_ones():
    months = pd.Series(np.arange(6.0), pd.period_range("2020-01", periods=6, freq="M"), name="m")
    quarters = pd.Series([10.0, 20], pd.period_range("2020Q1", periods=2, freq="Q"), name="q")
    covariates = TimeSeries(months, covariates=quarters).covariates
    assert_array_equal(covariates[:, 0], [10, 10, 10, 20, 20, 20])
    with pytest.raises(ValueError, match="several rows in 2020Q1"):
        TimeSeries(quarters, covariates=months)
    with pytest.raises(ValueError, match="2020-04, of which each step has several"):
        TimeSeries(
            quarters.set_axis(pd.to_datetime(["2020-03-31", "2020-06-30"])), covariates=months
        )
    by_rows = TimeSeries(months, covariates=quarters, freq="rows")
    assert_array_equal(by_rows.covariates, covariates)
    days = TimeSeries(np.ones(3), time=DAYS[:3] - pd.DateOffset(years=4), covariates=quarters)
    assert_array_equal(days.extended(179).covariates[:, 0], np.repeat([10, 20], 91))
    weeks = pd.Series(1.0, pd.period_range("2020-01-06", periods=9, freq="W"))
    with pytest.raises(ValueError, match=r"overlap.*only in part"):
        TimeSeries(weeks, covariates=months)


def test_fiscal_quarters_are_not_compared_with_those_of_the_calendar():
    data = TimeSeries(np.ones(9), time=QUARTERS.asfreq("Q-MAR"))
    with pytest.raises(ValueError, match="Q-DEC, and the others are of Q-MAR"):
        data.before("2001Q1")


def test_daily_periods_of_weekdays_go_on_by_weekdays():
    days = pd.bdate_range("2024-01-01", periods=11)
    assert TimeSeries(np.ones(10), time=days[:10].to_period("D")).extended(1).time.equals(days)


def test_fractions_are_joined_despite_their_rounding():
    x = pd.DataFrame({"x": np.arange(14.0)}, np.arange(14) / 10)
    data = TimeSeries(np.ones(10), time=np.arange(10) / 10, covariates=x)
    assert_array_equal(data.extended(4).covariates[:, 0], np.arange(14))


SEASONS = {"YS": (), "QE": (4,), "MS": (12,), "W": (52,), "2W": (26,), "D": (7,), "B": (5,)}
SEASONS |= {"2D": (), "h": (24, 168), "30min": (48, 336), "7h": (24,)}


@pytest.mark.parametrize("freq", SEASONS)
def test_the_seasons_follow_the_frequency(freq):
    for zone in (None, "Europe/Paris"):
        times = pd.date_range("2024-03-30 20:00", periods=9, freq=freq, tz=zone)
        assert TimeSeries(np.ones(9), time=times).seasons == SEASONS[freq]


def test_periods_and_durations_have_seasons_and_numbers_and_rows_have_none():
    names = "periods", "every other period", "durations", "years"
    seasons = [TimeSeries(np.ones(9), time=REGULAR[name]).seasons for name in names]
    assert seasons == [(4,), (6,), (16, 112), ()]
    assert TimeSeries(np.ones(9), time=REGULAR["quarters"], freq="rows").seasons == ()

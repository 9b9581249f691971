"""Times are read in any spelling, and go on as pandas' own ranges do."""

import numpy as np
import pandas as pd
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
    "durations": pd.timedelta_range("0h", periods=9, freq="90min"),
    "years": pd.Index(np.arange(1990, 2035, 5)),
    "quarters as numbers": pd.Index(1959.25 + np.arange(9) / 4),
}


@pytest.mark.parametrize("name", REGULAR)
def test_times_go_on_at_their_own_spacing(name):
    whole = REGULAR[name]
    for known in (whole[:6], list(whole[:6])):  # A list has no `freq`.
        assert list(TimeSeries(np.ones(6), time=known).extended(3).time) == list(whole)


def test_three_years_without_a_leap_day_do_not_go_on_by_365_days():
    years = REGULAR["years round a leap day"]
    assert TimeSeries(np.ones(3), time=list(years[:3])).extended(1).time[-1] == years[3]


@pytest.mark.parametrize(
    "name", [name for name in REGULAR if "business day" not in name[-13:] or "last" in name]
)
def test_a_skipped_time_is_a_gap(name):
    kept = np.array([8, 0, 1, 2, 4, 5, 6, 7])
    data = TimeSeries(kept, time=list(REGULAR[name][kept]))
    assert list(data.time) == list(REGULAR[name])
    assert_array_equal(data.values, [0, 1, 2, np.nan, 4, 5, 6, 7, 8])


MONTHS = pd.date_range("2023-11-01", periods=4, freq="MS")
SPELLINGS = [
    MONTHS.strftime("%Y-%m"),
    MONTHS.strftime(" %Y-%m-%d "),
    MONTHS.strftime("%Y-%m-%dT%H:%M:%S"),
    MONTHS.date,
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
    rows = TimeSeries(np.ones(9), time=days, freq="rows")
    assert list(rows.time) == list(days) and pd.isna(rows.extended(1).time[-1])
    calendar = pd.offsets.CustomBusinessDay(holidays=["2024-12-25", "2025-01-02"])
    known = TimeSeries(np.ones(9), time=days, freq=calendar)
    assert len(known) == 9 and known.extended(1).time[-1] == pd.Timestamp("2025-01-03")


MINUTES = pd.date_range("2024", periods=50, freq="min")
REFUSED = {
    r"2200-01-01, which is 92,.* limit is 20": [*MINUTES, pd.Timestamp("2200")],
    r"1970-01-01, which is": [pd.Timestamp(0), *MINUTES],
    r"00:07:30, which does not fit": [*MINUTES, pd.Timestamp("2024-01-01 00:07:30")],
    r"does not fit the spacing": pd.to_datetime(
        ["2024-01-15", "2024-02-14", "2024-03-17", "2024-04-15"]
    ),
    r"'03/04/2024'.*to_datetime": ["03/04/2024", "04/04/2024"],
    r"January, such as 2023-01-02, so the day and the month seem swapped": pd.to_datetime(
        list(pd.date_range("2023", periods=24, freq="MS").strftime("%d/%m/%Y"))
    ),
    r"'Total'": ["2024-01", "2024-02", "Total"],
    r"202352 is no month": [202351, 202352, 202401],
    r"2 rows for the series at 2024-10-27 02:00.*tz_localize": REGULAR[
        "hours out of it"
    ].tz_localize(None),
}


@pytest.mark.parametrize("message", REFUSED)
def test_times_that_make_no_calendar_are_named(message):
    with pytest.raises(ValueError, match=message):
        TimeSeries(np.ones(len(REFUSED[message])), time=REFUSED[message])


SEASONS = {"YS": (), "QE": (4,), "MS": (12,), "W": (52,), "2W": (26,), "D": (7,), "B": (5,)}
SEASONS |= {"2D": (), "h": (24, 168), "30min": (48, 336), "7h": (24,)}


@pytest.mark.parametrize("freq", SEASONS)
def test_the_seasons_follow_the_frequency(freq):
    for zone in (None, "Europe/Paris"):
        times = pd.date_range("2024-03-30 20:00", periods=9, freq=freq, tz=zone)
        assert TimeSeries(np.ones(9), time=times).seasons == SEASONS[freq]


def test_periods_and_durations_have_seasons_and_numbers_and_rows_have_none():
    names = "periods", "every other period", "durations", "years"
    found = [TimeSeries(np.ones(9), time=REGULAR[name]).seasons for name in names]
    assert found == [(4,), (6,), (16, 112), ()]
    assert TimeSeries(np.ones(9), time=REGULAR["quarters"], freq="rows").seasons == ()

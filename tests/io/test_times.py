"""A loaded model forecasts the dates that the saved one did."""

import datetime as dt

import numpy as np
import pandas as pd
import pytest
import safetensors
from dateutil import relativedelta, tz
from pandas.tseries.holiday import USFederalHolidayCalendar

import ardist
from ardist import AutoregressiveDistribution, TimeSeries, heads, networks
from ardist.distribution import labels_of
from tests.catalog import FIXTURES
from tests.data.test_calendars import REGULAR

OFFSETS = {
    "holidays": pd.offsets.CustomBusinessDay(holidays=["2024-12-16", "2024-12-25"]),
    "a holiday calendar": pd.offsets.CustomBusinessDay(calendar=USFederalHolidayCalendar()),
    "six-day weeks": pd.offsets.CustomBusinessDay(weekmask="Mon Tue Wed Thu Fri Sat"),
    "opening hours": pd.offsets.BusinessHour(start="10:00", end="17:00"),
    "third Fridays": pd.offsets.WeekOfMonth(week=2, weekday=4),
    "relative": pd.DateOffset(months=1, day=1, weekday=relativedelta.FR(2)),
}
ZONES = {
    "dateutil": tz.gettz("Europe/Berlin"),
    "tzutc": tz.tzutc(),
    "tzoffset": tz.tzoffset(None, -9000),
    "a named offset": dt.timezone(dt.timedelta(hours=2), "CEST"),
}
TIMES = REGULAR | {k: pd.date_range("2024-12-13", periods=9, freq=x) for k, x in OFFSETS.items()}
NIGHTS = pd.date_range("2024-10-21 02:00", periods=9)  # In Berlin, 02:00 comes twice on the 27th.
TIMES |= {k: NIGHTS.tz_localize(zone, ambiguous=[True] * 9) for k, zone in ZONES.items()}


def dated(times, **options):
    data = TimeSeries(np.ones(len(times)), time=times, **options)
    return AutoregressiveDistribution(networks.AR([0.5]), heads.Gaussian(1.0), data=data)


def next_times(d, horizon):
    labels = labels_of(d)
    schedule, timeline = labels.schedule, labels.timeline
    future = timeline.following(None, horizon) if schedule is None else schedule.future(horizon)
    return [str(time) for time in future.time[future.index]]


@pytest.mark.parametrize("name", TIMES)
def test_the_calendar_and_the_zone_are_kept(name, tmp_path):
    times = TIMES[name]
    ardist.save(tmp_path / "d", dated(times[:6], condition_on=2))
    assert next_times(ardist.load(tmp_path / "d"), 3) == list(map(str, times[6:]))


def test_a_freq_that_the_times_do_not_show_is_kept(tmp_path):
    ardist.save(tmp_path / "d", dated(list(pd.bdate_range("2024-01-01", periods=5)), freq="B"))
    assert next_times(ardist.load(tmp_path / "d"), 1) == ["2024-01-08 00:00:00"]


@pytest.mark.parametrize("name", ["holidays", "dateutil"])
def test_the_table_of_a_forecast_has_the_same_dates_after_a_save(name, tmp_path):
    ardist.save(tmp_path / "d", d := dated(TIMES[name][:6]))
    for model in d, ardist.load(tmp_path / "d"):
        table = ardist.forecast_table(model.forecast(np.ones(6), 3))
        assert list(map(str, table["time"])) == list(map(str, TIMES[name][6:]))


@pytest.mark.parametrize(
    "name", ["3/dateutil", "3/tzutc", "3/tzoffset", "4/dateutil", "4/holidays"]
)
def test_the_times_of_a_released_file_open(name):
    version, name = name.split("/")
    d = ardist.load(FIXTURES / f"format_{version}/more/times_{name}.safetensors")
    assert next_times(d, 3) == list(map(str, TIMES[name][6:]))


def test_what_another_machine_could_not_read_is_refused(tmp_path):
    class Workdays(pd.offsets.BusinessDay):
        pass

    with pytest.raises(ValueError, match=r"tzlocal.*has no name"):
        ardist.save(tmp_path / "d", dated(pd.date_range("2024", periods=3, tz=tz.tzlocal())))
    with pytest.raises(ValueError, match="not one of pandas' own"):
        ardist.save(tmp_path / "d", dated(pd.bdate_range("2024", periods=3), freq=Workdays()))
    assert not list(tmp_path.iterdir())


def test_the_header_does_not_grow_with_the_times(tmp_path):
    """safetensors cannot open a header of over 100 MB."""
    ardist.save(tmp_path / "d", dated(pd.date_range("2024", periods=20_000, freq="s")))
    with safetensors.safe_open(tmp_path / "d", "numpy") as file:
        assert sum(map(len, file.metadata().values())) < 2000

"""Names time zones, and finds the local clock of times that have only an offset from UTC."""

from __future__ import annotations

import re
from datetime import timezone, tzinfo
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from pandas import DatetimeIndex


def localize(dates: DatetimeIndex, zone: tzinfo | str) -> DatetimeIndex:
    """Attaches `zone` to readings of its local clock.

    Where the clocks change, a skipped time moves forward, and a repeated time is the earlier one.
    """
    is_summer_time = np.ones(len(dates), bool)
    return dates.tz_localize(zone, ambiguous=is_summer_time, nonexistent="shift_forward")


def on_local_clock(
    name: str, local_times: DatetimeIndex, utc_times: DatetimeIndex
) -> DatetimeIndex:
    """Returns times that each came with an offset from UTC, on their local clock.

    If all have the same offset, that becomes their zone. Several offsets do not identify a zone.
    Dates that share one time of day need none, and are returned without one. Other times raise.
    """
    offsets = (local_times - utc_times.tz_localize(None)).unique()
    if len(offsets) == 1:
        return local_times.tz_localize(timezone(offsets[0]))
    if (local_times - local_times.normalize()).nunique() == 1:
        return local_times
    raise ValueError(
        f"{name} has times of day at both {timezone(offsets[0])} and {timezone(offsets[1])}, which "
        "does not say when their clocks change. Give them their zone, as in "
        '`pd.to_datetime(column, utc=True).dt.tz_convert("Europe/Berlin")`.'
    )


def zone_name(zone: tzinfo) -> str | None:
    """Returns the name by which pandas finds `zone` on any machine, or None if it has none."""
    if key := getattr(zone, "key", None) or getattr(zone, "zone", None):  # zoneinfo, or pytz
        return str(key)
    if key := key_in_path(repr(zone)):
        return key
    offset = zone.utcoffset(None)
    return None if offset is None or repr(zone) == "tzlocal()" else str(timezone(offset))


def key_in_path(text: str) -> str | None:
    """Extracts a zone's name from dateutil's `repr`, such as `tzfile('.../Europe/Berlin')`."""
    match = re.fullmatch(r"tzfile\('(?:.*zoneinfo/)?([^/].*)'\)", text)
    return None if match is None else match[1]

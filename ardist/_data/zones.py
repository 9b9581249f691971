"""Time zones: their names, and the local clock of times that have only an offset from UTC."""

from __future__ import annotations

import re
from datetime import timezone, tzinfo
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from pandas import DatetimeIndex


def localize(dates: Any, zone: Any) -> DatetimeIndex:
    """Where clocks change, a time that is skipped moves forward, and one that repeats is first."""
    is_summer = np.ones(len(dates), bool)
    return dates.tz_localize(zone, ambiguous=is_summer, nonexistent="shift_forward")


def on_local_clock(name: str, local: DatetimeIndex, instants: DatetimeIndex) -> DatetimeIndex:
    """Times that each came with an offset from UTC, as their clock read and as instants.

    Several offsets name no zone. Days and longer steps need none, and so they get none.
    """
    offsets = (local - instants.tz_localize(None)).unique()
    if len(offsets) == 1:
        return local.tz_localize(timezone(offsets[0]))
    if (local - local.normalize()).nunique() == 1:
        return local
    raise ValueError(
        f"{name} has times of day at both {timezone(offsets[0])} and {timezone(offsets[1])}, which "
        "does not say when their clocks change. Give them their zone, as in "
        '`pd.to_datetime(column, utc=True).dt.tz_convert("Europe/Berlin")`.'
    )


def zone_name(zone: tzinfo) -> str | None:
    """The name by which pandas finds the zone on any machine, or None if it has none."""
    if key := getattr(zone, "key", None) or getattr(zone, "zone", None):  # of zoneinfo or pytz
        return str(key)
    if key := key_in_path(repr(zone)):
        return key
    offset = zone.utcoffset(None)
    return None if offset is None or repr(zone) == "tzlocal()" else str(timezone(offset))


def key_in_path(text: str) -> str | None:
    """dateutil shows a zone as the path of its file, such as `tzfile('.../Europe/Berlin')`."""
    found = re.fullmatch(r"tzfile\('(?:.*zoneinfo/)?([^/].*)'\)", text)
    return found and found[1]

"""Encodes the time zone and the step of a calendar as JSON, and decodes them."""

from __future__ import annotations

import datetime as dt
from typing import Any

import numpy as np

from .._data.zones import zone_name
from .parts import Node


def encode_zone(zone: dt.tzinfo | None) -> str | None:
    if zone is None:
        return None
    name = zone_name(zone)
    if name is None:
        raise ValueError(
            f"The time zone {zone!r} has no name by which another machine could find it. Give the "
            'times a named one, as with `tz_convert("Europe/Berlin")`.'
        )
    return name


def decode_zone(name: str | None) -> dt.tzinfo | None:
    import pandas as pd

    return pd.Timestamp(0, tz=name).tz


def encode_step(step: object) -> Node:
    """Encodes a number, a duration, or a pandas offset with all its settings, such as holidays."""
    import pandas as pd

    if not isinstance(step, pd.offsets.BaseOffset):
        return _encode_setting(step)
    settings = dict(step.kwds)
    workdays = settings.pop("calendar", None)
    if workdays is not None:
        settings["weekmask"] = "".join(
            "1" if is_open else "0" for is_open in workdays.weekmask.tolist()
        )
        settings["holidays"] = tuple(workdays.holidays.astype(str).tolist())
    settings |= {"n": step.n, "normalize": step.normalize}
    kind = type(step).__name__
    if getattr(pd.offsets, kind, None) is not type(step):
        raise ValueError(
            f"The frequency {step!r} is not one of pandas' own, so a file cannot hold it. Use one "
            "of `pd.offsets`, such as `CustomBusinessDay(holidays=...)`."
        )
    return {"offset": kind, "settings": {k: _encode_setting(x) for k, x in settings.items()}}


def _encode_setting(value: object) -> Node:
    import pandas as pd
    from dateutil.relativedelta import weekday  # type: ignore[import-untyped]

    if isinstance(value, tuple):
        return list(map(_encode_setting, value))
    if isinstance(value, dt.timedelta | np.timedelta64):
        return {"duration": str(pd.Timedelta(value))}
    if isinstance(value, dt.time):
        return {"time": value.isoformat()}
    if isinstance(value, weekday):  # such as the third Friday
        return {"weekday": [value.weekday, value.n]}
    return value.item() if isinstance(value, np.generic) else value


def decode_step(node: Node) -> Any:
    """Inverts `encode_step`, for a step or for one of its settings."""
    import pandas as pd
    from dateutil.relativedelta import weekday

    match node:
        case {"offset": str(kind), "settings": dict(settings)}:
            if kind not in pd.offsets.__all__:
                raise ValueError(f"it names the frequency {kind!r:.40}")
            return getattr(pd.offsets, kind)(**{k: decode_step(x) for k, x in settings.items()})
        case {"duration": str(text)}:
            return pd.Timedelta(text)
        case {"time": str(text)}:
            return dt.time.fromisoformat(text)
        case {"weekday": [day, count]}:
            return weekday(day, count)
        case list(items):
            return list(map(decode_step, items))
    return node

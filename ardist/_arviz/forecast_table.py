"""Forecasts as a long frame."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .._posterior.saved_draws import group_of
from ..distribution import AutoregressiveDistribution
from .groups import label
from .predictions import draws_of

if TYPE_CHECKING:
    from pandas import DataFrame


def forecast_table(
    data: Any, quantiles: Sequence[float] = (0.1, 0.5, 0.9), site: str | None = None
) -> "DataFrame":
    """One row for each series and time of a forecast, with its `mean` and quantiles such as `q0.1`.

    The columns of ids and of times have your data's names. Vector steps add the column `variable`,
    and a forecast without times has `lead`.

    Args:
        data: What `to_arviz` returned with a `horizon`, or the same from netCDF. Or the result of
            `d.forecast`, of which it takes 1,000 draws with a fixed seed.
        quantiles: Each from 0 to 1.
        site: The site to tabulate, such as a latent series. By default the one that is observed.
    """
    is_distribution = isinstance(data, AutoregressiveDistribution)
    group: Any = {"y": draws_of(data)} if is_distribution else group_of(data, "predictions")
    if not group:
        raise ValueError(
            "`data` has no forecast. Pass what `to_arviz(..., horizon=n)` or `d.forecast` returned."
        )
    observed = [name for name, array in group.items() if "observed" in array.attrs]
    name = observed[0] if site is None and len(observed) == 1 else site and label(site)
    if name not in group:
        raise ValueError(f"`site` must be one of {list(group)}, but got {site!r}.")
    if np.ndim(quantiles) != 1 or not all(0 <= q <= 1 for q in quantiles):
        raise ValueError(f"`quantiles` must list numbers from 0 to 1, but got {quantiles}.")
    draws, attrs = group[name].astype(float), group[name].attrs
    summary = draws.mean(["chain", "draw"]).to_dataset(name="mean")
    for q in quantiles:
        summary[f"q{q:g}"] = draws.quantile(q, ["chain", "draw"]).drop_vars("quantile")
    # The coordinates of a site that clash with another's have its name in front.
    own = {k: str(k).removeprefix(f"{name}_") for k in draws.coords if k not in ("chain", "draw")}
    times = [k for k in own if own[k] == attrs.get("time_dim", "time")]
    time = max(times, key=lambda k: (k in draws.dims, k != own[k]), default=None)
    dims = [time if k == "lead" and time else k for k in summary["mean"].dims]
    table = summary.to_dataframe().reset_index()[[*dims, *summary.data_vars]]
    if "zone" in attrs:
        table[time] = table[time].dt.tz_localize("UTC").dt.tz_convert(attrs["zone"])
    elif "local_zone" in attrs:
        table[time] = table[time].dt.tz_localize(attrs["local_zone"], nonexistent="shift_forward")
    names = {k: attrs.get("id_name", own[k]) if own[k] == attrs.get("id_dim") else k for k in dims}
    if dims[-1] != (time or "lead"):
        names[dims[-1]] = "variable"
    return table.rename(columns=names | {time: attrs.get("time_name", attrs.get("time_dim"))})

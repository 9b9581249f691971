"""Forecasts as a long frame."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .._data.frames import frame_of, with_plain_dtype
from .._data.zones import localize
from .._posterior.saved_draws import group_of
from ..distribution import AutoregressiveDistribution
from .groups import label
from .predictions import draws_of

if TYPE_CHECKING:
    from pandas import DataFrame
    from xarray import DataArray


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
    return _table(group[name], str(name), quantiles)


def _table(draws: "DataArray", site: str, quantiles: Sequence[float]) -> "DataFrame":
    draws, attrs = draws.transpose("chain", "draw", ...), draws.attrs
    values, template = np.asarray(draws, float), draws.isel(chain=0, draw=0, drop=True)
    # The coordinates of a site that clash with another's have its name in front.
    roles = {str(k): str(k).removeprefix(f"{site}_") for k in template.coords}
    times = [k for k, role in roles.items() if role == attrs.get("time_dim", "time")]
    time = max(times, key=lambda k: (k in draws.dims, k != roles[k]), default=None)
    is_lead = lambda dim: dim == "lead" and time not in draws.dims  # noqa: E731
    columns: list[tuple[Any, Any]] = []
    for dim in map(str, template.dims):
        coordinate = time if time is not None and is_lead(dim) else dim
        labels = template[coordinate].broadcast_like(template).transpose(*template.dims)
        cells = with_plain_dtype(labels.to_numpy().ravel())
        if coordinate == time:
            columns.append(
                (attrs.get("time_name", attrs.get("time_dim", time)), _zoned(cells, attrs))
            )
        elif roles.get(dim) == attrs.get("id_dim", ""):
            columns.append((attrs.get("id_name", roles[dim]), cells))
        else:
            is_variable = dim == template.dims[-1] and not is_lead(dim)
            columns.append(("variable" if is_variable else dim, cells))
    columns.append(("mean", values.mean((0, 1)).ravel()))
    columns += [
        (f"q{q:g}", np.quantile(values, q, (0, 1)).ravel()) for q in dict.fromkeys(quantiles)
    ]
    names = [name for name, _ in columns]
    if clashes := [name for name in names if names.count(name) > 1]:
        raise ValueError(
            f"The table would have two columns named {clashes[0]!r}. Rename your column of that "
            "name, and convert the fit again."
        )
    return frame_of(dict(columns))


def _zoned(times: Any, attrs: dict[Any, Any]) -> Any:
    if "zone" in attrs:
        return times.tz_localize("UTC").tz_convert(attrs["zone"])
    return localize(times, attrs["local_zone"]) if "local_zone" in attrs else times

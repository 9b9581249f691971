"""The handler that continues a model's observed series."""

from collections.abc import Callable
from typing import Any

import numpyro
from numpyro.primitives import Messenger

from .._base.arrays import as_count
from .._base.containers import Data
from .sites import Site, Trace, convert_data, is_observed, observed_series


class forecast(Messenger):
    """Beside each observed autoregressive site `y`, samples its next steps as `y_forecast`.

    Use it under `Predictive`, and pass the model the data that it was fitted to. Draws have
    shape `(..., horizon, *step_shape)`, and start from each series' own end.

    Args:
        model: A NumPyro model.
        horizon: How many steps to draw.
        covariates: The new rows, `(..., horizon, C)`, or a dict of them by site.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        horizon: int,
        *,
        covariates: Data | dict[str, Data] | None = None,
    ) -> None:
        super().__init__(model)
        self.horizon, self.covariates = as_count("horizon", horizon), covariates

    def __enter__(self) -> None:
        self._observed: Trace = {}
        super().__enter__()

    def process_message(self, msg: Site) -> None:
        convert_data(msg)

    def postprocess_message(self, msg: Site) -> None:
        if is_observed(msg):
            self._observed[msg["name"]] = msg

    def __exit__(self, error_type: type | None, *details: object) -> None:
        super().__exit__(error_type, *details)
        trace, self._observed = self._observed, {}
        if error_type is not None:
            return
        observed = observed_series(trace)
        rows: Any = self.covariates
        if not isinstance(rows, dict):
            takers = [name for name, d in observed.items() if d.covariates is not None]
            rows = dict.fromkeys(takers or observed, rows)
        if unknown := sorted(rows.keys() - observed.keys()):
            raise ValueError(f"`covariates` names {unknown}, but the sites are {list(observed)}.")
        for name, d in observed.items():
            future = d.forecast(trace[name]["value"], self.horizon, covariates=rows.get(name))
            numpyro.sample(f"{name}_forecast", future)

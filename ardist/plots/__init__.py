"""Plots of forecasts and of a model's fit. Each takes and returns Matplotlib axes."""

from ._backtests import backtest
from ._components import components
from ._diagnostics import calibration, dependencies, residuals, surprise
from ._forecasts import forecast

__all__ = [
    "backtest",
    "calibration",
    "components",
    "dependencies",
    "forecast",
    "residuals",
    "surprise",
]

"""Plots of forecasts and of a model's fit. Each takes and returns Matplotlib axes."""

from ._diagnostics import calibration, dependencies, residuals, surprise
from ._series import backtest, components, forecast

__all__ = [
    "backtest",
    "calibration",
    "components",
    "dependencies",
    "forecast",
    "residuals",
    "surprise",
]

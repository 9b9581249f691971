"""Plots of forecasts and of a model's fit.

Each function draws in the Matplotlib axes that you pass, or in a new figure, and returns the axes.
Matplotlib is installed by the extra `ardist[plots]`.
"""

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

"""Filters: networks that integrate hidden states and missing values out exactly.

`SARIMA`, `Trend`, `Seasonal`, `Structural` and `StateSpace` are linear Gaussian models, which run a
Kalman filter in float64. `Switching` runs Hamilton's filter over hidden regimes.

Each filter is exact under its `head` attribute, which is the distribution's default head. Under
another head, such as `heads.StudentT(4.0)`, a linear filter is still a valid model, but the
distribution refuses `observed=` and `smooth`.
"""

from ._polynomials import from_pacf
from ._sarima import SARIMA
from ._state_space import StateSpace
from ._structural import Seasonal, Structural, Trend
from ._switching import Switching

__all__ = ["SARIMA", "Seasonal", "StateSpace", "Structural", "Switching", "Trend", "from_pacf"]

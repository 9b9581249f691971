"""Networks that integrate hidden states and gaps out exactly, under their own `head`."""

from ._polynomials import from_pacf
from ._sarima import SARIMA
from ._state_space import StateSpace
from ._structural import Seasonal, Structural, Trend
from ._switching import Switching

__all__ = ["SARIMA", "Seasonal", "StateSpace", "Structural", "Switching", "Trend", "from_pacf"]

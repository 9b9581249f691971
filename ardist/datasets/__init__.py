"""Data for the README and the demo."""

from importlib.resources import files

import numpy as np
from jaxtyping import Float

__all__ = ["sunspots"]


def sunspots() -> Float[np.ndarray, " 309"]:
    """The yearly mean sunspot numbers from 1700 to 2008. Shape `(309,)`.

    Public domain, from the US National Geophysical Data Center (NOAA), as distributed with
    statsmodels.
    """
    lines = files(__name__).joinpath("sunspots.csv").read_text().splitlines()
    return np.loadtxt(lines, delimiter=",", usecols=1)

"""Data for the README and the demo."""

from __future__ import annotations

from importlib.resources import files
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

__all__ = ["co2", "sunspots"]

if TYPE_CHECKING:
    from pandas import Series


def sunspots() -> Float[np.ndarray, " 309"]:
    """The yearly mean sunspot numbers from 1700 to 2008. Shape `(309,)`.

    Public domain, from the US National Geophysical Data Center (NOAA), as distributed with
    statsmodels.
    """
    lines = files(__name__).joinpath("sunspots.csv").read_text().splitlines()
    return np.loadtxt(lines, delimiter=",", usecols=1)


def co2() -> Series:
    """Monthly mean CO2 at Mauna Loa in ppm, from March 1958 to 2001, with NaN in five months.

    Public domain, from Keeling and Whorf (Scripps Institution of Oceanography): the means of the
    weekly values that are distributed with statsmodels.
    """
    import pandas as pd

    with files(__name__).joinpath("co2.csv").open() as file:
        return pd.read_csv(file, comment="#", index_col=0, parse_dates=True)["co2"].asfreq("MS")

"""Two small, real time series that come with ardist, for examples and first experiments."""

from __future__ import annotations

from importlib.resources import files
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

__all__ = ["co2", "sunspots"]

if TYPE_CHECKING:
    from pandas import Series


def sunspots() -> Float[np.ndarray, " 309"]:
    """Loads the yearly mean sunspot numbers from 1700 to 2008.

    The series has a cycle of about 11 years, and no gaps. The data are in the public domain. They
    come from the US National Geophysical Data Center (NOAA), as distributed with statsmodels.

    Returns:
        A NumPy array of shape `(309,)`, with the oldest year first.

    Examples:
        >>> sunspots = ardist.datasets.sunspots()
        >>> sunspots.shape, sunspots[:4].tolist()
        ((309,), [5.0, 11.0, 16.0, 23.0])
    """
    lines = files(__name__).joinpath("sunspots.csv").read_text().splitlines()
    return np.loadtxt(lines, delimiter=",", usecols=1)


def co2() -> Series:
    """Loads the monthly mean CO2 concentration at Mauna Loa, from March 1958 to December 2001.

    The series has a trend, a yearly season and five missing months. The data are in the public
    domain. They come from Keeling and Whorf (Scripps Institution of Oceanography), and are the
    monthly means of the weekly values that are distributed with statsmodels.

    Returns:
        A pandas Series in parts per million, indexed by the first day of each month. The missing
        months are NaN.

    Examples:
        >>> co2 = ardist.datasets.co2()
        >>> print(co2.index[0].date(), co2.index[-1].date(), co2.isna().sum())
        1958-03-01 2001-12-01 5
    """
    import pandas as pd

    with files(__name__).joinpath("co2.csv").open() as file:
        return pd.read_csv(file, comment="#", index_col=0, parse_dates=True)["co2"].asfreq("MS")

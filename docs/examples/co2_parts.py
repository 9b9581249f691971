"""Weekly CO2 at Mauna Loa as a trend and a season, with its missing weeks integrated out."""

import jax
import numpy as np
from statsmodels.datasets import co2

import ardist
from ardist import AutoregressiveDistribution, filters

series = co2.load_pandas().data["co2"][:"1975"]
print(f"{series.isna().sum()} of {len(series)} weeks are missing")
start = np.array(0.1)  # An array is trained, and a Python number stays fixed.
f = filters.Structural(
    start,
    trend=filters.Trend(start, start / 100),
    season=filters.Seasonal(365.25 / 7, start / 10, harmonics=3),
)
d = AutoregressiveDistribution(f, f.head, len(series) - 104, prefix=series[:104])
fitted, _ = ardist.fit(jax.random.key(0), d, series[104:])
season, trend = ardist.plots.components(fitted.smooth(series[104:]), time=series.index)
trend.plot(series, "k.", markersize=1)
trend.figure.savefig("co2_parts.png", dpi=100)

"""Weekly CO2 at Mauna Loa as a trend and a season, with its missing weeks integrated out."""

import jax
from statsmodels.datasets import co2

import ardist
from ardist import AutoregressiveDistribution, filters

series = co2.load_pandas().data["co2"][:"1975"]
print(f"{series.isna().sum()} of {len(series)} weeks are missing")
f = filters.Structural(
    0.1,
    trend=filters.Trend(0.1, 0.001),
    season=filters.Seasonal(365.25 / 7, 0.01, harmonics=3),
)
data = ardist.TimeSeries(series, condition_on=104)
fitted, _ = ardist.fit(jax.random.key(0), AutoregressiveDistribution(f, data=data), data)
season, trend = ardist.plots.components(fitted.smooth(data), time=series.index)
trend.plot(series, "k.", markersize=1)
trend.figure.savefig("co2_components.png", dpi=100)

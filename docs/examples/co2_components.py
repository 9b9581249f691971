"""Weekly CO2 at Mauna Loa as a trend and a season, with its missing weeks integrated out."""

import jax
import numpy as np
from statsmodels.datasets import co2
from statsmodels.tsa.api import UnobservedComponents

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

# The reference is statsmodels' fit of the same model.
harmonics = [{"period": 365.25 / 7, "harmonics": 3}]
reference = UnobservedComponents(series, "lltrend", freq_seasonal=harmonics, loglikelihood_burn=104)
reference = reference.fit([0.1, 0.01, 1e-6, 1e-4], method="nm", maxiter=2000, disp=False)
print(
    f"The log-likelihood is {fitted.log_prob(data):.2f}, and statsmodels' is {reference.llf:.2f}."
)
np.testing.assert_allclose(fitted.log_prob(data), reference.llf, atol=0.1)

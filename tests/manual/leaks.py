"""Runs the checks of `backtest` on a model of the manual, which must pass if it is honest."""

import jax
from numpyro.infer import MCMC

from ardist._evaluation.leaks import refuse_leaks
from ardist._evaluation.origin_calendar import OriginCalendar
from ardist._evaluation.rolling import Rolling, View
from ardist._evaluation.views import PlannedForecast, with_cheapest_view
from ardist._numpyro.series_sites import series_sites
from ardist._posterior.chains import posterior_of_mcmc
from ardist._posterior.guides import posterior_of_svi

HORIZON = 2


def run_leak_test(inference, **of_svi):
    """Raises as a backtest would, of any series that the model observes and can forecast."""
    if isinstance(inference, MCMC):
        posterior = posterior_of_mcmc(inference)
    else:
        posterior = posterior_of_svi(jax.random.key(0), inference, num_samples=2, **of_svi)
    posterior = posterior.representative
    for name, site in series_sites(posterior.first_trace()).items():
        count = OriginCalendar.of(site).count
        if not (site.is_observed and site.has_sampler) or count <= 2 * HORIZON:
            continue
        origins = sorted({count * 2 // 3, count - HORIZON})
        forecasts = [PlannedForecast(origin, HORIZON, origin) for origin in origins]
        rolling = Rolling.of(posterior, name, None, origins[0], None)
        rolling = with_cheapest_view(rolling, origins, dict.fromkeys(View, forecasts))
        refuse_leaks(rolling, origins, HORIZON)

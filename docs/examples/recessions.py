"""US recessions, as the slower of two regimes of GDP growth."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS
from statsmodels.datasets import macrodata
from statsmodels.tsa.api import MarkovRegression

import ardist
from ardist import AutoregressiveDistribution, filters, heads, networks

table = macrodata.load_pandas().data
growth = (400 * np.log(table["realgdp"]).diff())[1:].to_numpy()
years = (table["year"] + table["quarter"] / 4)[1:].to_numpy()


def likelihood(draw):
    regimes = [(networks.AR([], mean), heads.Gaussian(draw["scale"])) for mean in draw["means"]]
    f = filters.Switching(draw["transition"], regimes)
    return AutoregressiveDistribution(f, f.head, len(growth))


def model():
    priors = {
        # Priors that differ say which regime is which.
        "means": dist.Normal(np.array([-1.0, 4.0]), 1).to_event(1),
        "scale": dist.HalfNormal(5),
        "transition": dist.Dirichlet(np.array([[8.0, 2], [1, 9]])).to_event(1),
    }
    draw = {name: numpyro.sample(name, prior) for name, prior in priors.items()}
    ardist.observe("growth", likelihood(draw), growth)


mcmc = MCMC(NUTS(model), num_warmup=500, num_samples=1000)
mcmc.run(jax.random.key(0))
mcmc.print_summary()
parts = jax.vmap(lambda draw: likelihood(draw).smooth(growth))(mcmc.get_samples())
(ax,) = ardist.plots.components(parts, time=years)
ax.legend(["recession", "expansion"], loc="upper left", bbox_to_anchor=(1, 1))
ax.figure.savefig("recessions.png", dpi=100)

# The reference is statsmodels' maximum-likelihood fit, which has no priors.
reference = MarkovRegression(growth, 2).fit([0.8, 0.1, -1, 4, 9])
means = mcmc.get_samples()["means"]
assert (abs(means.mean(0) - reference.params[2:4]) < means.std(0)).all()
recession = parts["regime"].probs[..., 0].mean(0)
difference = abs(recession - reference.smoothed_marginal_probabilities[:, 0]).mean()
print(f"The probability of a recession differs from statsmodels' by {difference:.3f} on average.")
assert difference < 0.03

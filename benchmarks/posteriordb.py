"""Three posteriordb models: accuracy against the reference draws, and speed against Stan.

Both sides run four chains in turn, in float64, with NUTS's default tuning. Speed is the smallest
bulk ESS over the seconds of warm-up and sampling, without compilation.
"""

import json
import logging
import os
import re
import tempfile
from importlib.util import find_spec
from pathlib import Path

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS, init_to_uniform

from ardist import AutoregressiveDistribution, heads, networks
from benchmarks.timing import data_file, seconds, show, table

CHAINS, WARMUP, DRAWS = 4, 1000, 2500
# From the usual radius of 2, a chain can start and stay where ARMA's errors explode.
RADIUS = 0.5


def ar5(y, **_):
    alpha = numpyro.sample("alpha", dist.Normal(0, 10))
    beta = numpyro.sample("beta", dist.Normal(0, 10).expand([5]).to_event(1))
    head = heads.Gaussian(numpyro.sample("sigma", dist.HalfCauchy(2.5)))
    d = AutoregressiveDistribution(networks.AR(beta, alpha), head, len(y) - 5, prefix=y[:5])
    numpyro.sample("y", d, obs=y[5:])


def arma11(y, **_):
    mu = numpyro.sample("mu", dist.Normal(0, 10))
    phi, theta = (numpyro.sample(name, dist.Normal(0, 2)) for name in ("phi", "theta"))
    head = heads.Gaussian(numpyro.sample("sigma", dist.HalfCauchy(2.5)))
    d = AutoregressiveDistribution(networks.ARMA(phi, theta, mu), head, len(y), prefix=[mu])
    numpyro.sample("y", d, obs=y)


def garch11(y, sigma1, **_):
    mu = numpyro.sample("mu", dist.ImproperUniform(dist.constraints.real, (), ()))
    alpha0 = numpyro.sample("alpha0", dist.ImproperUniform(dist.constraints.positive, (), ()))
    shares = numpyro.sample("shares", dist.Dirichlet(jnp.ones(3)))  # flat on the triangle
    alpha1, beta1 = map(numpyro.deterministic, ("alpha1", "beta1"), shares)
    network = networks.GARCH(alpha0, alpha1, beta1, mu, initial_variance=sigma1**2)
    numpyro.sample("y", AutoregressiveDistribution(network, heads.Gaussian(), len(y)), obs=y)


AR_PARAMETERS = "parameters { real alpha; vector[5] beta; real<lower=0> sigma; }"
AR_PRIORS = "alpha ~ normal(0, 10); beta ~ normal(0, 10); sigma ~ cauchy(0, 2.5);"
# The first three loop over the steps, as posteriordb's programs do.
STAN = {
    "ar5": f"""{AR_PARAMETERS}
        model {{ {AR_PRIORS}
          for (t in 6:T) {{
            real level = alpha;
            for (k in 1:5) level += beta[k] * y[t - k];
            y[t] ~ normal(level, sigma); }} }}""",
    "arma11": """parameters { real mu; real phi; real theta; real<lower=0> sigma; }
        model { vector[T] e;
          mu ~ normal(0, 10); phi ~ normal(0, 2); theta ~ normal(0, 2); sigma ~ cauchy(0, 2.5);
          e[1] = y[1] - mu - phi * mu;
          for (t in 2:T) e[t] = y[t] - (mu + phi * y[t - 1] + theta * e[t - 1]);
          e ~ normal(0, sigma); }""",
    "garch11": """parameters { real mu; real<lower=0> alpha0; real<lower=0, upper=1> alpha1;
          real<lower=0, upper=1 - alpha1> beta1; }
        model { vector[T] v;
          v[1] = square(sigma1);
          for (t in 2:T) v[t] = alpha0 + alpha1 * square(y[t - 1] - mu) + beta1 * v[t - 1];
          y ~ normal(mu, sqrt(v)); }""",
    "ar5 (Stan vectorised)": f"""transformed data {{ matrix[T - 5, 5] lags;
          for (k in 1:5) lags[:, k] = y[6 - k:T - k]; }}
        {AR_PARAMETERS}
        model {{ {AR_PRIORS} y[6:] ~ normal_id_glm(lags, alpha, beta, sigma); }}""",
}


def run_ours(model, data, num_draws=DRAWS):
    def chain(key):
        mcmc = MCMC(
            NUTS(model, init_strategy=init_to_uniform(radius=RADIUS)),
            num_warmup=WARMUP,
            num_samples=num_draws,
            progress_bar=False,
        )
        mcmc.run(key, **data)
        return mcmc.get_samples()

    keys, compiled, chains = jax.random.split(jax.random.key(0), CHAINS), [], []
    compiling = seconds(lambda: compiled.append(jax.jit(chain).lower(keys[0]).compile()))
    running = sum(seconds(lambda k=k: chains.append(compiled[0](k)) or chains[-1]) for k in keys)
    draws = jax.tree.map(lambda *parts: np.stack(parts), *chains)
    if "beta" in draws:
        draws |= {f"beta[{k + 1}]": draws["beta"][..., k] for k in range(5)}
    return draws, running, compiling


def run_stan(program, data, num_draws=DRAWS):
    import cmdstanpy

    logging.getLogger("cmdstanpy").disabled = True
    with tempfile.TemporaryDirectory() as folder:
        path, models = Path(folder, "model.stan"), []
        path.write_text(program)
        compiling = seconds(lambda: models.append(cmdstanpy.CmdStanModel(stan_file=path)))
        sizes = {"chains": CHAINS, "iter_warmup": WARMUP, "iter_sampling": num_draws}
        fit = models[0].sample(
            data,
            **sizes,
            parallel_chains=1,
            seed=1,
            inits=RADIUS,
            output_dir=folder,
            show_progress=False,
        )
        draws = dict(zip(fit.column_names, fit.draws().T))
        outputs = "".join(file.read_text() for file in Path(folder).glob("*.csv"))
        return draws, sum(map(float, re.findall(r"(\S+) seconds \(Total\)", outputs))), compiling


def measure(name, case):
    data = case["data"] | {"y": np.array(case["data"]["y"])}
    reference = case["posterior"]

    def speed(draws, running):
        return min(float(az.ess(draws[parameter])) for parameter in reference) / running

    draws, running, compiling = run_ours(globals()[name.split()[0]], data)
    shift = max(abs(draws[k].mean() - r["mean"]) / r["sd"] for k, r in reference.items())
    stretch = max(abs(draws[k].std() / r["sd"] - 1) for k, r in reference.items())
    ours = speed(draws, running)
    row = name, f"{shift:.3f}", f"{stretch:.1%}", f"{ours:,.0f}", show(compiling)
    if not (find_spec("cmdstanpy") and "CMDSTAN" in os.environ):
        return *row, "not run", "", ""
    program = "data { int T; vector[T] y; real sigma1; }\n" + STAN[name]
    draws, running, compiling = run_stan(program, {"sigma1": 1} | data)
    theirs = speed(draws, running)
    return *row, f"{theirs:,.0f}", show(compiling), f"{ours / theirs:.1f}"


def main():
    cases = json.loads(data_file("posteriordb.json").read_text())
    header = "model", "worst mean, in sd", "worst sd", "ESS/s", "compiling"
    with jax.enable_x64():
        rows = (measure(name, cases[name.split()[0]]) for name in STAN)
        table((*header, "Stan's ESS/s", "Stan compiling", "ratio"), rows)

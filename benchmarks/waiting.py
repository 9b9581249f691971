"""Whole jobs, each in a fresh process: their importing, tracing, compiling and running."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.timing import show, table

EXAMPLES = Path(__file__).parents[1] / "docs/examples"
NEURAL = """
import jax
import numpy as np
import ardist
from ardist import AutoregressiveDistribution, heads, networks
key = jax.random.key(0)
"""


def without_its_checks(example):
    return (EXAMPLES / example).read_text().partition("# The reference")[0]


JOBS = {
    "the README's example": without_its_checks("forecast.py"),
    "a seasonal model with a backtest": without_its_checks("seasonal.py"),
    "a panel of shops with a latent trend": without_its_checks("shops.py"),
    "100 series of different lengths, as one panel": NEURAL
    + """
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS
from ardist import filters
y = np.random.default_rng(0).normal(size=(100, 150)).cumsum(1)
y[np.arange(150) > 50 + np.arange(100)[:, None]] = np.nan
def model(data):
    with numpyro.plate("series", 100):
        ma = numpyro.sample("ma", dist.Uniform(-1, 1))[:, None]
        f = filters.SARIMA(numpyro.sample("scale", dist.HalfNormal(2)), ma=ma, d=1)
        ardist.observe("y", AutoregressiveDistribution(f, data=data), data)
mcmc = MCMC(NUTS(model), num_warmup=300, num_samples=500)
mcmc.run(key, ardist.TimeSeries(y, condition_on=1))
ardist.to_arviz(mcmc, horizon=12)
""",
    "`check` on a transformer": NEURAL
    + """
sizes = {"width": 32, "depth": 2, "num_heads": 2, "max_steps": 32, "vocab_size": 16}
network = networks.Transformer(16, **sizes, key=key)
AutoregressiveDistribution(network, heads.Categorical(16), 32).check(key).raise_if_failed()
""",
    "training and sampling a MADE": NEURAL
    + """
x, head = np.random.default_rng(0).normal(size=(1400, 11)).cumsum(1) / 2, heads.GaussianMixture(5)
network = networks.MADE(11, head.num_params, width=64, depth=2, key=key)
d, _ = ardist.fit(key, AutoregressiveDistribution(network, head, 11), x)
d.log_prob(d.sample(key, (1000,))).block_until_ready()
""",
}
# A span inside another, as of a `jit` within a `jit`, counts once.
STOPWATCH = """
import ast, json, sys, time
start, code, spans = time.time(), ast.parse(sys.stdin.read()), []
imports = [node for node in code.body if isinstance(node, ast.Import | ast.ImportFrom)]
exec(compile(ast.Module(imports, []), "imports", "exec"), {})
imported = time.time()
import jax
jax.monitoring.register_event_time_span_listener(lambda *span, **more: spans.append((*span, more)))
exec(compile(code, "job", "exec"), {"__name__": "__main__"})
total = time.time() - start

def covered(word):
    seconds = reached = 0
    for begin, end in sorted(span[1:3] for span in spans if word in span[0]):
        seconds, reached = seconds + max(end - max(begin, reached), 0), max(end, reached)
    return seconds

compiling, both = covered("backend_compile"), covered("/compile/")
shares = imported - start, both - compiling, compiling, total - both - (imported - start), total
print(json.dumps([shares, sum("backend_compile" in span[0] for span in spans)]))
"""

SHOPS = without_its_checks("shops.py").partition("mcmc.run(")[0] + "import arviz\n"
RUN = "mcmc.run(jax.random.key(0), data); jax.block_until_ready(mcmc.get_samples())"
# The code that comes before a call, and the call.
CALLS = {
    "`mcmc.run`": ("", RUN),
    "the same inside one `jit`": (
        "mcmc.progress_bar = False",
        "jax.block_until_ready(jax.jit(lambda k: mcmc.run(k, data) or mcmc.get_samples())(key))",
    ),
    "`to_arviz` with a forecast": (RUN, "ardist.to_arviz(mcmc, horizon=4)"),
}
ONE_CALL = """
import json, time
key, events = jax.random.key(0), []
{before}
jax.monitoring.register_event_time_span_listener(lambda event, *_, **more: events.append(event))
start = time.time()
{call}
print(json.dumps([time.time() - start, sum("backend_compile" in event for event in events)]))
"""


def last_line_of(program, given=""):
    with tempfile.TemporaryDirectory() as folder:
        options = {"input": given, "cwd": folder, "text": True, "stderr": subprocess.DEVNULL}
        output = subprocess.check_output([sys.executable, "-c", program], **options)
    return json.loads(output.splitlines()[-1])


def measure(name):
    shares, programs = last_line_of(STOPWATCH, JOBS[name])
    return name, *map(show, shares), programs


def measure_call(name):
    before, call = CALLS[name]
    seconds, programs = last_line_of(SHOPS + ONE_CALL.format(before=before, call=call))
    return name, show(seconds), programs


def main():
    header = "job", "importing", "tracing", "compiling", "running", "in all", "programs compiled"
    table(header, map(measure, JOBS))
    table(("the panel of shops", "time", "programs compiled"), map(measure_call, CALLS))

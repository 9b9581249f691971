"""What users' programs rely on: the seeded values of release 0.1.0, and each release's signatures.

The releases wrote the fixtures, with `record`. Never write one again. Saved files are pinned in
`test_serialization.py` and `test_files_alone.py`.
"""

import inspect
import json
from functools import reduce
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose

import ardist
from ardist import AutoregressiveDistribution, heads, networks
from tests.catalog import build, shift

FIXTURES = Path(__file__).parent / "fixtures"
ORDER = [2, 0, 3, 1]
# Every network and every head of the release, and each pair that has a fused `log_prob`.
PAIRS = [
    ("AR", "Gaussian(scale)"),
    ("StationaryAR", "Gaussian"),
    ("ARMA", "Gaussian(scale)"),
    ("GARCH", "Gaussian"),
    ("GARCH", "StudentT(df)"),
    ("VAR", "MultivariateGaussian(tril)"),
    ("Markov", "Categorical"),
    ("Table", "Categorical"),
    ("Transformed", "Poisson"),
    ("Window", "PerPosition"),
    ("Recurrent", "NegativeBinomial"),
    ("Shifted", "StudentT"),
    ("MADE", "Bernoulli"),
    ("CausalConv", "MultivariateGaussian"),
    ("PixelCNN", "LogisticMixture"),
    ("Transformer", "Discretized"),
    ("GRU", "GaussianMixture"),
    ("module", "lambda position"),
]
MODELS = {f"{n}, {h}": lambda n=n, h=h: build(n, h, 4, before=2, inputs=True) for n, h in PAIRS}
MODELS["Reordered"] = lambda: AutoregressiveDistribution(
    networks.Reordered(lambda x: shift(x[np.array(ORDER)])[np.argsort(ORDER)], ORDER),
    heads.Gaussian(np.array(0.5)),
    4,
    order=ORDER,
)
MODELS["ragged"] = lambda: build(
    "AR", "Gaussian(scale)", 4, 2, True, (2,), lengths=[4, 2], prefix_lengths=[1, 2]
)
MODELS["tempered"] = lambda: build("Markov", "Categorical", 4, 2).tempered(0.7, top_p=0.95)
WITHOUT_FUTURE = ("Table", "MADE", "Reordered", "Window, PerPosition", "module")


def seeded_values(name):
    @jax.jit
    def compute(d, key):
        x = d.sample(key)
        imputed = d.impute(key, x, np.array([True, False, True, False]), 2, num_particles=8)
        score = lambda parts: d.replace(network=parts[0], head=parts[1]).log_prob(x).sum()  # noqa: E731
        found = {
            "sample": x,
            "log_prob": d.log_prob(x),
            "gradient": ravel_pytree(eqx.filter_grad(score)((d.network, d.head)))[0],
            "impute": imputed.draws,
            "log_marginal": imputed.log_marginal,
        }
        if not name.startswith(WITHOUT_FUTURE):
            rows = None if d.covariates is None else d.covariates[..., :2, :]
            found["forecast"] = d.forecast(x, 2, covariates=rows).sample(key)
        return found

    return compute(MODELS[name](), jax.random.key(7))


def public_names():
    yield from (name for name in ardist.__all__ if callable(getattr(ardist, name)))
    for module in ("datasets", "filters", "heads", "networks", "orderings", "plots"):
        yield from (f"{module}.{name}" for name in getattr(ardist, module).__all__)
    for name, member in vars(AutoregressiveDistribution).items():
        if inspect.isfunction(member) and not name.startswith("_"):
            yield f"AutoregressiveDistribution.{name}"


def parameters(name):
    found = inspect.signature(reduce(getattr, name.split("."), ardist)).parameters.values()
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in found]


def record(version):
    rounded = lambda a: np.vectorize(lambda x: float(f"{x:.7g}"), [float])(a).tolist()  # noqa: E731
    values = {name: jax.tree.map(rounded, seeded_values(name)) for name in MODELS}
    signatures = {name: parameters(name) for name in public_names()}
    for file, table in {f"values_{version}": values, f"signatures_{version}": signatures}.items():
        lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in table.items())
        (FIXTURES / f"released_{file}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def released(file):
    return json.loads((FIXTURES / f"released_{file}.json").read_text())


@pytest.mark.parametrize("name", MODELS)
def test_seeded_values_are_the_released_ones(name):
    expected, found = released("values")[name], seeded_values(name)
    assert found.keys() == expected.keys()
    for what, values in expected.items():
        assert_allclose(found[what], values, rtol=2e-4, atol=2e-5, equal_nan=False, err_msg=what)


@pytest.mark.parametrize("file", ["signatures", "signatures_0.2"])
def test_every_released_call_still_binds(file):
    """An argument may gain a default, and new ones must have one. Nothing else may change."""
    for name, before in released(file).items():
        now = parameters(name)
        by_name = {argument: (kind, default) for argument, kind, default in now}
        for place, (argument, kind, default) in enumerate(before):
            assert by_name[argument][0] == kind, (name, argument)
            assert default in (None, by_name.pop(argument)[1]), (name, argument)
            assert kind != "POSITIONAL_OR_KEYWORD" or now[place][0] == argument, (name, argument)
        assert all(default is not None for _, default in by_name.values()), name

"""An outcome, a value or a refusal, is the same on every path and after any earlier call."""

import copy
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import cloudpickle
import jax
import numpy as np
import numpyro
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from numpyro.infer.util import log_density

import ardist
from ardist import AutoregressiveDistribution, TimeSeries
from tests import catalog
from tests.catalog import ANY_NETWORK, HEADS, NETWORKS, release_except

SHOPS, DRIVERS = pd.Index(["north", "south"], name="shop"), pd.Index(["price", "promo"])
MONTHS = pd.date_range("2024-01-01", periods=9, freq="MS", name="month")
BEFORE, STEPS = 4, 4
HOLD_NO_ARRAYS_TO_SAVE = "Window", "Recurrent", "Shifted"
TAKE_GAPS = "StateSpace", "SARIMA", "Trend", "Seasonal", "Structural", "hidden Markov", "AnyOrder"
CASES = [(name, case.heads[0]) for name, case in NETWORKS.items()]
CASES += [("module", head) for head in ANY_NETWORK[1:] if "lambda" not in head]
IN_CI = [(name, NETWORKS[name].heads[0]) for name in ("AR", "Window", "VAR(covariates)", "SARIMA")]
OTHERS = [case for case in CASES if case not in IN_CI]


def named_coefficients(size, *first):
    """The catalogue's coefficients, with their names, in the other order."""
    values = np.asarray(catalog.weights(*first, size))[..., ::-1]
    return (
        pd.DataFrame(values, columns=DRIVERS[::-1]) if first else pd.Series(values, DRIVERS[::-1])
    )


class Case:
    """A network and a head on a dated panel, which has covariates and a gap if they allow that."""

    def __init__(self, network, head, seed):
        rng, self.head = np.random.default_rng(seed), HEADS[head]
        self.has_covariates = "covariates" in NETWORKS[network].inputs
        sizes = {"covariate_size": 2} if self.has_covariates else {}
        self.build = partial(NETWORKS[network].build, self.head, BEFORE + STEPS, **sizes)
        self.weights = lambda *shape, draw=catalog.weights, **own: draw(*shape, **own) / (1 + seed)
        shape = (2, BEFORE + STEPS, *self.head.step_shape)
        least = 1 if self.head.classes is None else 0
        self.values = rng.integers(least, self.head.classes or 3, shape).astype(float)
        self.noise = rng.normal(size=shape)
        self.covariates = rng.normal(size=(2, len(MONTHS), 2)) / 2
        if network in TAKE_GAPS:
            self.values[0, BEFORE + 1] = np.nan

    def network_of(self):
        with mock.patch.object(catalog, "weights", self.weights):
            return self.build()

    def data(self, values=None, ids=SHOPS, months=MONTHS, drivers=DRIVERS):
        array = self.labelled(self.values if values is None else values, ids, months)
        covariates = xr.DataArray(
            self.covariates, {"shop": ids, "month": months, "driver": DRIVERS}
        )
        return TimeSeries(
            array,
            time="month",
            id="shop",
            value=list(array["variable"].values) if self.head.step_shape else None,
            covariates=covariates.sel(driver=drivers) if self.has_covariates else None,
            condition_on=BEFORE,
        )

    def labelled(self, values, ids, months):
        coords = {"shop": ids, "month": months[: values.shape[1]]}
        if values.ndim > 2:
            coords = coords | {"variable": list("abcdef")[: values.shape[2]]}
        return xr.DataArray(values, coords)

    def questions(self):
        """Each is a distribution's argument for `log_prob`, of which many must be refused."""
        steps = np.nan_to_num(self.values[:, BEFORE:], nan=1)
        later = MONTHS + pd.DateOffset(years=1)
        return {
            "the data": self.data(),
            "covariates in another order": self.data(drivers=DRIVERS[::-1]),
            "data at a high level": self.data(1e9 + self.noise),
            "values": self.labelled(steps, SHOPS, MONTHS[BEFORE:]),
            "values at a high level": 1e9 + self.noise[:, BEFORE:],
            "values of other series": self.labelled(steps, ["east", "west"], MONTHS[BEFORE:]),
            "values of other months": self.labelled(steps, SHOPS, later[BEFORE:]),
            "values with a NaN": self.values[:, BEFORE:] * np.nan,
        }

    def by_position(self):
        """The density of the data from bare arrays and unnamed coefficients."""
        values = self.values[:, BEFORE:]
        arguments = {"covariates": self.covariates[:, :-1]} if self.has_covariates else {}
        arguments |= {"observed": ~np.isnan(values)} if np.isnan(values).any() else {}
        parts, prefix = (self.network_of(), self.head.head), self.values[:, :BEFORE]
        d = AutoregressiveDistribution(*parts, values.shape[1:], prefix=prefix, **arguments)
        return d.log_prob(values).sum()


def outcome(call, *args):
    try:
        return np.asarray(call(*args))
    except (ValueError, NotImplementedError) as error:
        return str(error)


def inputs_of_a_forecast(case, d, horizon):
    future = d.forecast(case.values[:, BEFORE:], horizon)
    return future.covariates if case.has_covariates else future.prefix


def outcomes(case, d, score=lambda d, value: d.log_prob(value).sum()):
    results = {name: outcome(score, d, value) for name, value in case.questions().items()}
    swapped = case.data(drivers=DRIVERS[::-1])
    moved = AutoregressiveDistribution(d.network, d.head, data=swapped)
    results["its parts in a new distribution"] = outcome(score, moved, swapped)
    for horizon in 1, 2:  # The covariates reach one month past the values.
        results[f"a forecast of {horizon}"] = outcome(inputs_of_a_forecast, case, d, horizon)
    return results


def under_a_mask(d, value):
    def model():
        with numpyro.plate("shops", 2), numpyro.handlers.mask(mask=np.array([True, True])):
            numpyro.sample("y", d, obs=value)

    return log_density(model, (), {}, {})[0]


def assert_same(found, expected, path):
    assert found.keys() == expected.keys()
    for question, answer in expected.items():
        if isinstance(answer, str) or isinstance(found[question], str):
            assert str(found[question]) == str(answer), (path, question)
        else:
            assert_allclose(found[question], answer, rtol=1e-5, err_msg=f"{path}: {question}")


@pytest.mark.slow(after=1)
@pytest.mark.parametrize(("network", "head"), release_except(IN_CI, IN_CI + OTHERS))
def test_no_path_and_no_earlier_model_changes_an_outcome(network, head, monkeypatch, tmp_path):
    case, other = Case(network, head, 0), Case(network, head, 1)
    log_probs = case.by_position(), other.by_position()
    monkeypatch.setattr(catalog, "covariate_coef", named_coefficients)

    def built(case, copied=lambda x: x):
        parts = copied(case.network_of()), copied(case.head.head)
        return AutoregressiveDistribution(*parts, data=copied(case.data()))

    expected = outcomes(case, d := built(case))
    assert_allclose(expected["the data"], log_probs[0], rtol=1e-5)
    assert_allclose(expected["covariates in another order"], log_probs[0], rtol=1e-5)
    assert "is for the series ['east', 'west']" in expected["values of other series"]
    assert "puts that step at 2024-05-01" in expected["values of other months"]
    assert "NaN" in expected["values with a NaN"]
    if not d.is_discrete:
        assert all("enable_x64" in expected[f"{x} at a high level"] for x in ("data", "values"))

    copies = {
        "deepcopy": copy.deepcopy,
        "pickle": lambda x: cloudpickle.loads(cloudpickle.dumps(x)),  # `jnp.tanh` needs that one.
        "tree.map": partial(jax.tree.map, copy.copy),
    }
    for path, copied in copies.items():
        assert_same(outcomes(case, copied(d)), expected, path)
        assert_same(outcomes(case, built(case, copied)), expected, f"{path} of the arguments")
    through_jit = jax.jit(lambda x: x)
    assert_same(outcomes(case, through_jit(d)), expected, "jit")
    assert_same(
        outcomes(
            case,
            d,
            lambda d, value: (
                through_jit(d)
                .log_prob(through_jit(value) if isinstance(value, TimeSeries) else value)
                .sum()
            ),
        ),
        expected,
        "jit of the data",
    )
    assert_same(outcomes(case, d, under_a_mask), expected, "mask")
    if network not in HOLD_NO_ARRAYS_TO_SAVE:
        ardist.save(tmp_path / "d", d)
        like = d if network == "module" else None
        assert_same(outcomes(case, ardist.load(tmp_path / "d", like)), expected, "save and load")

    assert not np.isclose(*log_probs)
    with ThreadPoolExecutor(2) as threads:
        first, second = (threads.submit(outcomes, x, built(x)) for x in (other, case))
        assert_allclose(first.result()["the data"], log_probs[1], rtol=1e-5)
        assert_same(second.result(), expected, "beside another model")
    assert_allclose(built(other).log_prob(other.data()).sum(), log_probs[1], rtol=1e-5)
    assert_same(outcomes(case, built(case)), expected, "after another model")

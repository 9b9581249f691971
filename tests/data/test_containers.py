"""Every entry point reads every ordinary container as it reads a clean array."""

import datetime
from decimal import Decimal

import arviz as az
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import handlers

import ardist
from ardist import AutoregressiveDistribution, heads, networks
from tests.catalog import ar1, nuts

KEY = jax.random.key(0)
COMPLETE = np.array([[1.0, 2, 0, -1], [3, 1, -2, 0]])
WITH_GAP = np.where([[0, 0, 0, 1], [0, 0, 0, 0]], np.nan, COMPLETE)


def masked(values):
    return np.ma.array(np.nan_to_num(values, nan=-999).astype(int), mask=np.isnan(values))


def objects(values, gap):
    return [[gap if np.isnan(x) else Decimal(x) for x in row] for row in values]


CONTAINERS = {
    "lists": np.ndarray.tolist,
    "lists with None": lambda a: objects(a, None),
    "lists with NA": lambda a: objects(a, pd.NA),
    "objects": lambda a: np.array(objects(a, None), object),
    "masked": masked,
    "list of masked": lambda a: list(masked(a)),
    "lists of a masked array's entries": lambda a: [list(row) for row in masked(a)],
    "tuple of JAX and masked": lambda a: (masked(a[0]), jax.numpy.asarray(a[1])),
    "DataFrame": pd.DataFrame,
    "Float64": lambda a: pd.DataFrame(a).astype("Float64"),
    "Int64": lambda a: pd.DataFrame(a).astype("Int64"),
    "mixed columns": lambda a: pd.DataFrame(a).astype({0: int, 1: "category", 3: "Int8"}),
    "list of nullable Series": lambda a: [pd.Series(row, dtype="Int64") for row in a],
    "DataArray": xr.DataArray,
    "list of DataArrays": lambda a: list(xr.DataArray(a)),
}


def latent_gaps(y):
    model = handlers.substitute(ardist.observe, {"y_missing": np.array([7.0])})
    return model("y", ar1(0.5), y)


def fitted(y):
    d = ar1(np.zeros(()), lengths=[3, 4])
    return ardist.fit(KEY, d, y, validation=(d, y), max_epochs=3, progress=False)[0].network.coef


def regression(covariates, coef=(1.0, 10.0), steps=2, **arguments):
    network = networks.AR([0.5], covariate_coef=coef)
    head = heads.Gaussian(1.0)
    return AutoregressiveDistribution(network, head, steps, covariates=covariates, **arguments)


def by_context(context):
    return ar1(0.0, 1).replace(network=_first_of_context, context=context)


def _first_of_context(x, context):
    return 0 * x + context @ np.arange(1, len(context) + 1)


# Each entry point, and the data to give it, which have a gap if the entry point accepts one.
ENTRIES = {
    "log_prob": (lambda y: ar1(0.5, lengths=[3, 4]).log_prob(y), WITH_GAP),
    "conditionals": (lambda y: ar1(0.5, lengths=[3, 4]).conditionals(y).mean, WITH_GAP),
    "forecast": (lambda y: ar1(0.5, lengths=[3, 4]).forecast(y, 1).sample(KEY), WITH_GAP),
    "prefix": (lambda y: ar1(0.5, 1, prefix=y, prefix_lengths=[3, 4]).sample(KEY), WITH_GAP),
    "covariates": (lambda c: regression(c, np.arange(4.0)).log_prob([1, 2]), COMPLETE),
    "context": (lambda c: by_context(c).log_prob([1]), COMPLETE),
    "observe": (latent_gaps, WITH_GAP),
    "fit": (fitted, WITH_GAP),
    "impute": (lambda y: ar1(0.5).impute(KEY, y, ~np.isnan(WITH_GAP), 2).draws, WITH_GAP),
}


@pytest.mark.parametrize("entry", ENTRIES)
def test_each_container_gives_what_an_array_gives(entry):
    use, values = ENTRIES[entry]
    expected = use(values)
    for name, convert in CONTAINERS.items():
        assert_allclose(use(convert(values)), expected, rtol=1e-6, equal_nan=False, err_msg=name)


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_gap_that_nobody_declared_is_refused(container):
    y = CONTAINERS[container](WITH_GAP)
    with pytest.raises(ValueError, match="holds 1 NaN"):
        ar1(0.5).log_prob(y)
    for use in (
        lambda: ar1(0.5, prefix=y),
        lambda: regression(y, np.ones(4)),
        lambda: by_context(y),
    ):
        with pytest.raises(ValueError, match="must be finite, but holds nan"):
            use()


def test_a_list_keeps_its_masks_beside_a_traced_member():
    score = jax.jit(lambda row: ar1(0.5).log_prob([masked(WITH_GAP[0]), row]))
    assert_allclose(score(COMPLETE[1]), [-np.inf, ar1(0.5).log_prob(COMPLETE[1])])


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(az, "lfo_cv"), reason="ArviZ is older than 1.3")
@pytest.mark.parametrize("declare", [ardist.observe, lambda *a: numpyro.sample(*a[:2], obs=a[2])])
def test_lfo_reads_them_too(declare):
    def elpd(y):
        def model():
            declare("y", ar1(numpyro.sample("phi", dist.Normal()), lengths=[3, 4]), y)

        return ardist.lfo(KEY, nuts(model), min_observations=2, progress=False).elpd

    elpds = [elpd(CONTAINERS[name](WITH_GAP)) for name in ("list of masked", "Int64", "DataArray")]
    assert_allclose(elpds, elpd(WITH_GAP), rtol=1e-5, equal_nan=False)


DAYS = pd.date_range("2020", periods=2)
NOT_NUMBERS = {
    "dates": DAYS,
    "zoned dates": DAYS.tz_localize("UTC"),
    "Python dates": [datetime.date(2020, 1, 1)] * 2,
    "periods": DAYS.to_period("D"),
    "durations": DAYS - DAYS[0],
    "durations as objects": pd.Series([np.timedelta64(1, "ns")] * 2, dtype=object),
    "text": ["a", "b"],
    "digits": ["1", "2"],
    "classes": pd.Categorical(["a", "b"]),
    "complex": [1j, 2],
}


@pytest.mark.parametrize("kind", NOT_NUMBERS)
def test_what_is_no_number_is_refused_with_its_column(kind):
    frame = pd.DataFrame({"price": [1.0, 2.0], "when": NOT_NUMBERS[kind]})
    with pytest.raises(TypeError, match="column 'when' of `covariates` must hold real numbers"):
        regression(frame)
    for column in (frame["when"], list(frame["when"]), frame["when"].to_numpy()):
        with pytest.raises(TypeError, match="`value` must hold real numbers"):
            ar1(0.5, 2).log_prob(column)


PAST = pd.DataFrame({"price": [1.0, 2.0], "promo": [True, False]})
FUTURE = pd.DataFrame({"promo": [1], "price": [3]})
LABELLED = xr.DataArray(FUTURE.to_numpy(), {"kind": list(FUTURE)}, ["time", "kind"])


def next_mean(d, covariates):
    return d.forecast([0, 2], 1, covariates=covariates).conditionals([0]).mean


@pytest.mark.parametrize("future", [FUTURE, LABELLED, [FUTURE, FUTURE[["price", "promo"]]]])
@pytest.mark.parametrize("through", [lambda f: f, jax.jit])
def test_future_covariates_are_matched_by_name(future, through):
    d = regression(PAST).tempered(0.5).expand((2,))
    assert_allclose(through(lambda d: next_mean(d, future))(d), 14)


def test_columns_without_names_are_matched_by_position():
    assert next_mean(regression(PAST), FUTURE.to_numpy()) == 32
    assert next_mean(regression(pd.DataFrame(PAST.to_numpy(float))), FUTURE) == 32
    assert jax.jit(lambda d: next_mean(d, FUTURE))(regression(PAST.to_numpy(float))) == 32


def test_other_names_are_refused():
    renamed_future = FUTURE.rename(columns={"price": "cost"})
    with pytest.raises(ValueError, match=r"\['promo', 'cost'\].*each of \['price', 'promo'\]"):
        next_mean(regression(PAST), renamed_future)
    with pytest.raises(ValueError, match="each of"):
        jax.jit(lambda d: next_mean(d, renamed_future))(regression(PAST))
    long_named_past = PAST.add_prefix("a name so long that it is cut in messages: ")
    assert (
        next_mean(regression(long_named_past), FUTURE.add_prefix(long_named_past.columns[0][:-5]))
        == 14
    )


def test_names_last_through_replace_fit_and_the_handler(tmp_path):
    d, swapped = regression(PAST), PAST[["promo", "price"]]
    assert_array_equal(d.replace(covariates=swapped).covariates, d.covariates)
    with_new_network = d.replace(network=d.network, covariates=swapped)
    assert_array_equal(with_new_network.covariates, d.covariates[:, ::-1])
    trained, _ = ardist.fit(KEY, d, [11, 7.5], max_epochs=1, progress=False)
    assert next_mean(trained, FUTURE) == next_mean(trained, [[3, 1]])
    with pytest.raises(ValueError, match=r"\['price', 'promo'\] in the training data"):
        ardist.fit(KEY, d, [0, 2], validation=(with_new_network, [0, 2]))
    ardist.save(tmp_path / "d", d)
    with pytest.raises(ValueError, match=r"but \['promo', 'price'\] here"):
        ardist.load(tmp_path / "d", with_new_network)
    model = ardist.forecast(lambda: numpyro.sample("y", d, obs=[0, 2]), 1, covariates=FUTURE)
    future = handlers.trace(handlers.seed(model, 0)).get_trace()["y_forecast"]["fn"]
    assert future.conditionals([0]).mean == 14


def test_context_and_the_variables_of_vector_steps_are_matched_too():
    d = by_context(pd.Series({"a": 1, "b": 10})).replace(context=pd.Series({"b": 100, "a": 2}))
    assert d.conditionals([0]).mean == 202
    parts = networks.VAR([np.diag([0.5, 0.1])]), heads.MultivariateGaussian(2, np.eye(2))
    d = AutoregressiveDistribution(*parts, (1, 2), prefix=PAST)
    assert d.log_prob(FUTURE) == d.log_prob([[3, 1]]) != d.log_prob([[1, 3]])


@pytest.mark.parametrize(
    "convert",
    [
        lambda flags: pd.Series(flags, dtype="boolean"),
        lambda flags: pd.DataFrame([flags], dtype="boolean"),
        lambda flags: np.array(flags, object),
    ],
)
def test_nullable_flags_are_accepted_unless_one_is_missing(convert):
    d, x = ar1(0.5, 2), [1.0, 2.0]
    log_marginal = d.impute(KEY, x, convert([True, False]), 1).log_marginal
    assert_allclose(log_marginal, -1.4189385)
    masked_out = d.expand((2,)).mask(convert([True, False])).log_prob(np.array([x, x]))
    assert_allclose(masked_out.ravel(), [d.log_prob(x), 0])
    for use in (lambda flags: d.impute(KEY, x, flags, 1), d.mask):
        with pytest.raises(ValueError, match="has 1 missing entries"):
            use(convert([True, None]))

"""`tabular` models a raw frame, and its draws come back as a frame of the same types."""

import copy
import io
import itertools
import pickle
import re
from decimal import Decimal

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import ardist
from ardist import networks
from ardist.distribution import read_unrounded
from tests.catalog import release_except, weights

KEY, RNG, ROWS = jax.random.key(0), np.random.default_rng(0), 600
PLAN = RNG.choice(["basic", "gold", "plus"], ROWS)
FRAME = pd.DataFrame(
    {
        "plan": pd.Categorical(PLAN, ["plus", "basic", "unused", "gold"], ordered=True),
        "is_new": RNG.random(ROWS) < 0.3,
        "visits": RNG.poisson(np.where(PLAN == "gold", 9, 1)).astype(np.uint8),
        "change": RNG.integers(-3, 4, ROWS),
        "height": 170 + 10 * (PLAN == "gold") + RNG.normal(0, 3, ROWS),
        "spend": RNG.lognormal(8, 0.5, ROWS) * (RNG.random(ROWS) < 0.6),
    }
)
GAPPY = FRAME.astype({"is_new": "boolean", "change": "Int16"}).mask(RNG.random((ROWS, 6)) < 0.1)


def tabular(frame, **options):
    return ardist.tabular(KEY, frame, width=8, **options)


def perturbed(d):
    """Returns `d` with noise in its weights, so that each column depends on the variants."""
    return d.replace(network=jax.tree.map(lambda a: a + weights(*a.shape) / 8, d.network))


@pytest.fixture(scope="module")
def d():
    return perturbed(tabular(FRAME))


@pytest.mark.slow
def test_the_masses_and_densities_sum_to_one_in_the_columns_own_units():
    d, spend = perturbed(tabular(FRAME[["is_new", "visits", "spend"]])), np.exp(np.r_[-2:18:400j])
    grid = np.array(list(itertools.product(range(2), range(256), [0, *spend])))
    joint = np.exp(np.asarray(d.log_prob(grid), float)).reshape(512, -1)
    mass = joint[:, 0] + integrate.simpson(joint[:, 1:] * spend, x=np.log(spend))
    assert_allclose(mass.sum(), 1, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "network", release_except([networks.AnyOrder], [networks.AnyOrder, networks.MADE])
)
def test_a_table_passes_every_check(network):
    report = perturbed(tabular(FRAME, network=network)).check(KEY)
    assert report.passed and not report["normalization"].skipped, report


@pytest.mark.slow
def test_each_conditional_has_the_moments_and_the_cdf_of_its_draws(d):
    steps = d.conditionals(FRAME[:1])
    draws = np.asarray(steps.sample(KEY, (40_000,)), float)[:, 0]
    assert_allclose((steps.mean[0] - draws.mean(0)) / draws.std(0), 0, atol=0.02)
    assert_allclose(steps.variance[0, :5], draws.var(0)[:5], rtol=0.2)
    point = np.quantile(draws, 0.6, axis=0, method="lower")
    assert_allclose(steps.cdf(point)[0], (draws <= point).mean(0), atol=0.01)


CONVERTERS = {
    "pandas": lambda frame: frame,
    "polars": pl.from_pandas,
    "pyarrow": lambda frame: pa.Table.from_pandas(frame, preserve_index=False),
}


@pytest.mark.slow(after=1)
@pytest.mark.parametrize("library", CONVERTERS)
def test_values_come_back_as_they_went_also_through_a_file(library, tmp_path):
    frame = CONVERTERS[library](
        GAPPY.round(2).assign(town=np.where(GAPPY["height"] > 170, "a", None))
    )
    ardist.save(tmp_path / "d", tabular(frame))
    d = ardist.load(tmp_path / "d")
    restored = d.to_frame(d.impute(KEY, frame, None, 1).draws)
    assert type(restored) is type(frame)
    if library == "pandas":
        assert restored.dtypes.equals(frame.dtypes)
    else:
        assert list(map(str, restored.schema)) == list(map(str, frame.schema))
        assert library == "pyarrow" or restored.dtypes == frame.dtypes
        restored, frame = restored.to_pandas(), frame.to_pandas()
    assert restored.notna().all(axis=None)
    assert ((restored.astype(object) == frame.astype(object).fillna(-99)) | frame.isna()).all(
        axis=None
    )


def test_neither_the_library_nor_any_order_nor_the_marker_of_a_gap_matters(d):
    expected = d.log_prob(GAPPY)
    shuffled, text = GAPPY[GAPPY.columns[::-1]], GAPPY.to_csv(index=False)
    variants = [convert(shuffled) for convert in CONVERTERS.values()]
    variants += [pd.read_csv(io.StringIO(text)), pl.read_csv(io.StringIO(text))]
    variants += [GAPPY.astype(object).fillna({"plan": " "})]
    for variant in variants:
        assert_allclose(d.log_prob(variant), expected, rtol=1e-6)
    assert_allclose(perturbed(tabular(FRAME[::-1])).log_prob(GAPPY), expected, rtol=1e-6)
    first_columns = FRAME[:5].assign(height=np.nan, spend=None)
    assert_allclose(d.log_prob(first_columns), d.step_log_probs(FRAME[:5])[:, :4].sum(1), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("unit", "level"), [(1e-12, 0), (1e12, 0), (1, 1e4)])
def test_units_and_levels_change_only_the_jacobian(d, unit, level):
    frame = FRAME.assign(height=level + unit * FRAME["height"])
    log_probs = perturbed(tabular(frame, kinds={"height": "real"})).log_prob(frame) + np.log(unit)
    assert_allclose(log_probs, d.log_prob(FRAME), atol=0.01)


@pytest.mark.slow
def test_fit_learns_the_dependence_however_classes_are_coded():
    d, _ = ardist.fit(KEY, ardist.tabular(KEY, GAPPY, width=32), GAPPY, progress=False)
    draws = d.to_frame(d.impute(KEY, FRAME.assign(plan=None), None, 5).draws)
    assert ((draws["plan"] == "gold") == np.tile(PLAN == "gold", 5)).mean() > 0.95
    rows = d.to_frame(d.sample(KEY, (3000,)))
    gold = rows[rows["plan"] == "gold"]
    assert_allclose([gold["visits"].mean(), gold["height"].mean()], [9, 180], atol=0.8)
    assert_allclose((rows["spend"] == 0).mean(), 0.4, atol=0.06)


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_no_density_collapses_onto_a_rounded_or_repeated_value():
    z = RNG.normal(size=(2, ROWS))
    frame = pd.DataFrame({"a": z[0].round() / 2, "b": z[0].round() / 2, "c": np.minimum(z[1], 0.5)})
    d, _ = ardist.fit(KEY, tabular(frame), frame, progress=False)
    terms = np.asarray(d.step_log_probs(frame))
    assert (terms[:, :2] + np.log(0.5)).max() < 0  # A density times its bin is a probability.
    assert terms[:, 2].max() < np.log(5)


HARD = {
    "large counts": RNG.lognormal(17, 1, ROWS).clip(max=1e9).astype(int),
    "counts near a billion": RNG.poisson(1e9, ROWS),
    "constant": np.full(ROWS, 2.5),
    "constant count": np.full(ROWS, 7),
    "nearly all missing": np.r_[1.5, 2.25, np.full(ROWS - 2, np.nan)],
    "one value": np.r_[3, np.full(ROWS - 1, np.nan)],
}


@pytest.mark.slow
@pytest.mark.parametrize("rows", release_except([30], [30, ROWS]))
def test_hard_columns_and_few_rows_work(rows):
    frame = pd.DataFrame(HARD)[:rows]
    d, _ = ardist.fit(KEY, tabular(frame), frame, progress=False)
    draws = d.to_frame(d.sample(KEY, (500,)))
    assert np.isfinite(d.log_prob(frame)).all() and (draws["constant"] == 2.5).all()
    assert stats.ks_2samp(draws["large counts"], frame["large counts"]).statistic < 0.2
    exact = stats.poisson.logpmf(frame["counts near a billion"], 1e9).mean()
    assert_allclose(d.step_log_probs(frame)[:, 1].mean(), exact, atol=0.3)


@pytest.mark.slow
def test_a_thousand_classes_start_from_their_frequencies():
    frame = pd.DataFrame(
        {"code": np.r_[:1000, :1000, :500].astype(str), "x": RNG.normal(size=2500)}
    )
    probs = tabular(frame).conditionals(frame[:1]).probs[0, 0]
    assert_allclose(special.entr(probs).sum(), np.log(1000) - 0.015, atol=0.01)


@pytest.mark.parametrize(
    ("column", "kinds", "message"),
    [
        (pd.date_range("2024", periods=ROWS), {}, "'x' holds dates"),
        (np.resize(["2024-01-01", "2024-01-02"], ROWS), {}, "'x' holds dates"),
        (RNG.permutation(2 * ROWS)[:ROWS], {}, "'x' has a different integer in each of 600 rows"),
        ([f"note {i}" for i in range(ROWS)], {}, "'x' has 600 labels in 600 rows"),
        ([*map(str, RNG.random(ROWS - 1)), "?"], {}, r"'x' must hold real numbers.*'\?'"),
        (np.full(ROWS, np.nan), {}, "'x' has no value"),
        (np.r_[np.inf, RNG.random(ROWS - 1)], {}, "'x' holds inf"),
        (1e9 + RNG.random(ROWS), {}, "float32 cannot hold the noise of the column 'x'"),
        (FRAME["spend"], {"x": "positive"}, "'x' holds 0, so its kind cannot be 'positive'"),
        (FRAME["spend"], {"x": "count"}, "`kinds` must map"),
    ],
)
def test_a_column_that_cannot_be_modelled_is_refused_by_name(column, kinds, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tabular(FRAME.assign(x=column), kinds=kinds)


def test_rows_that_do_not_suit_the_model_are_refused_by_name(d):
    with pytest.raises(ValueError, match=r"'plan' holds \['new'\], but the model knows only"):
        d.log_prob(FRAME.assign(plan="new"))
    with pytest.raises(ValueError, match=r"lacks \['spend'\].* has no columns \['cost'\]"):
        d.log_prob(FRAME.rename(columns={"spend": "cost"}))
    with pytest.raises(ValueError, match="in the column 'visits'"):
        ardist.fit(KEY, d, FRAME.assign(visits=-1))
    with pytest.raises(ValueError, match="'plan' takes integers from 0 to 3"):
        d.to_frame(np.full((1, 6), 0.5))


@pytest.mark.slow
def test_each_of_several_gaps_is_predicted_from_the_observed_cells_alone(d):
    rows = FRAME[:5].assign(height=None)
    means = d.conditionals(rows.assign(change=None, spend=None)).mean
    for column in "change", "spend":
        i = FRAME.columns.get_loc(column)
        order = [0, 1, 2, i, *{3, 4, 5} - {i}]
        assert_allclose(
            means[:, i], d.replace(order=order).conditionals(FRAME[:5]).mean[:, i], 1e-5
        )


@pytest.mark.slow
def test_a_column_of_zeros_and_large_counts_has_a_mean_near_its_own():
    debt = np.round(RNG.lognormal(7, 1, ROWS)) * (RNG.random(ROWS) < 0.2)
    frame = pd.DataFrame({"debt": debt})
    assert_allclose(tabular(frame).conditionals(frame[:1]).mean, debt.mean(), rtol=0.3)


def test_all_the_columns_that_are_refused_are_named_at_once():
    with pytest.raises(ValueError, match=r"(?s)'id' has.*'day' holds dates"):
        tabular(FRAME.assign(id=range(ROWS), day=pd.Timestamp("2024")))


@pytest.mark.slow
def test_imputed_rows_keep_their_index(d):
    rows = GAPPY[100:140].sort_values("height")
    draws = d.impute(KEY, rows, None, 2).draws
    filled = d.to_frame(draws)
    assert list(filled.index) == 2 * list(rows.index)
    assert rows["height"].fillna(filled["height"][:40]).equals(filled["height"][:40])
    for copied in copy.deepcopy(draws), pickle.loads(pickle.dumps(draws)):
        assert d.to_frame(copied).equals(filled)
    assert_allclose(d.log_prob(draws), d.log_prob(filled).reshape(2, 40), rtol=1e-5)


@pytest.mark.slow(after=1)
@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas])
def test_an_imputation_keeps_the_digits_of_the_observed_cells(convert):
    frame = pd.DataFrame({"cents": RNG.integers(1e7, 9e8, 30), "x": RNG.normal(size=30)})
    frame.loc[3, "x"] = np.nan
    d = ardist.tabular(KEY, convert(frame), width=4, depth=1)
    filled = d.to_frame(d.impute(KEY, convert(frame), None, 1).draws)
    assert list(filled["cents"]) == list(frame["cents"]) and np.isfinite(list(filled["x"])).all()
    assert np.delete(list(filled["x"]), 3).tolist() == list(frame["x"].dropna())


@pytest.mark.parametrize("marker", ["?", "#DIV/0!"])
@pytest.mark.parametrize("share", [0.002, 0.7])
def test_a_marker_among_numbers_does_not_make_them_classes(marker, share):
    ages = np.where(np.arange(ROWS) < share * ROWS, marker, RNG.integers(18, 30, ROWS).astype(str))
    with pytest.raises(TypeError, match=f"'age'.*{re.escape(repr(marker))}.*na_values"):
        tabular(pd.DataFrame({"age": ages}))
    d = tabular(pd.DataFrame({"age": ages}), kinds={"age": "class"})
    assert marker in d.to_frame(np.arange(13)[:, None])["age"].tolist()


def test_versions_are_classes_and_written_dates_are_not():
    versions = ["1.2.10", "12.0.11", "12.1.11"]
    d = tabular(pd.DataFrame({"version": versions * 9}))
    assert d.to_frame(np.arange(3)[:, None])["version"].tolist() == versions
    for date in "31.12.2024", "01.02.24", "1/2/24", "2024/1/2", "2024-01-02T10:00", "31-12-2024":
        with pytest.raises(TypeError, match="holds dates"):
            tabular(pd.DataFrame({"day": [date] * 9}))


LEVELS = ["low", "mid", "unseen", "high"]
ARROW = {
    "ordered": pa.array(pd.Categorical(["high", None, "low", "mid"] * 3, LEVELS, ordered=True)),
    "text": pa.array(["b", None, "a", "b"] * 3).dictionary_encode(),
    "integers": pa.array([7, None, 1, 7] * 3).dictionary_encode(),
    "whole": pa.array([Decimal(1), None, Decimal(2), Decimal(3)] * 3, pa.decimal128(10, 2)),
    "money": pa.array([Decimal("1.1"), None, Decimal("2.25"), Decimal(3)] * 3, pa.decimal128(6, 2)),
    "half": pa.array(np.array([0.5, np.nan, 1.5, 2.25] * 3, np.float16), from_pandas=True),
    "flag": pa.array([True, None, False, True] * 3),
}


@pytest.mark.parametrize("in_pandas", [False, True])
def test_arrow_types_come_back_with_their_order_also_through_a_file(in_pandas, tmp_path):
    table = pa.table(ARROW)
    frame = table.to_pandas(types_mapper=pd.ArrowDtype) if in_pandas else table
    ardist.save(tmp_path / "d", tabular(frame))
    d = ardist.load(tmp_path / "d")
    restored = d.to_frame(read_unrounded(d, "x", frame)[1])
    restored = pa.Table.from_pandas(restored) if in_pandas else restored
    assert restored.schema.equals(table.schema) and restored.to_pydict() == table.to_pydict()
    assert restored["ordered"].chunk(0).dictionary.to_pylist() == LEVELS


def test_half_precision_comes_back():
    frame = pd.DataFrame({"x": np.array([0.5, 1.5, 2.25] * 5, np.float16)})
    assert tabular(frame).to_frame(frame.to_numpy()).equals(frame)


@pytest.mark.slow
def test_a_gap_means_the_same_eager_and_traced(d):
    row = np.array([0, np.nan, 2, np.nan, 171, np.nan], np.float32)
    value, gradient = jax.jit(jax.value_and_grad(d.log_prob))(row)
    assert np.isfinite(value) and gradient[4] != 0
    assert_allclose(value, d.log_prob(row), rtol=1e-5)
    assert_allclose(jax.jit(d.step_log_probs)(row), d.step_log_probs(row), rtol=1e-5)


@pytest.mark.parametrize("library", CONVERTERS)
@pytest.mark.parametrize("dtype", ["int64", "Int64", "int64[pyarrow]", "category"])
def test_integers_that_are_modelled_as_reals_come_back_as_floats(dtype, library):
    frame = CONVERTERS[library](pd.DataFrame({"a": [1, 2, 3] * 4}, dtype=dtype))
    restored = tabular(frame, kinds={"a": "real"}).to_frame([[1.75], [-0.5]])
    assert np.asarray(restored["a"]).tolist() == [1.75, -0.5]


def test_a_decimal_is_widened_for_a_draw_that_needs_it():
    money = pa.array([Decimal("1.25"), Decimal("9.99"), Decimal("4.5")] * 4, pa.decimal128(3, 2))
    restored = tabular(pa.table({"a": money})).to_frame([[10.016], [2]])
    assert restored["a"].to_pylist() == [Decimal("10.02"), 2]

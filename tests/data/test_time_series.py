"""A `TimeSeries` holds what a pivot by hand gives, from any container in any order."""

import copy
import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from ardist import TimeSeries
from tests.catalog import FIXTURES

NAN = np.nan
OPTIONS = {
    "time": "day",
    "id": "shop",
    "value": "sales",
    "covariates": ["price"],
    "condition_on": 1,
}
FRAME = pd.read_csv(FIXTURES / "panel.csv", parse_dates=["day"])
DATA = TimeSeries(FRAME, **OPTIONS)
ARRAYS = "values", "prefix", "covariates", "lengths", "time_index"


def assert_same(actual, expected):
    for name in ARRAYS:
        assert_array_equal(getattr(actual, name), getattr(expected, name), err_msg=name)
    for name in ("time", "ids", "columns", "covariate_names"):
        actual_labels, expected_labels = getattr(actual, name), getattr(expected, name)
        assert actual_labels is expected_labels is None or list(actual_labels) == list(
            expected_labels
        ), name


def test_a_panel_with_a_gap_a_late_start_and_a_future():
    assert list(DATA.ids) == ["north", "south"] and len(DATA) == 4
    assert list(DATA.time.day) == [13, 14, 15, 16] and DATA.covariate_names == ["price"]
    assert_array_equal(DATA.prefix, [[14], [120]])
    assert_array_equal(DATA.values, [[17, 11, NAN, 19], [131, 1127, NAN, NAN]])
    assert_array_equal(DATA.lengths, [4, 2])
    assert_array_equal(DATA.time_index, [[0, 1, 2, 3], [2, 3, 3, 3]])
    assert_array_equal(
        DATA.covariates[..., 0], [[2.5, 2.5, 2.75, NAN, 2.25], [3.5, 3.25, 3.5, NAN, NAN]]
    )


def test_it_is_extended_by_its_own_future_and_no_further():
    longer = DATA.extended(1)
    assert_array_equal(longer.lengths, [5, 3])
    assert_array_equal(longer.covariates[[0, 1], [5, 3], 0], [2.5, 3.75])
    assert longer.time[-1].day == 17 and np.isnan(longer.values[[0, 1], [4, 2]]).all()
    with pytest.raises(ValueError, match=r"covariates for the series 'north' at 2024-03-18"):
        DATA.extended(2)


def test_before_holds_no_later_value():
    past_frame = FRAME.assign(sales=FRAME["sales"].where(FRAME["day"] < "2024-03-15"))
    north = TimeSeries(past_frame[past_frame["shop"] == "north"], **OPTIONS)
    cut_data = DATA.before("2024-03-15")
    assert_array_equal(cut_data.lengths, [2, 0])
    assert_array_equal(cut_data.values, [north.values[0], [NAN, NAN]])
    assert np.isnan(DATA.before("2024-03-14").prefix[1, 0]) and list(cut_data.time) == list(
        north.time
    )
    assert_array_equal(
        cut_data.before("2024-03-14").extended(1).covariates[0, :, 0], [2.5, 2.5, 2.75]
    )
    with pytest.raises(ValueError, match="No step is before 2024-03-13"):
        DATA.before("2024-03-13")


FORMS = {
    "pandas": lambda f: f,
    "polars": pl.from_pandas,
    "polars dates": lambda f: pl.from_pandas(f).with_columns(pl.col("day").dt.date()),
    "pyarrow": lambda f: pa.Table.from_pandas(f, preserve_index=False),
    "nullable": pd.DataFrame.convert_dtypes,
    "Arrow dtypes": lambda f: f.convert_dtypes(dtype_backend="pyarrow"),
    "categories": lambda f: f.astype({"shop": pd.CategoricalDtype(["south", "west", "north"])}),
    "text": lambda f: f.assign(day=f["day"].astype(str), shop=" " + f["shop"]),
    "fixed width": lambda f: f.assign(shop=f["shop"].mask(f.index == 2, "north\0\0")),
    "an index": lambda f: f.set_index(["shop", "day"]),
    "empty rows": lambda f: f.reset_index(drop=True).reindex(range(-1, 11)),
}


@pytest.mark.parametrize("form", FORMS)
def test_no_order_of_rows_or_columns_and_no_library_changes_anything(form):
    for seed in range(3):
        shuffled = FRAME.sample(frac=1, random_state=seed).sample(frac=1, axis=1, random_state=seed)
        data = TimeSeries(FORMS[form](shuffled), **OPTIONS)
        assert_same(data, DATA)
        assert_same(data.extended(1), DATA.extended(1))


@pytest.mark.parametrize("read", [pd.read_csv, pl.read_csv])
def test_csv_files(read):
    assert_same(TimeSeries(read(FIXTURES / "panel.csv"), **OPTIONS), DATA)
    one_series = TimeSeries(read(FIXTURES / "one_series.csv"), time="month", covariates=["price"])
    assert (
        one_series.ids is None
        and one_series.lengths == 8
        and list(one_series.time.month) == list(range(1, 9))
    )
    assert_array_equal(one_series.values[2:5], [1198, NAN, 1420.75])


@pytest.mark.parametrize("convert", [lambda f: f, pl.from_pandas, pa.Table.from_pandas])
def test_a_zone_is_kept(convert):
    hours = pd.date_range("2024-10-27", periods=5, freq="h", tz="Europe/Paris")
    data = TimeSeries(convert(pd.DataFrame({"t": hours, "y": 1.0})), time="t")
    assert list(data.time) == list(hours) and str(data.time.tz) == "Europe/Paris"


WIDE = FRAME.set_index(["shop", "day"]).to_xarray()
PRICES = FRAME[["day", "shop", "price"]]


@pytest.mark.parametrize("freq", [None, "rows"])
@pytest.mark.parametrize(
    "covariates",
    [
        PRICES[::-1],
        pl.from_pandas(PRICES),
        PRICES.set_index(["day", "shop"]),
        pd.concat([PRICES, PRICES[:3].assign(shop="west")]),
    ],
)
def test_a_frame_of_covariates_is_joined(covariates, freq):
    data = TimeSeries(FRAME.dropna(), **OPTIONS | {"covariates": covariates}, freq=freq)
    assert_same(data.extended(1), TimeSeries(FRAME, **OPTIONS, freq=freq).extended(1))


def test_covariates_without_ids_serve_every_series_by_date():
    days = pd.date_range("2024-03-01", "2024-03-31")
    data = TimeSeries(FRAME, **OPTIONS | {"covariates": pd.DataFrame({"x": days.day}, days)})
    assert_array_equal(data.extended(14).covariates[1, :17, 0], range(14, 31))


def test_a_data_array_in_any_order_and_an_array():
    covariates = WIDE[["price"]].to_dataarray().transpose("day", "variable", "shop")
    for array in (WIDE["sales"], WIDE["sales"].T[::-1, ::-1]):
        assert_same(TimeSeries(array, id="shop", covariates=covariates, condition_on=1), DATA)
    labels = {"time": WIDE["day"].values, "id": ["south", "north"], "condition_on": 1}
    prices = WIDE["price"].values[::-1, :, None]
    from_arrays = TimeSeries(WIDE["sales"].values[::-1], covariates=prices, **labels)
    assert_array_equal(from_arrays.extended(1).covariates, DATA.extended(1).covariates)
    longer = TimeSeries([[NAN, 1, 2], [3, 4, NAN]], covariates=np.arange(5)[:, None]).extended(2)
    assert_array_equal(longer.covariates[..., 0], [[1, 2, 3, 4], [0, 1, 2, 3]])


def test_vector_steps_may_be_partly_missing():
    data = TimeSeries(FRAME, time="day", id="shop", value=["sales", "price"])
    assert data.columns == ["sales", "price"] and data.values.shape == (2, 6, 2)
    assert_array_equal(data.values[1, 3], [NAN, 3.75])
    assert_same(TimeSeries(WIDE.to_dataarray(), id="shop", value=["sales", "price"]), data)


def test_under_rows_each_series_has_its_own_steps_on_one_calendar():
    data = TimeSeries(FRAME, **OPTIONS, freq="rows")
    assert_array_equal(data.values, [[17, 11, 19], [131, 1127, NAN]])
    assert_array_equal(data.time.day.values[data.time_index[0]], [13, 14, 16])
    assert data.extended(1).time[-1].day == 17


def test_counts_stay_integers_and_the_callers_array_is_not_kept():
    counts = np.array([2**24 + 1, 5, 7])
    data = TimeSeries(counts, condition_on=1)
    counts[:] = 0
    assert data.prefix.tolist() == [2**24 + 1] and data.values.dtype.kind == "i"


COPIES = {
    "itself": lambda data: data,
    "deepcopy": copy.deepcopy,
    "pickle": lambda data: pickle.loads(pickle.dumps(data)),
    "tree.map": lambda data: jax.tree.map(np.copy, data),
    "jit": jax.jit(lambda data: data),
}


@pytest.mark.parametrize("how", COPIES)
def test_a_copy_is_whole_and_cannot_be_edited(how):
    data = COPIES[how](DATA)
    assert repr(data) == repr(DATA)
    assert_same(data.before("2024-03-16").extended(1), DATA.before("2024-03-16").extended(1))
    for name in (*ARRAYS, "time", "ids", "seasons", "covariate_names"):
        with pytest.raises(AttributeError):
            setattr(data, name, None)
    for name in ARRAYS:
        with pytest.raises((ValueError, TypeError), match=r"read-only|immutable"):
            getattr(data, name)[0] = 0
    data.covariate_names.append("other")
    assert_same(data, DATA)


def test_under_jit_it_has_its_own_times_and_new_values_compile_nothing():
    later = TimeSeries(FRAME.assign(day=FRAME["day"] + pd.Timedelta(days=1)), **OPTIONS)
    doubled = TimeSeries(FRAME.assign(sales=2 * FRAME["sales"]), **OPTIONS)
    day_times_prefix = jax.jit(lambda data: data.time.day[0] * data.prefix.sum())
    assert [day_times_prefix(data) for data in (DATA, later, doubled)] == [
        13 * 134,
        14 * 134,
        13 * 268,
    ]
    assert day_times_prefix._cache_size() == 2


def with_cell(column, row, value):
    """Returns a copy of `FRAME` that has `value` in one cell."""
    return FRAME.assign(**{column: FRAME[column].astype(object).mask(FRAME.index == row, value)})


MISTAKES = {
    r"2 rows for the series 'north' at 2024-03-13": (pd.concat([FRAME, FRAME[1:2]]), {}),
    r"2 rows for the series at 2024-03-14.*`id=`": (FRAME, {"id": None}),
    r"'sales' must hold real numbers.*'1,127'": (
        with_cell("sales", 7, "1,127").astype({"sales": str}),
        {},
    ),
    r"'south' at 2024-03-15 is infinite": (with_cell("sales", 6, np.inf), {}),
    r"'price' is missing for the series 'south' at 2024-03-15": (with_cell("price", 6, NAN), {}),
    r"'price' is infinite for the series 'south'": (with_cell("price", 6, np.inf), {}),
    r"Row 2 holds \[11.0, 2.75\], but has no time": (with_cell("day", 2, None), {}),
    r"has no id": (with_cell("shop", 2, " "), {}),
    r"'NORTH' and 'north' may be two spellings": (with_cell("shop", 0, "NORTH"), {}),
    r"ids must be of one kind": (with_cell("shop", 2, 7), {}),
    r"no value in the series 'west'": (with_cell("shop", 4, "west"), {}),
    r"'south' has only 3 steps": (FRAME, {"condition_on": 3}),
    r"`time` names 'date'.*\['day', 'shop'": (FRAME, {"time": "date"}),
    r"which of the columns \['sales', 'price'\]": (FRAME, {"value": None, "covariates": None}),
    r"Pass `time='day'`": (FRAME[:3], {"time": None, "id": None}),
    r"frame without times": (FRAME, {"covariates": FRAME[["price"]]}),
    r"several rows for": (FRAME, {"covariates": FRAME[["day", "price"]]}),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    frame, options = MISTAKES[message]
    with pytest.raises((ValueError, TypeError), match=message):
        TimeSeries(frame, **OPTIONS | options)


def test_one_long_series_among_many_short_ones_is_refused_before_it_is_padded():
    frame = pd.DataFrame({"id": np.r_[:5000, [0] * 4999], "t": np.r_[[0] * 5000, 1:5000], "y": 1.0})
    with pytest.raises(ValueError, match="Padding 5,000 series to 5,000 steps, for the series 0"):
        TimeSeries(frame, time="t", id="id")


def test_an_unnamed_index_of_integers_only_numbers_the_rows():
    frame = pd.DataFrame({"y": [5.0, 4, 3, 2, 1], "x": [50.0, 40, 30, 20, 10]})
    rows = frame.sort_values("y").drop(2)
    for numbers in rows.index, rows.index + 202401, rows.index.astype("Int64"):
        data = TimeSeries(rows["y"].set_axis(numbers), covariates=rows[["x"]].set_axis(numbers))
        assert_array_equal(data.values, [1, 2, 4, 5])
        assert_array_equal(data.covariates[:, 0], [10, 20, 40, 50])
    assert_array_equal(TimeSeries(rows["y"].rename_axis("year")).values, [5, 4, NAN, 2, 1])
    with pytest.raises(ValueError, match="has the number 4, but that of `covariates` has 0"):
        TimeSeries(rows["y"], covariates=frame[["x"]])
    with pytest.raises(ValueError, match=r"`freq=1` needs times.*rename_axis"):
        TimeSeries(rows["y"], freq=1)
    with pytest.raises(ValueError, match="`covariates` has times, but the values have none"):
        TimeSeries(rows["y"], covariates=frame[["x"]].rename_axis("step"))
    with pytest.raises(ValueError, match="3 may be a row's number or its position"):
        TimeSeries(rows["y"]).before(3)


def test_row_numbers_that_rise_evenly_label_the_steps_but_are_no_dates():
    y = pd.Series(np.arange(12.0), 202401 + np.arange(12))
    x = pd.DataFrame({"x": np.arange(-2.0, 14)}, 202399 + np.arange(16))
    data = TimeSeries(y, covariates=x.rename_axis("step")).extended(1)
    assert data.time[-1] == 202413 and len(data.before(202405)) == 4
    assert_array_equal(data.covariates[:, 0], np.arange(13))
    with pytest.raises(ValueError, match="has the number 202401, but that of `covariates`"):
        TimeSeries(y.rename_axis("month"), covariates=x)


def test_columns_may_be_named_by_numbers():
    frame, x = (
        pd.DataFrame({0: [2001, 2002], 1: 1.0}),
        pd.DataFrame({0: [2000, 2001, 2002], 1: [0, 1, 2]}),
    )
    assert_array_equal(TimeSeries(frame, time=0, covariates=x).covariates, [[1], [2]])


@pytest.mark.parametrize("kind", [pa.float64(), pa.int64(), pa.float16()])
def test_a_null_in_an_arrow_dictionary_is_a_gap(kind):
    column = pa.array([1, None, 3, 5]).cast(kind)
    column = column if kind == pa.float16() else column.dictionary_encode()
    table, in_pandas = pa.table({"y": column}), pd.Series(pd.arrays.ArrowExtensionArray(column))
    for values in column, table["y"], table, in_pandas:
        assert_array_equal(TimeSeries(values).values, [1, NAN, 3, 5])


@pytest.mark.parametrize("library", [pl.DataFrame, pa.table])
def test_ids_never_pass_through_floats(library):
    a, b = 2**60 + 1, 2**60 + 2
    columns = {"t": [0, 1, 2, 3, None], "id": [a, a, b, b, None], "y": [1, 2, 3, 4, None]}
    assert list(TimeSeries(library(columns), time="t", id="id").ids) == [a, b]
    with pytest.raises(ValueError, match="is a float64, which cannot tell it from its neighbours"):
        TimeSeries(pd.DataFrame(columns), time="t", id="id")

"""One panel, written in many forms, is read as one `TimeSeries`, or refused for the real cause."""

import io
from dataclasses import dataclass

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from ardist import TimeSeries

NAN = np.nan
# The second series starts late, the first has a gap, and both have a row of the future.
SALES = np.array([[3, 1, 4, NAN, 5, 9, 2, NAN], [NAN, NAN, 6, 5, 3, 5, 8, NAN]])
PRICES = np.arange(16).reshape(2, 8) / 4
SERIES, STEPS = np.nonzero(~np.isnan(SALES) | (np.arange(8) == 7))
# Each crosses a change of clocks in Europe.
STARTS = {"h": "2024-10-26 23:00", "D": "2024-03-28", "7D": "2024-03-04", "MS": "2023-11-01"}
STARTS |= {"ME": "2023-11-30", "QS": "2023-01-01"}
IDS = {"text": ["north", "south"], "small": [7, 12], "large": [2**60 + 1, 2**60 + 2]}

SPELLINGS = {
    "timestamps": lambda times: times,
    "seconds": lambda times: times.dt.as_unit("s"),
    "nanoseconds": lambda times: times.dt.as_unit("ns"),
    "text": lambda times: times.astype(str),
    "ISO": lambda times: times.map(pd.Timestamp.isoformat),
    "categories": lambda times: times.astype(str).astype("category"),
}
OF_DAYS = {
    "dates": lambda times: times.dt.date,
    "padded text": lambda times: times.dt.strftime(" %Y-%m-%d"),
    "20240331": lambda times: times.dt.strftime("%Y%m%d").astype(int),
    "240331": lambda times: times.dt.strftime("%y%m%d").astype(int),
    "31/03/2024": lambda times: times.dt.strftime("%d/%m/%Y"),
}
DTYPES = {
    "NumPy": lambda frame: frame,
    "nullable": pd.DataFrame.convert_dtypes,
    "Arrow": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "narrow": lambda frame: frame.astype({"sales": np.float32, "price": np.float32}),
    "categorical ids": lambda frame: frame.astype({"shop": "category"}),
}


def as_arrow(frame):
    return pa.Table.from_pandas(frame, preserve_index=False)


def csv(frame):
    return io.BytesIO(frame.to_csv(index=False).encode())


def parquet(frame):
    return io.BytesIO(frame.to_parquet(index=False))


def with_dictionaries(frame):
    table = as_arrow(frame)
    return pa.table({name: table[name].dictionary_encode() for name in table.column_names})


HOLDERS = {
    "pandas": lambda frame: frame,
    "an index": lambda frame: frame.set_index(["shop", "day"]),
    "polars": pl.from_pandas,
    "pyarrow": as_arrow,
    "dictionaries": with_dictionaries,
    "CSV by pandas": lambda frame: pd.read_csv(csv(frame)),
    "CSV by polars": lambda frame: pl.read_csv(csv(frame)),
    "CSV by pyarrow": lambda frame: pa.csv.read_csv(csv(frame)),
    "Parquet by pandas": lambda frame: pd.read_parquet(parquet(frame)),
    "Parquet by polars": lambda frame: pl.read_parquet(parquet(frame)),
    "Parquet by pyarrow": lambda frame: pa.parquet.read_table(parquet(frame)),
}


@dataclass
class Form:
    """One way to write the panel. Most fields are keys of the tables above."""

    freq: str
    zone: str | None
    ids: str
    spelling: str
    dtypes: str
    holder: str
    order: list[int]
    has_empty_row: bool

    @property
    def times(self):
        return pd.date_range(STARTS[self.freq], periods=8, freq=self.freq, tz=self.zone)

    def written(self):
        """Returns the panel as a frame in this form."""
        days = (SPELLINGS | OF_DAYS)[self.spelling](pd.Series(self.times[STEPS]))
        columns = {"sales": SALES[SERIES, STEPS], "price": PRICES[SERIES, STEPS], "day": days}
        frame = pd.DataFrame(columns | {"shop": pd.array(np.take(IDS[self.ids], SERIES))})
        frame = frame.reindex([*self.order, -1] if self.has_empty_row else self.order)
        return HOLDERS[self.holder](DTYPES[self.dtypes](frame))

    @property
    def has_offsets_as_text(self):
        is_text = self.spelling in ("text", "ISO", "categories") or "CSV" in self.holder
        return self.zone is not None and self.spelling in SPELLINGS and is_text

    @property
    def refusal(self):
        """A fragment of the error that this form must raise, or None if it must be read."""
        if self.spelling == "240331":
            return "looks like a year, a month and a day"
        if self.spelling == "31/03/2024":
            return "is no ISO date"
        if self.has_offsets_as_text and (self.freq, self.zone) == ("h", "Europe/Berlin"):
            return "does not say when their clocks change"
        is_float = self.holder == "CSV by pandas" and self.has_empty_row
        return "cannot tell it from its neighbours" if is_float and self.ids == "large" else None


@st.composite
def forms(draw):
    def one_of(options):
        return draw(st.sampled_from(list(options)))

    freq = one_of(STARTS)
    form = Form(
        freq=freq,
        zone=one_of([None, "Europe/Berlin", "Asia/Tokyo", "UTC"]),
        ids=one_of(IDS),
        spelling=one_of(SPELLINGS if freq == "h" else SPELLINGS | OF_DAYS),
        dtypes=one_of(DTYPES),
        holder=one_of(HOLDERS),
        order=draw(st.permutations(range(len(STEPS)))),
        has_empty_row=draw(st.booleans()),
    )
    if form.has_offsets_as_text and form.holder == "CSV by pyarrow":
        form.zone = "UTC"  # That reader converts to UTC, so the local clock never reaches ardist.
    return form


@settings(max_examples=400, deadline=None, derandomize=True)
@given(forms())
def test_every_form_of_a_panel_is_the_same_or_is_refused_for_its_cause(form):
    frame, options = form.written(), {"time": "day", "id": "shop", "covariates": ["price"]}
    if form.refusal is not None:
        with pytest.raises(ValueError, match=form.refusal):
            TimeSeries(frame, **options)
        return
    data = TimeSeries(frame, **options).extended(1)
    assert list(data.ids) == IDS[form.ids] and list(data.lengths) == [8, 6]
    assert list(data.time.tz_localize(None)) == list(form.times.tz_localize(None))
    if data.time.tz is not None:
        assert list(data.time) == list(form.times)
    assert_array_equal(data.values, [SALES[0], np.roll(SALES[1], -2)])
    assert_array_equal(data.covariates[0, :, 0], np.where(np.arange(8) == 3, NAN, PRICES[0]))
    assert_array_equal(data.covariates[1, :6, 0], PRICES[1, 2:])

"""Records the dtypes and class labels of a table, to turn its frames into numbers and back."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self, get_args

import narwhals as nw
import numpy as np
from jaxtyping import Float

from .arrow_columns import arrow_types, as_arrow, stored_arrow_types
from .classes import MOST_CLASSES
from .frames import Frame, as_pandas, is_frame, is_instance, show
from .kinds import Kind, blanks_as_missing, default_kind, label_key, numbers_of

if TYPE_CHECKING:
    from pandas import DataFrame, Series
    from pyarrow import DataType

_LARGEST_INTEGER = 2.0**53  # Up to here, float64 holds every integer.
Library = Literal["pandas", "polars", "pyarrow"]


class Column(NamedTuple):
    """Describes one column of a table.

    Attributes:
        name: The name of the column.
        kind: How the column is modelled.
        dtype: The name of its dtype in pandas, or in narwhals for a frame of another library.
        classes: For the kind "class", the labels in the order of their codes.
        categories: All the categories that a categorical dtype declares, or None.
        is_ordered: Whether the categorical dtype is ordered.
    """

    name: Any
    kind: Kind
    dtype: str
    classes: tuple[Any, ...] = ()
    categories: tuple[Any, ...] | None = None
    is_ordered: bool = False

    @property
    def limits(self) -> tuple[float, float]:
        """The smallest and the largest integer that both the dtype and float64 hold."""
        dtype = self.dtype.lower().removesuffix("[pyarrow]")
        if dtype.lstrip("u") not in ("int8", "int16", "int32", "int64"):
            return -_LARGEST_INTEGER, _LARGEST_INTEGER
        info = np.iinfo(dtype)
        return max(float(info.min), -_LARGEST_INTEGER), min(float(info.max), _LARGEST_INTEGER)

    @property
    def holds_its_draws(self) -> bool:
        """Whether the dtype can hold the model's draws. Integers cannot hold a continuous kind."""
        has_integer_dtype = self.dtype.lower().startswith(("int", "uint", "bool"))
        return self.kind in ("class", "integer") or not has_integer_dtype

    def encode(self, cells: Series) -> Float[np.ndarray, " rows"]:
        """Converts cells to numbers, or to the codes of their classes, with NaN at the gaps."""
        cells = blanks_as_missing(cells)
        if self.kind != "class":
            return numbers_of(self.name, cells)
        label_positions, labels = cells.factorize()
        code_by_key = {label_key(label): code for code, label in enumerate(self.classes)}
        if unseen_labels := [label for label in labels if label_key(label) not in code_by_key]:
            raise ValueError(
                f"The column {self.name!r} holds {show(unseen_labels)}, but the model knows only "
                f"the labels {show(self.classes)}. Make those cells missing, or give `tabular` a "
                "categorical column that declares every label."
            )
        codes = [code_by_key[label_key(label)] for label in labels]
        return np.array([*codes, np.nan])[label_positions]  # A missing cell has the position -1.

    def decode(self, values: Float[np.ndarray, " rows"]) -> np.ndarray:
        """Converts numbers or codes back to an array of Python objects, with None at the gaps."""
        is_present = ~np.isnan(values)
        numbers = values[is_present]
        if self.kind in ("class", "integer"):
            low, high = (0, len(self.classes) - 1) if self.kind == "class" else self.limits
            # In float32, a draw of the largest integer may have been rounded up.
            rounded_high = max(high, float(np.float32(high)))
            is_invalid = (numbers % 1 != 0) | (numbers < low) | (numbers > rounded_high)
            if is_invalid.any():
                raise ValueError(
                    f"The column {self.name!r} takes integers from {low:.0f} to {high:.0f}, but "
                    f"`x` holds {numbers[is_invalid][0]}. Pass draws, and not their means."
                )
            numbers = numbers.astype(np.int64).clip(max=int(high))
        elif numbers.dtype == np.float32:
            # Text has the shortest decimals that give each float32, so 39.1 comes back as 39.1.
            numbers = numbers.astype(str).astype(float)
        cells = np.full(len(values), None)
        cells[is_present] = np.array(self.classes, object)[numbers] if self.classes else numbers
        return cells

    def as_pandas(self, cells: np.ndarray) -> Series:
        """Gives decoded cells this column's dtype, or a nullable one if that cannot hold gaps."""
        import pandas as pd

        series = pd.Series(cells, dtype=object)
        if self.categories is not None:
            return series.astype(pd.CategoricalDtype(self.categories, self.is_ordered))
        if series.hasnans and self.dtype == "str":  # Before pandas 3, None would become text.
            return series.infer_objects()
        is_arrow_dtype = "[" in self.dtype
        can_hold_gaps = is_arrow_dtype or not self.dtype.startswith(("int", "uint", "bool"))
        if series.hasnans and not can_hold_gaps:
            return series.convert_dtypes()
        return series.astype(self.dtype)


@dataclass(frozen=True)
class Schema:
    """Describes the frame that `tabular` was given.

    Attributes:
        columns: The description of each column, in order.
        library: The library of the frame, which `decode` uses too.
        arrow_schema: The serialised types of the columns that have Arrow types, or None.
    """

    columns: tuple[Column, ...]
    library: Library
    arrow_schema: str | None = None

    @classmethod
    def of(cls, frame: Frame, kinds: dict[Any, Kind]) -> Self:
        """Describes `frame`. A column's kind is inferred unless `kinds` gives it."""
        if not is_frame(frame):
            raise TypeError(
                f"`frame` must be a pandas, polars or pyarrow frame, but got {frame!r:.80}."
            )
        table = as_pandas(frame)
        if table.columns.astype(str).has_duplicates or not table.size:
            raise ValueError(
                f"`frame` needs rows, and columns with distinct names, but has {len(table)} rows "
                f"of {show(table.columns, 12)}."
            )
        for name, kind in kinds.items():
            if name not in table.columns or kind not in get_args(Kind):
                raise ValueError(
                    f"`kinds` must map some of the columns {show(table.columns, 12)} to one of "
                    f"{get_args(Kind)}, but has {name!r}: {kind!r}."
                )
        # The errors of all the columns are reported together.
        columns, errors = [], []
        for name, cells in table.items():
            try:
                column = _describe_column(frame, name, blanks_as_missing(cells), kinds.get(name))
                columns.append(column)
            except (TypeError, ValueError) as error:
                errors.append(error)
        if errors:
            raise type(errors[0])("\n".join(map(str, errors)))
        library: Any = nw.from_native(frame).implementation.name.lower()
        # A categorical column that is modelled as numbers comes back as floats.
        float_names = {str(column.name) for column in columns if column.dtype == "float64"}
        types = {
            name: arrow_type
            for name, arrow_type in _arrow_types_of(frame).items()
            if name not in float_names
        }
        return cls(tuple(columns), library, stored_arrow_types(types) if types else None)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(str(column.name) for column in self.columns)

    def is_shuffled(self, frame: Frame) -> bool:
        """Returns True if `frame`, or a Series of one row, has these columns in another order."""
        is_row = is_instance(frame, "pandas", "Series")
        names = tuple(map(str, frame.index if is_row else as_pandas(frame).columns))
        return names != self.names and sorted(names) == sorted(self.names)

    def in_order(self, name: str, frame: Frame) -> DataFrame:
        """Returns `frame` in pandas, with its columns in this order and renamed 0, 1, 2 and so on.

        A pandas Series stands for one row. `name` names the argument in error messages.
        """
        if is_instance(frame, "pandas", "Series"):
            frame = frame.to_frame().T.infer_objects()
        table = as_pandas(frame)
        frame_names = list(map(str, table.columns))
        if sorted(frame_names) != sorted(self.names):
            absent_names = sorted(set(self.names) - set(frame_names))
            extra_names = sorted(set(frame_names) - set(self.names))
            message = f"`{name}` must have each of the model's columns once."
            if absent_names:
                message += f" It lacks {absent_names}: add each as a column of missing cells."
            if extra_names:
                message += f" The model has no columns {extra_names}: drop them."
            raise ValueError(message)
        positions = [frame_names.index(column) for column in self.names]
        return table.iloc[:, positions].set_axis(range(len(positions)), axis=1)

    def encode(self, name: str, frame: Frame) -> DataFrame | np.ndarray:
        """Converts a frame to a frame of floats with NaN at the gaps, and a Series to one row."""
        import pandas as pd

        table = self.in_order(name, frame)
        numbers = np.stack([column.encode(table[i]) for i, column in enumerate(self.columns)], 1)
        return pd.DataFrame(numbers, table.index) if is_frame(frame) else numbers[0]

    def decode(self, x: Float[np.ndarray, "rows columns"]) -> Frame:
        """Converts rows of numbers to a frame with the original library, dtypes and labels."""
        import pandas as pd

        types = {} if self.arrow_schema is None else arrow_types(self.arrow_schema)
        is_pandas = self.library == "pandas"
        arrays = {}
        for column, values in zip(self.columns, x.T):
            cells = column.decode(values)
            arrow_type = types.get(str(column.name))
            if not column.holds_its_draws:
                arrays[column.name] = cells.astype(float) if is_pandas else cells.tolist()
            elif arrow_type is not None:
                array = as_arrow(cells.tolist(), arrow_type, column.categories or column.classes)
                arrays[column.name] = pd.arrays.ArrowExtensionArray(array) if is_pandas else array
            else:
                arrays[column.name] = column.as_pandas(cells) if is_pandas else cells.tolist()
        if is_pandas:
            return pd.DataFrame(arrays)
        frame = nw.from_dict(arrays, backend=self.library)
        if self.library == "pyarrow":
            return frame.to_native()
        dtypes = {column.name: _narwhals_dtype(column) for column in self.columns}
        casts = (nw.col(name).cast(dtype) for name, dtype in dtypes.items() if dtype is not None)
        return frame.with_columns(*casts).to_native()


def _arrow_types_of(frame: Frame) -> dict[str, DataType]:
    """Returns the Arrow type of each column that has one."""
    if is_instance(frame, "pyarrow", "Table"):
        return dict(zip(frame.schema.names, frame.schema.types))
    if not is_instance(frame, "pandas", "DataFrame"):
        return {}
    types = {
        str(name): getattr(dtype, "pyarrow_dtype", None) for name, dtype in frame.dtypes.items()
    }
    return {name: arrow_type for name, arrow_type in types.items() if arrow_type is not None}


def _narwhals_dtype(column: Column) -> Any:
    """Returns the dtype for a decoded polars column, or None to keep the one that polars infers."""
    if column.categories is not None:
        return nw.Enum(column.categories)
    simple_dtypes = ("Int", "UInt", "Float", "Boolean", "String", "Categorical")
    if column.dtype.startswith(simple_dtypes) and column.holds_its_draws:
        return getattr(nw, column.dtype)
    return None if column.kind == "class" else nw.Float64


def _describe_column(frame: Frame, name: Any, cells: Series, kind: Kind | None) -> Column:
    """Describes the column `name` of `frame`, whose `cells` are already converted to pandas."""
    present_cells = cells.dropna()
    if not present_cells.size:
        raise ValueError(f"The column {name!r} has no value in any row. Drop it.")
    if is_instance(frame, "pandas", "DataFrame"):
        dtype = frame[name].dtype
        dtype_name = str(dtype)
    else:
        dtype = nw.from_native(frame).schema[name]
        dtype_name = type(dtype).__name__
    # polars declares its categories in the frame's dtype, and the others in the dtype of `cells`.
    categories = getattr(dtype if dtype_name == "Enum" else cells.dtype, "categories", None)
    if categories is not None:
        categories = tuple(categories)
    is_ordered = bool(getattr(cells.dtype, "ordered", False))
    is_dictionary = dtype_name.startswith("dictionary<")
    is_categorical = is_dictionary or dtype_name in ("category", "Enum", "Categorical")
    if kind is None:
        kind = default_kind(name, present_cells, is_categorical)
    if kind != "class":
        return Column(name, kind, "float64" if is_categorical else dtype_name)
    if categories is None:
        classes = sorted(present_cells.unique().tolist(), key=_numbers_before_text)
    else:  # Blank text is a gap, even if it is a declared category.
        classes = [label for label in categories if not isinstance(label, str) or label.strip()]
    if len(classes) > MOST_CLASSES:
        raise ValueError(
            f"The column {name!r} has {len(classes):,} classes, and the limit is "
            f"{MOST_CLASSES:,}. Merge the rare ones, remove any unused categories, or drop it."
        )
    return Column(name, kind, dtype_name, tuple(classes), categories, is_ordered)


def _numbers_before_text(label: Hashable) -> tuple[bool, Any]:
    """Returns a key that can sort a mix of numbers and other labels."""
    key = label_key(label)
    return isinstance(key, str), key

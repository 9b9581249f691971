"""A table's columns, with their dtypes and class labels: from frames to numbers, and back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self, get_args

import narwhals as nw
import numpy as np
from jaxtyping import Float

from .arrow_columns import arrow_types, as_arrow, stored_arrow_types
from .frames import as_pandas, is_frame, is_instance, show
from .kinds import Kind, default_kind, label_key, numbers_of, with_gaps

if TYPE_CHECKING:
    from pandas import DataFrame, Series

MOST_CLASSES = 1000
_LARGEST_INTEGER = 2.0**53
Library = Literal["pandas", "polars", "pyarrow"]


class Column(NamedTuple):
    name: Any
    kind: Kind
    dtype: str  # pandas' name, or for another library, narwhals'
    classes: tuple[Any, ...] = ()  # the labels, in the order of their codes
    categories: tuple[Any, ...] | None = None  # all those of a categorical dtype
    is_ordered: bool = False

    @property
    def limits(self) -> tuple[float, float]:
        """The least and the largest integer that its dtype holds."""
        name = self.dtype.lower().removesuffix("[pyarrow]")
        if name.lstrip("u") not in ("int8", "int16", "int32", "int64"):
            return -_LARGEST_INTEGER, _LARGEST_INTEGER
        own = np.iinfo(name)
        return max(float(own.min), -_LARGEST_INTEGER), min(float(own.max), _LARGEST_INTEGER)

    @property
    def holds_its_draws(self) -> bool:
        """False if its dtype is of integers, but it was given a continuous kind."""
        is_whole = self.dtype.lower().startswith(("int", "uint", "bool"))
        return self.kind in ("class", "integer") or not is_whole

    def encode(self, cells: Series) -> Float[np.ndarray, " rows"]:
        cells = with_gaps(cells)
        if self.kind != "class":
            return numbers_of(self.name, cells)
        index, labels = cells.factorize()
        known = {label_key(label): code for code, label in enumerate(self.classes)}
        if unseen := [label for label in labels if label_key(label) not in known]:
            raise ValueError(
                f"The column {self.name!r} holds {show(unseen)}, but the model knows only the "
                f"labels {show(self.classes)}. Make those cells missing, or give `tabular` a "
                "categorical column that declares every label."
            )
        return np.array([*(known[label_key(label)] for label in labels), np.nan])[index]

    def decode(self, values: Float[np.ndarray, " rows"]) -> np.ndarray:
        """As Python objects, with None at the gaps."""
        known = values[~np.isnan(values)]
        low, high = (0, len(self.classes) - 1) if self.kind == "class" else self.limits
        if self.kind in ("class", "integer"):
            # A draw of the largest integer may have been rounded up, as a float32.
            is_wrong = (
                (known % 1 != 0) | (known < low) | (known > max(high, float(np.float32(high))))
            )
            if is_wrong.any():
                raise ValueError(
                    f"The column {self.name!r} takes integers from {low:.0f} to {high:.0f}, but "
                    f"`x` holds {known[is_wrong][0]}. Pass draws, and not their means."
                )
            known = known.astype(np.int64).clip(max=int(high))
        else:  # The shortest decimals that give each float32, so that 39.1 comes back as it went.
            known = known.astype(str).astype(float) if known.dtype == np.float32 else known
        cells = np.full(len(values), None)
        cells[~np.isnan(values)] = np.array(self.classes, object)[known] if self.classes else known
        return cells

    def as_pandas(self, cells: np.ndarray) -> Series:
        import pandas as pd

        own = pd.Series(cells, dtype=object)
        if self.categories is not None:
            return own.astype(pd.CategoricalDtype(self.categories, self.is_ordered))
        if own.hasnans and self.dtype == "str":  # Before pandas 3, None would become text.
            return own.infer_objects()
        holds_gaps = not self.dtype.startswith(("int", "uint", "bool")) or "[" in self.dtype
        return own.astype(self.dtype) if holds_gaps or not own.hasnans else own.convert_dtypes()


@dataclass(frozen=True)
class Schema:
    columns: tuple[Column, ...]
    library: Library
    arrow_schema: str | None = None  # of the columns that have Arrow types

    @classmethod
    def of(cls, frame: Any, kinds: dict[Any, Kind]) -> Self:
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
        columns, errors = [], []
        for name, cells in table.items():
            try:
                columns.append(_column(frame, name, with_gaps(cells), kinds.get(name)))
            except (TypeError, ValueError) as error:
                errors.append(error)
        if errors:
            raise type(errors[0])("\n".join(map(str, errors)))
        library: Any = nw.from_native(frame).implementation.name.lower()
        # A categorical column that is modelled as numbers comes back as floats.
        as_floats = {str(column.name) for column in columns if column.dtype == "float64"}
        types = {k: x for k, x in _arrow_types_of(frame).items() if k not in as_floats}
        return cls(tuple(columns), library, stored_arrow_types(types) if types else None)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(str(column.name) for column in self.columns)

    def in_order(self, name: str, frame: Any) -> DataFrame:
        """A pandas frame of these columns, which are numbered from 0."""
        if is_instance(frame, "pandas", "Series"):
            frame = frame.to_frame().T.infer_objects()
        table = as_pandas(frame)
        given = list(map(str, table.columns))
        if sorted(given) != sorted(self.names):
            absent, extra = set(self.names) - set(given), set(given) - set(self.names)
            raise ValueError(
                f"`{name}` must have each of the model's columns once, but lacks "
                f"{sorted(absent)} and has {sorted(extra)} besides. Drop the others, and add any "
                "unknown column with missing cells."
            )
        return table.iloc[:, list(map(given.index, self.names))].set_axis(range(len(given)), axis=1)

    def encode(self, name: str, frame: Any) -> Any:
        """A frame of floats, with NaN at the gaps. One row, given as a Series, stays one."""
        import pandas as pd

        table = self.in_order(name, frame)
        numbers = np.stack([own.encode(table[i]) for i, own in enumerate(self.columns)], 1)
        return pd.DataFrame(numbers, table.index) if is_frame(frame) else numbers[0]

    def decode(self, x: Float[np.ndarray, "rows columns"]) -> Any:
        import pandas as pd

        types = {} if self.arrow_schema is None else arrow_types(self.arrow_schema)
        arrays, is_pandas = {}, self.library == "pandas"
        for column, values in zip(self.columns, x.T):
            cells, arrow_type = column.decode(values), types.get(str(column.name))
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


def _arrow_types_of(frame: Any) -> dict[str, Any]:
    if is_instance(frame, "pyarrow", "Table"):
        return dict(zip(frame.schema.names, frame.schema.types))
    if not is_instance(frame, "pandas", "DataFrame"):
        return {}
    types = {str(k): getattr(dtype, "pyarrow_dtype", None) for k, dtype in frame.dtypes.items()}
    return {name: arrow_type for name, arrow_type in types.items() if arrow_type is not None}


def _narwhals_dtype(column: Column) -> Any:
    if column.categories is not None:
        return nw.Enum(column.categories)
    known = ("Int", "UInt", "Float", "Boolean", "String", "Categorical")
    if column.dtype.startswith(known) and column.holds_its_draws:
        return getattr(nw, column.dtype)
    return None if column.kind == "class" else nw.Float64


def _column(frame: Any, name: Any, cells: Series, kind: Kind | None) -> Column:
    if not (known := cells.dropna()).size:
        raise ValueError(f"The column {name!r} has no value in any row. Drop it.")
    if is_instance(frame, "pandas", "DataFrame"):
        label = str(dtype := frame[name].dtype)
    else:
        label = type(dtype := nw.from_native(frame).schema[name]).__name__
    # polars declares its categories in the frame's dtype, and the others in that of the cells.
    declared = getattr(dtype if label == "Enum" else cells.dtype, "categories", None)
    categories = None if declared is None else tuple(declared)
    is_ordered = bool(getattr(cells.dtype, "ordered", False))
    is_class = label in ("category", "Enum", "Categorical") or label.startswith("dictionary<")
    if (kind := kind or default_kind(name, known, is_class)) != "class":
        return Column(name, kind, "float64" if is_class else label)
    if categories is None:
        seen = known.unique().tolist()
        classes = sorted(seen, key=lambda own: (isinstance(key := label_key(own), str), key))
    else:  # Blank text is a gap, even if it is declared.
        classes = [own for own in categories if not isinstance(own, str) or own.strip()]
    if len(classes) > MOST_CLASSES:
        raise ValueError(
            f"The column {name!r} has {len(classes):,} classes, and the limit is "
            f"{MOST_CLASSES:,}. Merge the rare ones, remove any unused categories, or drop it."
        )
    return Column(name, kind, label, tuple(classes), categories, is_ordered)

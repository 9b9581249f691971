"""Stores Arrow types as text, and builds Arrow arrays for the frames that `to_frame` returns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pyarrow import Array as ArrowArray
    from pyarrow import DataType


def stored_arrow_types(types: dict[str, DataType]) -> str:
    """Serialises the type of each column in Arrow's own format, as hexadecimal digits."""
    import pyarrow as pa

    return pa.schema(types).serialize().to_pybytes().hex()


def arrow_types(stored_schema: str) -> dict[str, DataType]:
    """Reads the type of each column back from the result of `stored_arrow_types`."""
    import pyarrow as pa

    schema = pa.ipc.read_schema(pa.py_buffer(bytes.fromhex(stored_schema)))
    return dict(zip(schema.names, schema.types))


def as_arrow(
    cells: Sequence[object], arrow_type: DataType, labels: Sequence[object] = ()
) -> ArrowArray:
    """Converts `cells` to an array of `arrow_type`.

    If the type is a dictionary, it gets all the `labels` in their order, even those in no cell.
    """
    import pyarrow as pa
    import pyarrow.compute as pc

    if pa.types.is_dictionary(arrow_type):
        values = as_arrow(cells, arrow_type.value_type)
        dictionary = as_arrow(labels, values.type) if labels else values.drop_null().unique()
        indices = pc.index_in(values, dictionary).cast(arrow_type.index_type)
        return pa.DictionaryArray.from_arrays(indices, dictionary, ordered=arrow_type.ordered)
    values = pa.array(cells)
    if not pa.types.is_decimal(arrow_type):
        return values.cast(arrow_type)
    # A draw may have more digits than any of the data, and then the decimal type is widened.
    wide_values = values.cast(pa.decimal256(76, arrow_type.scale))
    largest_magnitude = pc.max(pc.abs(wide_values)).as_py() or 0
    integer_digits = len(str(int(largest_magnitude)).lstrip("0"))
    precision = max(arrow_type.precision, integer_digits + arrow_type.scale)
    if precision == arrow_type.precision:
        return wide_values.cast(arrow_type)
    decimal_type = pa.decimal128 if precision <= 38 else pa.decimal256
    return wide_values.cast(decimal_type(precision, arrow_type.scale))

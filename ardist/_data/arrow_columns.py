"""Cells as an array of a given Arrow type, for the frames that `to_frame` makes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any


def arrow_types(stored_schema: str) -> dict[str, Any]:
    """Undoes `stored_arrow_types`."""
    import pyarrow as pa

    schema = pa.ipc.read_schema(pa.py_buffer(bytes.fromhex(stored_schema)))
    return dict(zip(schema.names, schema.types))


def stored_arrow_types(types: dict[str, Any]) -> str:
    """The type of each column, in Arrow's own format, as hexadecimal digits."""
    import pyarrow as pa

    return pa.schema(types).serialize().to_pybytes().hex()


def as_arrow(cells: Sequence[Any], arrow_type: Any, labels: Sequence[Any] = ()) -> Any:
    """A dictionary gets any `labels`, in their order, whether or not the cells hold them."""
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
    # A draw may have more digits than any of the data, and then the type is widened.
    wide = values.cast(pa.decimal256(76, arrow_type.scale))
    largest = pc.max(pc.abs(wide)).as_py() or 0
    precision = max(arrow_type.precision, len(str(int(largest)).lstrip("0")) + arrow_type.scale)
    if precision == arrow_type.precision:
        return wide.cast(arrow_type)
    return wide.cast(
        (pa.decimal128 if precision <= 38 else pa.decimal256)(precision, arrow_type.scale)
    )

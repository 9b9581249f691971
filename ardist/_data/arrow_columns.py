"""Cells as an array of a given Arrow type, for the frames that `to_frame` makes."""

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
    values = pa.array(list(cells))
    if pa.types.is_decimal(arrow_type) and pa.types.is_integer(values.type):
        values = values.cast(pa.string())  # An int64 is cast only to a decimal of 19 digits.
    return values.cast(arrow_type)

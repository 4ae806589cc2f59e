"""Reads rows from Parquet and Arrow files, with the class labels and images of Hugging Face."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any

from evograft.core.attachments import as_image_url
from evograft.core.errors import InputError
from evograft.core.text import one_line
from evograft.dataloader.limits import (
    MAX_UNPACKED_BYTES,
    Row,
    check_columns,
    check_limit,
    check_shape,
)

BATCH_ROWS = 100  # few, since Parquet stores a long text once however many rows repeat it
_INDEX = "__index_level_0__"  # as pandas names an unnamed index


def read_arrow(data: bytes, folder: Path) -> list[Row]:
    """Read the rows as JSON's values. An image becomes a `data:` URL, and a date ISO text."""
    import pyarrow

    rows: list[Row] = []
    size = 0
    try:
        schema, batches = _open_batches(data)
        check_columns(len(schema))
        if len({*schema.names}) < len(schema):
            raise InputError("Two of its columns have one name. Give each column its own.")
        features = _read_features(schema.metadata or {}, folder)
        for batch in batches:
            columns = [*map(_widen_column, batch.columns)]
            size += sum(column.nbytes for column in columns)
            check_limit(size, MAX_UNPACKED_BYTES, "bytes once unpacked")
            check_shape(len(rows) + len(batch), len(schema))
            values = (
                [_convert_value(value, features.get(name)) for value in column.to_pylist()]
                for name, column in zip(schema.names, columns, strict=True)
            )
            names = ["(index)" if name == _INDEX else name for name in schema.names]
            rows += (dict(zip(names, row, strict=True)) for row in zip(*values, strict=True))
    except InputError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(
            f"It is not a Parquet or Arrow file, or it is damaged ({one_line(str(error), 120)}). "
            "Download or save it again."
        ) from None
    return rows


def _name_class(value: Any, feature: Any) -> Any:
    """Replace a class's number by its name, if Hugging Face's `feature` is a class label."""
    if not (isinstance(feature, dict) and isinstance(names := feature.get("names"), list)):
        return value
    # An unlabelled row has the class -1.
    return value if type(value) is not int else names[value] if 0 <= value < len(names) else None


def _open_batches(data: bytes) -> tuple[Any, Iterator[Any]]:
    import pyarrow
    from pyarrow import ipc, parquet

    source = pyarrow.BufferReader(data)
    if data.startswith(b"PAR1"):
        file = parquet.ParquetFile(source)
        check_shape(file.metadata.num_rows, len(file.schema_arrow))
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        size = sum(group.total_byte_size for group in groups)
        check_limit(size, MAX_UNPACKED_BYTES, "bytes once unpacked")
        return file.schema_arrow, file.iter_batches(BATCH_ROWS, use_threads=False)
    if data.startswith(b"ARROW1"):
        file = ipc.open_file(source)
        whole = map(file.get_batch, range(file.num_record_batches))
    else:
        whole = file = ipc.open_stream(source)
    return file.schema, (
        batch.slice(at, BATCH_ROWS) for batch in whole for at in range(0, len(batch), BATCH_ROWS)
    )


def _read_features(metadata: dict[bytes, bytes], folder: Path) -> dict[str, Any]:
    """Return Hugging Face's description of the columns, from the file or from beside it."""
    unreadable = OSError, ValueError, LookupError, TypeError
    with suppress(*unreadable):
        return dict(json.loads((folder / "dataset_info.json").read_bytes())["features"])
    with suppress(*unreadable):
        return dict(json.loads(metadata[b"huggingface"])["info"]["features"])
    return {}


def _widen_column(column: Any) -> Any:
    import pyarrow

    if pyarrow.types.is_dictionary(column.type):
        return column.dictionary_decode()
    if pyarrow.types.is_float32(column.type):  # by way of text, so that 0.1 stays 0.1
        return column.cast("string").cast("float64")
    if pyarrow.types.is_timestamp(column.type):  # Python's times stop at microseconds
        return column.cast(pyarrow.timestamp("us", column.type.tz), safe=False)
    return column


def _convert_value(value: Any, feature: Any) -> Any:
    if value is None or isinstance(value, str | int):
        return _name_class(value, feature)
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    described = feature if isinstance(feature, dict) else {}
    if isinstance(value, list | tuple):
        inner = feature[0] if isinstance(feature, list) and feature else described.get("feature")
        return [_convert_value(item, inner or feature) for item in value]
    if isinstance(value, dict):
        if value.keys() == {"bytes", "path"}:
            return as_image_url(value["bytes"] or b"") or value["path"]
        inner = described.get("feature") if "_type" in described else described
        inner = inner if isinstance(inner, dict) else {}
        return {key: _convert_value(item, inner.get(key)) for key, item in value.items()}
    if isinstance(value, bytes):  # some writers store text as bytes
        return as_image_url(value) or value.decode(errors="replace")
    return f"{value:f}" if isinstance(value, Decimal) else str(value).removesuffix(" 00:00:00")

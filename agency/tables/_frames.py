"""Reading the rows of a frame or a list of dicts, and adding columns to a frame."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from types import GenericAlias
from typing import Any

from agency._util.frames import frame_rows, is_of, with_index_as_columns
from agency.tables._cells import Column, TableRow, as_cell, as_text, prompt_values, with_nanoseconds
from agency.tables._headers import NeededColumns, column_names
from agency.tables._parquet import arrow_column

_PANDAS_TYPES = {str: "string", int: "Int64", float: "Float64", bool: "boolean"}


def read_dicts(rows: Iterable[Any]) -> Iterator[TableRow]:
    for number, row in enumerate(rows, start=1):
        if not isinstance(row, Mapping):
            raise TypeError(f"Each row must be a dict, but row {number} is a {type(row).__name__}.")
        names = column_names(list(map(_name, row)), NeededColumns(frozenset()), f"Row {number}")
        cells = dict(zip(names, map(as_cell, row.values()), strict=True))
        yield TableRow(f"Row {number}", number, prompt_values(cells), cells)


def read_frame(frame: Any, needed: NeededColumns, columns: dict[str, Column]) -> Iterator[TableRow]:
    """Yield the rows of a pandas or a Polars frame, and put its columns into `columns`."""
    is_polars = is_of(frame, "DataFrame", "polars")
    if not is_polars:
        frame = with_index_as_columns(frame.rename_axis(index=list(_index_names(frame))))
    names = column_names(list(map(_name, frame.columns)), needed, "The frame")
    if is_polars:
        frame = frame.rename(dict(zip(frame.columns, names, strict=True)))
    else:
        frame = frame.set_axis(names, axis="columns").reset_index(drop=True)
    columns.update({name: _column(name, frame[name]) for name in names})
    types = {name: str(frame[name].dtype) for name in names}
    bits = {name: _float_bits(types[name]) for name in names}
    # Polars leaves the nanoseconds out of its rows.
    fine = [name for name in names if re.match(r"(Datetime|Duration)\(time_unit='ns'|Time$", types[name])]
    stored = {name: frame[name].to_physical() for name in fine}
    for place, row in enumerate(frame_rows(frame)):
        cells = {name: as_cell(value, bits[name]) for name, value in row.items()}
        cells |= {name: with_nanoseconds(cells[name], stored[name][place]) for name in fine}
        yield TableRow(f"Row {place + 1}", place + 1, prompt_values(cells), cells)


def with_columns(frame: Any, columns: Sequence[Column], rows: Iterable[Mapping[str, Any]]) -> Any:
    """Return a new frame with these columns after its own. `rows` has one dict for each of its rows."""
    rows = list(rows)
    values = {column.name: [row.get(column.name) for row in rows] for column in columns}
    if is_of(frame, "DataFrame", "polars"):
        return frame.with_columns(_polars_series(column, values[column.name]) for column in columns)
    result = frame.copy()
    for column in columns:
        result[column.name] = _pandas_series(column, values[column.name], frame.index)
    return result


def _name(label: object) -> str:
    """Return a column's label as a text. The label of a column under a group is a tuple."""
    parts = label if isinstance(label, tuple) else [label]
    return " ".join(filter(None, (as_text(as_cell(part)) for part in parts)))


def _index_names(frame: Any) -> Iterator[Any]:
    """Yield the names of a pandas index, adding "(index)" if a different column has the same name."""
    for level, name in enumerate(frame.index.names):
        is_taken = name is not None and name in frame.columns
        is_other = (
            is_taken
            and frame[name].to_numpy().tolist() != frame.index.get_level_values(level).to_numpy().tolist()
        )
        yield f"{name} (index)" if is_other else name


def _float_bits(dtype: str) -> int:
    if re.search(r"[Ff]loat64|double", dtype):
        return 64
    if re.search(r"[Ff]loat32|\bfloat[\[>]", dtype):
        return 32
    return 16 if re.search(r"[Ff]loat16|halffloat", dtype) else 64


def _column(name: str, series: Any) -> Column:
    """Return a column with its Arrow type, if it has one. A frame can be read without Arrow."""
    if str(series.dtype).lower() != "object":
        with suppress(ImportError, ValueError, TypeError, NotImplementedError):
            import pyarrow

            empty = series.head(0)
            if is_of(series, "Series", "polars"):  # Only a frame's field tells an Enum from a Categorical.
                return arrow_column(empty.to_frame().to_arrow().field(0), empty.to_arrow())
            array = pyarrow.array(empty)
            return arrow_column(pyarrow.field(name, array.type), array)
    return Column(name)


def _pandas_series(column: Column, values: list[Any], index: Any) -> Any:
    import pandas

    if column.type in _PANDAS_TYPES:
        with suppress(TypeError, ValueError, OverflowError):
            return pandas.Series(values, index, dtype=_PANDAS_TYPES[column.type])
    return pandas.Series(values, index, dtype=object)


def _polars_series(column: Column, values: list[Any]) -> Any:
    """Return the values in one type. If no type holds them all unchanged, they become texts."""
    import polars

    with suppress(TypeError, ValueError, OverflowError, RuntimeError, polars.exceptions.PolarsError):
        dtype: Any = column.type if isinstance(column.type, type | GenericAlias) else None
        series = polars.Series(column.name, values, dtype, strict=False)
        if series.dtype != polars.Object and series.to_list() == values:
            return series
    texts = [None if value is None else as_text(value) for value in values]
    return polars.Series(column.name, texts, polars.String)

"""Reading and writing Parquet files, a batch of rows at a time."""

import itertools
import json
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any, get_args

from agency._storage.files import overwrite_in_pieces
from agency._util.checks import import_extra
from agency._util.text import fix_surrogates
from agency.tables._cells import (
    ArrowText,
    Column,
    TableRow,
    as_cell,
    as_text,
    prompt_values,
    with_nanoseconds,
)
from agency.tables._headers import NeededColumns, column_names

_ROWS_AT_ONCE = 1000
_BYTES_AT_ONCE = 2**20
_ROW_GROUP_BYTES = 2**23
_DOES_NOT_FIT = (ValueError, TypeError, OverflowError, NotImplementedError)  # Arrow's errors are also these.
_ARROW_TYPES = {str: "string", int: "int64", float: "double", bool: "bool", date: "date32"}


def check_parquet() -> None:
    """Raise if no Parquet file can be read or written here. A job calls this before it pays for answers."""
    import_extra("pyarrow.parquet", extra="tables", feature="A Parquet file")


def read_parquet(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the rows of a file, each with every column."""
    return _cells(path, NeededColumns(frozenset()), {})


def read_parquet_input(path: Path, needed: NeededColumns, columns: dict[str, Column]) -> Iterator[TableRow]:
    """Yield the rows of a file, and put its columns into `columns`."""
    for number, cells in enumerate(_cells(path, needed, columns), start=1):
        yield TableRow(f"{path}, row {number}", number, prompt_values(cells), cells)


def write_parquet(path: Path, columns: Sequence[Column], rows: Iterable[Mapping[str, Any]]) -> None:
    """Replace a file, whole or not at all. A column whose values fit no one type is written as text."""
    check_parquet()
    import pyarrow as pa
    import pyarrow.parquet as pq

    with _spooled(columns, rows) as batches, tempfile.TemporaryFile() as draft:
        fields = [_field(column, partial(batches, place)) for place, column in enumerate(columns)]
        metadata = next((column.table_metadata for column in columns if column.table_metadata), None)
        schema = pa.schema(fields, metadata)
        with pq.ParquetWriter(draft, schema) as writer:
            group, size = [], 0
            for values in zip(*map(batches, range(len(columns))), strict=True):
                arrays = map(_array, values, schema.types, (column.categories for column in columns))
                group.append(pa.record_batch(list(arrays), schema=schema))
                if (size := size + group[-1].nbytes) >= _ROW_GROUP_BYTES:
                    writer.write_table(pa.Table.from_batches(group))
                    group, size = [], 0
            if group:
                writer.write_table(pa.Table.from_batches(group))
        draft.seek(0)
        overwrite_in_pieces(path, iter(partial(draft.read, _BYTES_AT_ONCE), b""))


def arrow_column(field: Any, sample: Any) -> Column:
    """Return the column of an Arrow field. `sample` is any part of its values."""
    is_ordered = getattr(field.type, "ordered", False) and hasattr(sample, "dictionary")
    return Column(field.name, field, tuple(sample.dictionary.to_pylist()) if is_ordered else ())


def _cells(path: Path, needed: NeededColumns, columns: dict[str, Column]) -> Iterator[dict[str, Any]]:
    check_parquet()
    import pyarrow as pa
    import pyarrow.parquet as pq

    # Without a buffer's size, Arrow reads a whole row group at once, which may be the whole file.
    # In nanoseconds, Spark's timestamps would overflow unnoticed, and turn the year 9999 into 1816.
    options = {"buffer_size": 2**16, "pre_buffer": False, "coerce_int96_timestamp_unit": "us"}
    try:
        with path.open("rb") as source, pq.ParquetFile(source, **options) as file:
            schema = file.schema_arrow
            names = column_names(schema.names, needed, path)
            for number, batch in enumerate(file.iter_batches(_ROWS_AT_ONCE, use_threads=False)):
                if number == 0:
                    for name, field, array in zip(names, schema, batch.columns, strict=True):
                        column = arrow_column(field.with_name(name), array)
                        columns[name] = replace(column, table_metadata=schema.metadata)
                for row in zip(*map(_values, batch.columns, schema), strict=True):
                    yield dict(zip(names, row, strict=True))
    except (pa.ArrowException, OSError, OverflowError, ImportError) as error:
        raise ValueError(f"Cannot read {path} as Parquet: {error}") from None


def _values(array: Any, field: Any) -> list[Any]:
    import pyarrow as pa

    # A period of pandas, such as a month, is stored as a count. Its unit is in the type, or in the metadata.
    if unit := getattr(field.type, "freq", None) or _period_unit(field.metadata or {}):
        import pandas

        period = partial(pandas.Period, freq=unit)
        return [
            None if count is None else ArrowText(period(ordinal=count)).with_stored(count)
            for count in array.to_pylist()
        ]
    if getattr(kind := array.type, "unit", None) == "ns":
        stored = array.view(pa.int64()).to_pylist()
        if pa.types.is_timestamp(kind):
            coarse = pa.timestamp("us", kind.tz)
        else:
            coarse = pa.duration("us") if pa.types.is_duration(kind) else pa.time64("us")
        microseconds = pa.array([count and count // 1000 for count in stored], pa.int64())
        return list(map(with_nanoseconds, microseconds.view(coarse).to_pylist(), stored))
    try:
        values = array.to_pylist(maps_as_pydicts="strict")
    except KeyError:  # A map has a key twice, so it stays a list of pairs.
        values = array.to_pylist()
    bits = max((leaf.bit_width for leaf in _leaves(kind) if pa.types.is_floating(leaf)), default=64)
    return [as_cell(value, bits) for value in values]


def _period_unit(metadata: Mapping[bytes, bytes]) -> str | None:
    is_period = metadata.get(b"ARROW:extension:name") == b"pandas.period"
    return json.loads(metadata[b"ARROW:extension:metadata"])["freq"] if is_period else None


def _leaves(kind: Any) -> Iterator[Any]:
    if kind.num_fields == 0:
        yield kind
    for place in range(kind.num_fields):
        yield from _leaves(kind.field(place).type)


@contextmanager
def _spooled(
    columns: Sequence[Column], rows: Iterable[Mapping[str, Any]]
) -> Iterator[Callable[[int], Iterator[list[Any]]]]:
    """Keep the rows on disk, since a file's types must be known before its first row is written.

    Yield a function from a column's place to that column's values, in batches.
    """
    starts: list[list[int]] = [[] for _ in columns]
    with tempfile.TemporaryFile() as spool:
        remaining = iter(rows)
        while batch := list(itertools.islice(remaining, _ROWS_AT_ONCE)):
            for place, column in enumerate(columns):
                starts[place].append(spool.tell())
                pickle.dump([row.get(column.name) for row in batch], spool)

        def batches(place: int) -> Iterator[list[Any]]:
            for start in starts[place]:
                spool.seek(start)
                yield pickle.load(spool)

        yield batches


def _field(column: Column, batches: Callable[[], Iterator[list[Any]]]) -> Any:
    """Return a field whose type holds every value of the column unchanged, or else a field of texts."""
    import pyarrow as pa

    name = fix_surrogates(column.name)
    with suppress(*_DOES_NOT_FIT):
        if isinstance(column.type, pa.Field):
            nulls = sum(_array(values, column.type.type).null_count for values in batches())
            return column.type.with_name(name).with_nullable(column.type.nullable or nulls > 0)
        if column.type is not None:
            field = pa.field(name, _arrow_type(column.type))
        else:
            schemas = [pa.schema({name: pa.array(values).type}) for values in batches()]
            no_values = pa.schema({name: pa.null()})
            [field] = pa.unify_schemas([no_values, *schemas], promote_options="permissive")
        can_be_stored = not any(map(pa.types.is_struct, _leaves(field.type)))  # Not a struct with no field.
        if can_be_stored and all(_is_kept(values, field.type) for values in batches()):
            return field
    return pa.field(name, pa.string())


def _arrow_type(kind: Any) -> Any:
    import pyarrow as pa

    if items := get_args(kind):
        return pa.list_(_arrow_type(*items))
    return pa.type_for_alias(_ARROW_TYPES[kind])


def _is_kept(values: list[Any], kind: Any) -> bool:
    """Whether values keep their meaning in a type. Arrow would turn 1.5 into 1, or drop a date's time."""
    stored = _array(values, kind).to_pylist()
    return all(_is_same(value, kept) for value, kept in zip(values, stored, strict=True))


def _is_same(value: Any, kept: Any) -> bool:
    if isinstance(value, Mapping) and isinstance(kept, dict):  # A struct has the fields of all the rows.
        return value.keys() <= kept.keys() and all(_is_same(value.get(name), kept[name]) for name in kept)
    if isinstance(value, list | tuple) and isinstance(kept, list):
        return all(map(_is_same, value, kept))
    both_nan = value != value and kept != kept
    return both_nan or (value == kept and isinstance(value, bool) == isinstance(kept, bool))


def _array(values: list[Any], kind: Any, categories: Sequence[Any] = ()) -> Any:
    import pyarrow as pa

    if kind == pa.string():
        return pa.array([None if value is None else fix_surrogates(as_text(value)) for value in values], kind)
    if pa.types.is_dictionary(kind):  # Arrow would order the categories by their first rows.
        distinct = [value for value in dict.fromkeys([*categories, *values]) if value is not None]
        places = {value: place for place, value in enumerate(distinct)}
        indices = pa.array(map(places.get, values), kind.index_type)
        return pa.DictionaryArray.from_arrays(
            indices, _array(distinct, kind.value_type), ordered=kind.ordered
        )
    return pa.array([value.stored if isinstance(value, ArrowText) else value for value in values], kind)

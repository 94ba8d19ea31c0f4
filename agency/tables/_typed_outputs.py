"""Workbooks and Parquet files as outputs. No row can be added to them, so a job keeps a journal too."""

from collections.abc import Iterable, Iterator

from agency.tables._answers import Record
from agency.tables._output import Cells, Output
from agency.tables._parquet import check_parquet, read_parquet, write_parquet
from agency.tables._workbooks import check_workbook, read_workbook, write_workbook


class WorkbookOutput(Output):
    def check(self, rows: int) -> None:
        check_workbook(rows, len(self.columns.own) + len(self.columns.names))

    def read(self) -> Iterator[Record]:
        return self._records(read_workbook(self.path))

    def rewrite(self, rows: Iterable[tuple[Cells, Record]]) -> None:
        whole_rows = ({**cells, **self.columns.cells(record)} for cells, record in rows)
        write_workbook(self.path, [*self.columns.own, *self.columns.ours()], whole_rows)


class ParquetOutput(Output):
    def check(self, rows: int) -> None:
        check_parquet()

    def read(self) -> Iterator[Record]:
        return self._records(read_parquet(self.path))

    def rewrite(self, rows: Iterable[tuple[Cells, Record]]) -> None:
        whole_rows = ({**cells, **self.columns.cells(record)} for cells, record in rows)
        write_parquet(self.path, [*self.columns.own, *self.columns.ours()], whole_rows)

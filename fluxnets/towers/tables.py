"""CSV and Parquet files as columns of numbers or text."""

import csv
import io
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from fluxnets.errors import UserError
from fluxnets.towers import columns

PARQUET, TEXT = (".parquet", ".pq"), (".csv", ".tsv", ".txt")
_HEAD_BYTES = 2**18  # the header must lie within these
_EMPTY = ["", "NA", "N/A", "#N/A", "NAN", "NULL", "NONE", "-"]
_TWO_MARKS = "may hold a decimal mark or a thousands separator. Save the table with decimal points only."
_MISSING_CODES = np.array([-9999, -99999, -9999.9, -6999], np.float32)


@dataclass(frozen=True)
class Table:
    """A file whose header has been found. `headings` maps each column's key to its spelling in the file."""

    path: Path
    headings: dict[str, str]
    cells: tuple[str, ...]  # the whole header line
    delimiter: str = ""
    lines_above: int = 0

    def read(self, keys: Collection[str]) -> "Rows":
        """The given columns, without the rows in which all of them are empty."""
        with _reading(self.path):
            if self.delimiter:
                data = self._read_text(keys)
            else:
                data = pyarrow.parquet.ParquetFile(self.path).read([self.headings[key] for key in keys])
            data = data.rename_columns(list(keys))
            used = np.zeros(len(data), bool)
            for column in data.columns:
                used |= column.is_valid().to_numpy()
        return Rows(self, data, np.arange(len(data))).take(np.flatnonzero(used))

    def _read_text(self, keys: Collection[str]) -> pa.Table:
        names = [str(position) for position in range(len(self.cells))]
        wanted = [names[self.cells.index(self.headings[key])] for key in keys]
        return pyarrow.csv.read_csv(
            self.path,
            pyarrow.csv.ReadOptions(skip_rows=self.lines_above + 1, column_names=names),
            pyarrow.csv.ParseOptions(
                delimiter=self.delimiter,
                newlines_in_values=not columns.first_of(columns.STAMPS, self.headings),  # a site table's remarks
                invalid_row_handler=lambda row: "error" if row.text.strip(f"{self.delimiter} \t\x1a") else "skip",
            ),
            pyarrow.csv.ConvertOptions(
                include_columns=wanted,
                column_types=dict.fromkeys(wanted, pa.string()),
                null_values=["", "NA"],
                strings_can_be_null=True,
            ),
        )


def open_table(path: Path) -> Table | None:
    """The table in a file, or None if no line names a site or time column."""
    with _reading(path):
        if path.suffix.lower() in PARQUET:
            return _table(path, pyarrow.parquet.read_schema(path).names)
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES).decode("utf-8-sig", "replace")
    if not head.strip():
        raise UserError(f"{path.name} is empty. Download or save it again.")
    found = []
    for number, line in zip(range(100), io.StringIO(head, newline=None), strict=False):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter), [])
            if len(cells) > 1 and _is_header(cells):
                found.append((sum(map(bool, cells)), -number, delimiter, cells))
    if not found:
        return None
    _, number, delimiter, cells = max(found)  # a title such as 'Site,DE-Tha' is narrower than the header
    return _table(path, cells, delimiter, -number)


def _is_header(cells: list[str]) -> bool:
    return not {*columns.SITE, *columns.STAMPS}.isdisjoint(columns.key(cell) for cell in cells)


def _table(path: Path, cells: list[str], delimiter: str = "", lines_above: int = 0) -> Table | None:
    keys = [columns.key(cell) for cell in cells]
    for key, count in Counter(keys).items():
        if key and count > 1:
            raise UserError(f"{path.name} has {count} columns named {key}. Rename or remove all but one.")
    headings = {key: cell for key, cell in zip(keys, cells, strict=True) if key}
    return Table(path, headings, tuple(cells), delimiter, lines_above) if _is_header(cells) else None


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException, UnicodeError) as error:
        cause = " ".join(str(error).split())[:160]
        fix = "Save it as UTF-8." if "UTF" in cause.upper() else "Check that it is complete and holds a single table."
        raise UserError(f"{path.name} cannot be read ({cause}). {fix}") from error


@dataclass(frozen=True)
class Rows:
    """Rows of a table, with their positions in it for messages."""

    table: Table
    data: pa.Table
    positions: np.ndarray

    def __len__(self) -> int:
        return len(self.positions)

    def take(self, rows: np.ndarray) -> "Rows":
        """The rows at the given ascending positions."""
        return self if len(rows) == len(self) else Rows(self.table, self.data.take(rows), self.positions[rows])

    def fault(self, key: str, row: int, complaint: str) -> UserError:
        """An error that names the file, the row, the column and the cell."""
        cell = self.data[key][int(row)].as_py()
        where = f"{self.table.path.name}, data row {self.positions[row] + 1}"
        return UserError(f"{where}: {self.table.headings[key].strip()} '{'' if cell is None else cell}' {complaint}")

    def text(self, key: str) -> pd.Series:
        """A column as stripped text, empty where it holds nothing."""
        with _reading(self.table.path):
            return pc.utf8_trim_whitespace(self.data[key].cast(pa.string())).fill_null("").to_pandas()

    def numbers(self, key: str) -> np.ndarray:
        """A column as float64, NaN where it is empty, infinite or holds a missing code."""
        try:
            if pa.types.is_temporal(self.data[key].type):
                raise self.fault(key, 0, "is not a number. Correct or remove the column.")
            values = self.data[key].cast(pa.float64(), safe=False).to_numpy()
        except pa.ArrowException:
            values = self._typed_numbers(key)
        else:
            if self.table.delimiter == ";" and self._has_decimal_commas and (row := self._first(key, r"\.")) >= 0:
                raise self.fault(key, row, _TWO_MARKS)
        return np.where(np.isinf(values) | np.isin(values.astype(np.float32), _MISSING_CODES), np.nan, values)

    def _typed_numbers(self, key: str) -> np.ndarray:
        text = self.text(key).str.replace("−", "-")
        text = text.mask(text.str.upper().isin(_EMPTY), "")
        commas = text.str.contains(",", regex=False).to_numpy()
        values = pd.to_numeric(text.str.replace(",", "."), errors="coerce").to_numpy(np.float64, na_value=np.nan)
        if (bad := np.isnan(values) & (text != "").to_numpy()).any():
            raise self.fault(key, bad.argmax(), "is not a number. Write a plain number, or -9999 if it is missing.")
        grouped = self.table.delimiter != ";" and text[commas].str.fullmatch(r"-?[1-9]\d{0,2},\d{3}").all()
        if commas.any() and (grouped or text.str.contains(".", regex=False).any()):
            raise self.fault(key, commas.argmax(), _TWO_MARKS)
        return values

    @cached_property
    def _has_decimal_commas(self) -> bool:
        return any(self._first(key, r"^-?\d+,\d+$") >= 0 for key in self.data.column_names)

    def _first(self, key: str, pattern: str) -> int:
        """The first row whose text matches, or -1."""
        return pc.index(pc.match_substring_regex(self.data[key], pattern), True).as_py()

"""CSV and Parquet files as columns of numbers or text."""

import csv
import io
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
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
from fluxnets.towers.files import File

PARQUET, TEXT = (".parquet", ".pq"), (".csv", ".tsv", ".txt", ".dat")
_BLOCK_BYTES = 2**22
_MOST_BYTES = 1e9  # of the columns that are read; those of a table of 372 MB take a quarter of this
_HEAD_BYTES = 2**18  # the header must lie within these
_EMPTY = ["", "NA", "N/A", "#N/A", "NAN", "NULL", "NONE", "-"]
_TWO_MARKS = "may hold a decimal mark or a thousands separator. Save the table with decimal points only."
_NUMERIC = re.compile(r"(?!1$)[-+.,:/\d TeE]*\d[-+.,:/\d TeEZ]*")  # a number or a stamp; 1 is also a unit
_MISSING_CODES = (-9999, -99999, -9999.9, -6999)


@dataclass(frozen=True)
class Table:
    """A file whose header has been found. `headings` maps each column's key to its spelling in the file."""

    file: File
    keys: tuple[str, ...]  # of the whole header line
    headings: dict[str, str]
    delimiter: str = ""
    lines_above: int = 0  # above the first row of data
    title: str = ""  # the lines above the header
    units: dict[str, str] = field(default_factory=dict)

    @property
    def path(self) -> Path:
        return self.file.path

    def read(self, keys: Collection[str]) -> "Rows":
        """The given columns, without the rows in which all of them are empty."""
        for key in keys:
            if (count := self.keys.count(key)) != 1:
                raise UserError(f"{self.file.label} has {count} columns named {key}. It needs exactly one.")
        with _reading(self.file):
            if self.delimiter:
                data = self._read_text(keys)
            else:
                data = pyarrow.parquet.ParquetFile(self.file.path).read([self.headings[key] for key in keys])
            data = data.rename_columns(list(keys))
            used = np.zeros(len(data), bool)
            for column in data.columns:
                if not used.all():
                    used |= column.is_valid().to_numpy()
        return Rows(self, data, np.arange(len(data))).take(np.flatnonzero(used))

    def _read_text(self, keys: Collection[str]) -> pa.Table:
        names = [str(position) for position in range(len(self.keys))]
        wanted = [names[self.keys.index(key)] for key in keys]
        parsing = pyarrow.csv.ParseOptions(
            delimiter=self.delimiter,
            invalid_row_handler=lambda row: "error" if row.text.strip(f"{self.delimiter} \t\x1a") else "skip",
        )
        converting = pyarrow.csv.ConvertOptions(
            include_columns=wanted,
            column_types=dict.fromkeys(wanted, pa.string()),
            null_values=["", "NA"],
            strings_can_be_null=True,
        )
        parts: list[pa.Table] = []
        size = 0
        for block in _blocks(self.file):
            skipped = 0 if parts else self.lines_above
            options = pyarrow.csv.ReadOptions(
                use_threads=False, block_size=len(block) + 1, skip_rows=skipped, column_names=names
            )
            parts.append(pyarrow.csv.read_csv(pa.BufferReader(block), options, parsing, converting))
            if b'"' in block:
                self._check_quotes(block, skipped, len(parts[-1]))
            if (size := size + parts[-1].nbytes) > _MOST_BYTES:
                raise UserError(f"{self.file.label} has over {_MOST_BYTES / 1e9:g} GB to read. Split it by site.")
        return pa.concat_tables(parts)

    def _check_quotes(self, block: bytes, skipped: int, rows: int) -> None:
        """A cell may span lines, but a stray quotation mark must not make one cell of the rows below it."""
        lines = block.splitlines()[skipped:]
        if len(lines) - lines.count(b"") == rows:
            return
        text, ends = b"\n".join(lines).decode(), re.escape(self.delimiter) + r"\n"
        for found in re.finditer(rf'"(?<![^{ends}]")((?:[^"]+|"")*+)(" *(?![^{ends}]))?', text):
            cell, closed = found.groups()
            is_ditto = cell.startswith((self.delimiter, "\n")) and cell.count(self.delimiter) >= len(self.keys) - 1
            if "\n" in cell and (is_ditto or not closed):
                line = text[text.rfind("\n", 0, found.start()) + 1 :].partition("\n")[0]
                raise UserError(f"{self.file.label} has a stray quotation mark in the row '{line[:60]}'. Remove it.")


def _blocks(file: File) -> Iterator[bytes]:
    """The file in blocks of whole lines, so that the columns that are not wanted never pile up in memory."""
    with file.open() as stream:
        block = stream.read(_BLOCK_BYTES)
        while following := stream.read(_BLOCK_BYTES):
            cut = block.rfind(b"\n") + 1 or block.rfind(b"\r") + 1
            if not cut:
                raise UserError(f"{file.label} has a line of several megabytes. Check that it is a table.")
            yield _text(block[:cut]).encode()
            block = block[cut:] + following
        yield _text(block).encode() + b"\n"


def _text(raw: bytes) -> str:
    """Numbers, stamps and codes are ASCII in every encoding. Where other text is kept, U+FFFD in it is reported."""
    return raw.decode("utf-8-sig", "replace")


def open_table(file: File | Path, marks: Collection[str] = ()) -> Table | None:
    """The table in a file, or None if no line names a site, a time or any of the columns in `marks`."""
    file = File(file, file.name) if isinstance(file, Path) else file
    marks = {*columns.SITE, *columns.STAMPS, "DOY", *marks}
    with _reading(file):
        if file.name.lower().endswith(PARQUET):
            return Table(file, *_named(pyarrow.parquet.read_schema(file.path).names))
        with file.open() as stream:
            head = _text(stream.read(_HEAD_BYTES))
    if not head.strip():
        raise UserError(f"{file.label} is empty. Download or save it again.")
    lines = [line[: csv.field_size_limit()] for line in io.StringIO(head, newline=None).readlines()[:100]]
    found = []
    for number, line in enumerate(lines):
        for delimiter in ",;\t| " if re.search(r"[^\W\deE]", line) else "":
            cells = next(csv.reader([line], delimiter=delimiter))
            is_prose = delimiter == " " and not re.fullmatch(r"(?i)year doy [\w ]+\n", line)
            if len(cells) > 1 and not is_prose and not marks.isdisjoint(map(columns.key, cells)):
                found.append(
                    (not any(map(_NUMERIC.fullmatch, cells)), sum(map(bool, cells)), -number, delimiter, cells)
                )
    if not found:
        return None
    *_, number, delimiter, cells = max(found)  # a title such as 'Site,DE-Tha' holds values, or is narrower
    keys, headings = _named(cells)
    below = _rows_of_words(lines[1 - number :], delimiter, keys)
    worded = next((row for row in below if any(row)), [])
    units = {key: unit for key, unit in zip(keys, worded, strict=False) if unit.upper().strip("[]-") not in _EMPTY}
    return Table(file, keys, headings, delimiter, 1 - number + len(below), "".join(lines[:-number]), units)


def _named(cells: list[str]) -> tuple[tuple[str, ...], dict[str, str]]:
    keys = tuple(map(columns.key, cells))
    return keys, {key: cell for key, cell in zip(keys, cells, strict=True) if key}


def _rows_of_words(lines: list[str], delimiter: str, keys: tuple[str, ...]) -> list[list[str]]:
    """The rows between a header and its data: units, and in a logger's file also the kind of average."""
    rows = []
    for line in lines:
        cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter), [])]
        names_site = any(cell.strip("-") for key, cell in zip(keys, cells, strict=False) if key in columns.SITE)
        is_dated = any(
            re.search(r"\d\d", cell) for key, cell in zip(keys, cells, strict=False) if key in columns.STAMPS
        )
        if names_site or is_dated or any(map(_NUMERIC.fullmatch, cells)):
            break
        rows.append(cells)
    return rows


@contextmanager
def _reading(file: File) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        cause = " ".join(str(error).split())[:160]
        raise UserError(
            f"{file.label} cannot be read ({cause}). Check that it is complete and holds a single table."
        ) from error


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
        where = f"{self.table.file.label}, data row {self.positions[row] + 1}"
        return UserError(f"{where}: {self.table.headings[key].strip()} '{'' if cell is None else cell}' {complaint}")

    def text(self, key: str) -> pd.Series:
        """A column as stripped text, empty where it holds nothing."""
        with _reading(self.table.file):
            return pc.utf8_trim_whitespace(self.data[key].cast(pa.string())).fill_null("").to_pandas()

    def numbers(self, key: str, missing: Sequence[float] = ()) -> np.ndarray:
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
        with np.errstate(over="ignore"):  # what float32 cannot hold counts as infinite
            codes, stored = np.array([*_MISSING_CODES, *missing], np.float32), values.astype(np.float32)
        return np.where(np.isinf(stored) | np.isin(stored, codes), np.nan, values)

    def _typed_numbers(self, key: str) -> np.ndarray:
        text = self.text(key).str.replace("−", "-")
        text = text.mask(text.str.upper().isin(_EMPTY), "")
        commas = text.str.contains(",", regex=False).to_numpy()
        values = pd.to_numeric(text.str.replace(",", "."), errors="coerce").to_numpy(np.float64, na_value=np.nan)
        if (bad := np.isnan(values) & (text != "").to_numpy()).any():
            raise self.fault(key, bad.argmax(), "is not a number. Write a plain number, or -9999 if it is missing.")
        grouped = self.table.delimiter != ";" and text[commas].str.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}").all()
        if commas.any() and (grouped or text.str.contains(".", regex=False).any()):
            raise self.fault(key, commas.argmax(), _TWO_MARKS)
        return values

    @cached_property
    def _has_decimal_commas(self) -> bool:
        return any(self._first(key, r"^\s*[-+−]?\d+,\d+([eE][-+]?\d+)?\s*$") >= 0 for key in self.data.column_names)

    def _first(self, key: str, pattern: str) -> int:
        """The first row whose text matches, or -1."""
        return pc.index(pc.match_substring_regex(self.data[key], pattern), True).as_py()

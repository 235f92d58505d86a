"""The files under the given paths: loose, inside zips, or sheets of workbooks."""

import csv
import datetime
import gzip
import hashlib
import os
import re
import shutil
import tempfile
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import IO, Any

from isal import isal_zlib

from fluxnets.errors import UserError

_LARGEST_MEMBER = 4e9  # bytes; ten times the largest tower table known
_DEEPEST = 3  # the ICOS portal delivers a zip of zips
_HIDDEN = (".", "~$", "__MACOSX")


@dataclass(frozen=True)
class File:
    """A file on disk, or the `member` of the zip at `path`."""

    path: Path
    name: str
    member: str = ""
    #: The zip or workbook that it came in.
    parent: "File | None" = None

    @property
    def label(self) -> str:
        return f"{self.name} in {self.parent.label}" if self.parent else self.name

    @property
    def outermost(self) -> Path:
        """The file on disk that it came in."""
        return self.parent.outermost if self.parent else self.path

    @property
    def is_sheet(self) -> bool:
        return self.name.startswith("sheet '")

    @property
    def names(self) -> list[str]:
        """Its own name, then the names of what holds it: any of them may tell the site."""
        folder = PurePosixPath(self.member).parent.name
        return [self.name, folder, *self.parent.names] if self.parent else [self.name, self.path.absolute().parent.name]

    @contextmanager
    def open(self) -> Iterator[IO[bytes] | gzip.GzipFile]:
        if self.member:
            with zipfile.ZipFile(self.path) as archive, archive.open(self.member) as stream:
                if archive.getinfo(self.member).compress_type == zipfile.ZIP_DEFLATED:
                    # zlib would take a third of an ingest, and zipfile has no public way to choose another inflater.
                    stream._decompressor = isal_zlib.decompressobj(-15)  # type: ignore[attr-defined]
                yield stream
        else:
            with gzip.open(self.path) if self.name.lower().endswith(".gz") else self.path.open("rb") as stream:
                yield stream

    @cached_property
    def digest(self) -> str:
        if self.member:  # the zip's own checksum costs no decompression
            with zipfile.ZipFile(self.path) as archive:
                entry = archive.getinfo(self.member)
            return f"{entry.CRC}-{entry.file_size}"
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def on_disk(self, scratch: Path) -> "File":
        """For readers that need a path: a member is unpacked under `scratch`."""
        if not self.member:
            return self
        path = Path(tempfile.mkdtemp(dir=scratch), self.name)
        with self.open() as stream, path.open("wb") as copy:
            shutil.copyfileobj(stream, copy)
        return File(path, self.name, parent=self.parent)


def find(paths: Sequence[Path]) -> list[File]:
    """The given files and those under the given folders, each once."""
    files: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            raise UserError(f"{path} does not exist. Check the path.")
        for file in sorted(_walk(path)) if path.is_dir() else [path]:
            files.setdefault(file.resolve(), file)
    return [File(path, path.name) for path in files.values()]


def _walk(folder: Path) -> Iterator[Path]:
    """Every file under a folder, but for hidden ones and the insides of Zarr stores."""
    for parent, folders, files in os.walk(folder, followlinks=True):
        if {".zgroup", "zarr.json"}.isdisjoint(files):
            folders[:] = [name for name in folders if not name.startswith(_HIDDEN)]
            yield from (Path(parent, name) for name in files if not name.startswith(_HIDDEN))
        else:
            folders.clear()


def contents(file: File, scratch: Path) -> list[File] | None:
    """The members of a zip, or the sheets of a workbook; None for any other file."""
    if not re.search(r"\.(zip|xls[xm])$", file.name, re.IGNORECASE):
        if file.member or re.search(r"\.(docx|pptx|od[st])$", file.name, re.IGNORECASE):
            return None
        with file.open() as stream:
            if stream.read(4) != b"PK\x03\x04":  # downloads get saved under any name
                return None
    if file.label.count(".zip in ") >= _DEEPEST:
        raise UserError(f"{file.label} lies in too many zips. Unpack the outer ones.")
    path = file.on_disk(scratch).path
    try:
        with zipfile.ZipFile(path) as archive:
            entries = [entry for entry in archive.infolist() if not entry.is_dir()]
    except zipfile.BadZipFile as error:
        raise UserError(f"{file.label} is empty, cut short or no zip or workbook at all. Download it again.") from error
    for entry in entries:
        if entry.file_size > _LARGEST_MEMBER:
            raise UserError(f"{file.label} holds {entry.filename} of over {_LARGEST_MEMBER / 1e9:g} GB. Split it.")
    if any(entry.filename == "xl/workbook.xml" for entry in entries):
        return _sheets(file, path, scratch)
    members = {entry.filename: PurePosixPath(entry.filename.replace("\\", "/")) for entry in entries}
    return [
        File(path, inner.name, member, file)
        for member, inner in sorted(members.items())
        if not any(part.startswith(_HIDDEN) for part in inner.parts)
    ]


def _sheets(workbook: File, path: Path, scratch: Path) -> list[File]:
    """Each sheet as a CSV file under `scratch`, so that one reader serves both."""
    import openpyxl

    sheets = []
    with path.open("rb") as stream, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # about styles
        for sheet in openpyxl.load_workbook(stream, read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()  # some writers state them wrongly
            rows = [row for row in sheet.iter_rows(values_only=True) if row.count(None) < len(row)]
            if rows:
                width = max(map(len, rows))
                copy = Path(tempfile.mkdtemp(dir=scratch), "sheet.csv")
                with copy.open("w", encoding="utf-8", newline="") as text:
                    csv.writer(text).writerows([*map(_cell, row), *[""] * (width - len(row))] for row in rows)
                sheets.append(File(copy, f"sheet '{sheet.title}'", parent=workbook))
    return sheets


def _cell(value: Any) -> Any:
    if isinstance(value, datetime.datetime):  # held as a fraction of a day, so a little off the second
        return (value + datetime.timedelta(seconds=0.5)).replace(microsecond=0)
    return " ".join(value.splitlines()) if isinstance(value, str) else value

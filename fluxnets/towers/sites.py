"""Site tables: where each tower stands, and whatever else the user knows of it."""

import math
import re
from typing import Any

import numpy as np

from fluxnets import timeaxis
from fluxnets.errors import UserError, suggest
from fluxnets.towers import columns
from fluxnets.towers.tables import Rows, Table
from fluxnets.variables import IGBP

Facts = dict[str, Any]
_RANGES = {"lat": (-90, 90), "lon": (-180, 360), "elevation": (-500, 9000), "utc_offset": (-12, 14)}
_SAME_PLACE = {"lat": 0.01, "lon": 0.01, "elevation": 100}  # tables round differently
_SIMULATED = {"1": 1, "TRUE": 1, "YES": 1, "0": 0, "FALSE": 0, "NO": 0}


class SiteTables:
    """The site tables of one ingest. A fault in a row costs only that site."""

    def __init__(self) -> None:
        self._rows: dict[str, list[tuple[str, Facts | UserError]]] = {}
        #: Each site's name as its table spells it, by its upper-case form.
        self.names: dict[str, str] = {}

    def add(self, table: Table, site_column: str) -> None:
        rows = table.read(list(table.headings))
        fields = {columns.first_of(keys, table.headings): field for field, keys in columns.SITE_FIELDS.items()}
        reserved = {"SITE", *map(columns.key, (*columns.SITE_FIELDS, *columns.BOOKKEEPING))}
        content = {}
        for key, heading in table.headings.items():
            if key != site_column and (key in fields or key not in reserved):
                content[key] = fields.get(key) or columns.tidy(heading), _cells(rows, key, fields.get(key))
        for row, name in enumerate(rows.text(site_column)):
            if name:
                facts: Facts | UserError
                try:
                    facts = {
                        field: _checked(rows, key, row, field, cells[row]) for key, (field, cells) in content.items()
                    }
                except UserError as error:
                    facts = error
                self._rows.setdefault(self.names.setdefault(name.upper(), name), []).append((table.path.name, facts))

    def facts(self, site: str, step: str) -> tuple[Facts, list[str]]:
        """All that the tables say of a site, and notes; an error if that is too little to use it."""
        if site not in self._rows:
            if self._rows:
                raise UserError(f"{site} has no coordinates: no site table lists it. Add a row for it.")
            raise UserError(
                f"{site} has no coordinates. Add a site table with the columns "
                "SITE_ID, LOCATION_LAT, LOCATION_LONG, IGBP and UTC_OFFSET."
            )
        known: Facts = {}
        for file, facts in self._rows[site]:
            if isinstance(facts, UserError):
                raise facts
            for field, value in facts.items():
                if value is not None and not _agree(field, known.setdefault(field, value), value):
                    raise UserError(
                        f"{site} is listed twice, with {field} {known[field]} and, in {file}, {value}. Keep one."
                    )
        for field in ("lat", "lon"):
            if field not in known:
                raise UserError(f"{site} has no coordinates. Fill in its {columns.SITE_FIELDS[field][0]} in {file}.")
        notes = [] if "igbp" in known else ["no IGBP class"]
        if "utc_offset" not in known:
            if timeaxis.is_subdaily(step):
                raise UserError(f"{site} has no UTC offset, which places the sun. Fill in its UTC_OFFSET in {file}.")
            known["utc_offset"] = float(round(known["lon"] / 15))  # whole days hardly depend on it
            notes.append("UTC offset taken from longitude")
        return known, notes


def _agree(field: str, one: Any, other: Any) -> bool:
    return abs(one - other) < _SAME_PLACE[field] if field in _SAME_PLACE else one == other


def _cells(rows: Rows, key: str, field: str | None) -> list[Any]:
    """A column as numbers where it can be that, else as text."""
    if field in _RANGES or field is None:
        try:
            return [None if math.isnan(value) else value for value in rows.numbers(key).tolist()]
        except UserError:
            pass  # text; in a column that must hold numbers, `_checked` names the cells at fault
    return [None if text in ("", "-9999") else text for text in rows.text(key)]


def _checked(rows: Rows, key: str, row: int, field: str, cell: Any) -> Any:
    if cell is None:
        return None
    if field in _RANGES:
        low, high = _RANGES[field]
        value = float(rows.take(np.array([row])).numbers(key)[0]) if isinstance(cell, str) else cell
        if value < low or value > high:
            raise rows.fault(key, row, f"lies outside {low} to {high}. Correct it.")
        return None if math.isnan(value) else value - 360 * (field == "lon" and value > 180)
    if field == "igbp":
        if cell.upper() not in IGBP:
            raise rows.fault(key, row, f"is not an IGBP code. {suggest(cell, IGBP)}")
        return cell.upper()
    if field in ("fold", "simulated"):
        cell = re.sub(r"^(\d+)[.,]0+$", r"\1", cell)  # whole numbers gain a decimal in a column with gaps
    if field == "simulated":
        if cell.upper() not in _SIMULATED:
            raise rows.fault(key, row, "is neither 1 nor 0. Correct it.")
        return _SIMULATED[cell.upper()]
    return cell

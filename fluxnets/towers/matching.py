"""Telling which site a file is about, from its name or its position."""

import math
import re
from collections.abc import Mapping
from pathlib import PurePath

from fluxnets.towers.files import File
from fluxnets.towers.netcdf import SITE_CODE
from fluxnets.towers.sites import Facts

CELL, FOOTPRINT = 0.25, 0.02  # degrees of arc: an ERA5 cell; a camera or satellite pixel beside a tower


def named_site(file: File, known: Mapping[str, str]) -> str:
    """The site in the name of the file, or else of its zip or folder; empty if there is none.

    `known` gives the listed sites by their upper-case form.
    """
    *own, folder = file.names
    for name in own:
        if site := _listed(name, known) or _code(name) or _run_together(name, known):
            return site
    return known.get(folder.upper(), "")


def fallback_site(file: File) -> str:
    """The name under which a file that names no site must be listed."""
    return PurePath(file.parent.name if file.parent and file.is_sheet else file.name).stem


def _listed(name: str, known: Mapping[str, str]) -> str:
    """The longest listed site that the name holds as a word."""
    name = name.upper()
    held = [site for site in known if site in name and re.search(rf"(?<![^\W_]){re.escape(site)}(?![^\W_])", name)]
    return known[max(held, key=len)] if held else ""


def _code(name: str) -> str:
    """The first site code that is not the tail of hyphenated words, as `HH-CSV` is in `FULLSET-HH-CSV`."""
    return next((code[0] for code in SITE_CODE.finditer(name) if not name[: code.start()].endswith("-")), "")


def _run_together(name: str, known: Mapping[str, str]) -> str:
    """A listed site code without its hyphen, as in `DETha98` or `DE_Tha`."""
    for country, place in re.findall(r"(?<![A-Z])(?=([A-Z]{2})[_ ]?([A-Z0-9]{3})(?![A-Z]))", name.upper()):
        if f"{country}-{place}" in known:
            return known[f"{country}-{place}"]
    return ""


def distance(one: Facts, other: Facts) -> float:
    """In degrees of arc, for places close together; infinite if either has no position."""
    if not all("lat" in facts and "lon" in facts for facts in (one, other)):
        return math.inf
    east = ((one["lon"] - other["lon"] + 180) % 360 - 180) * math.cos(math.radians(one["lat"]))
    return math.hypot(east, one["lat"] - other["lat"])


def near(place: Facts, sites: Mapping[str, Facts], reach: float) -> list[str]:
    """The sites within `reach` degrees, nearest first."""
    distances = {site: distance(place, facts) for site, facts in sites.items()}
    return sorted((site for site in sites if distances[site] <= reach), key=distances.__getitem__)

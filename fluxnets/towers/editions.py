"""Which files of a download are worth reading, told from their names alone."""

import re

from fluxnets.towers.files import File

ONEFLUX = re.compile(r"_(FULLSET|SUBSET|FLUXMET|FLUXNET|ERAI|ERA5)_(HH|HR|DD|MM)")
# A tower that changed its step has both an HH and an HR table, for different years.
_FINER = {"DD": ("HH", "HR"), "MM": ("HH", "HR", "DD")}
_NOT_READ = (
    (
        r"(?i)(README|DATA_POLICY|LICEN[CS]E).*\.txt$|^requested_files_manifest|^team_contacts|^!TOC\.",
        "describes the download, and holds no data.",
    ),
    (r"_AUX(METEO|NEE)_|VARINFO", "describes the processing, and holds no time series."),
    (r"_(WW|YY)[_.]", "holds weeks or years, which fit no step of a store. Give the HH, HR, DD or MM edition."),
    (r"ICOSETC_.*_(METEOSENS|ANCILLARY|AUXDATA)_", "holds single sensors or field surveys, which are not read."),
)


def needless(files: list[File]) -> dict[File, str]:
    """The files that need not be opened, each with the reason."""
    names = {file.name for file in files}
    reasons = {}
    for file in files:
        if reason := next((why for pattern, why in _NOT_READ if re.search(pattern, file.name)), None):
            reasons[file] = f"{file.label} {reason}"
        elif better := next((name for name in _better(file.name) if name in names), None):
            reasons[file] = f"{file.label} adds nothing to {better}, which is read instead."
    return reasons


def _better(name: str) -> list[str]:
    """The names of the files that would make this one needless."""
    if found := ONEFLUX.search(name):
        return [name.replace(found[0], f"_{found[1]}_{edition}") for edition in _FINER.get(found[2], ())]
    if found := re.fullmatch(r"(ICOSETC_.*_)(?:FLUXES|METEO)(_.*)", name):
        return [f"{found[1]}FLUXNET_HH{found[2]}"]
    return []

"""A user's own table of folds."""

from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from fluxnets.errors import UserError
from fluxnets.towers import columns, tables


def read_fold_table(path: Path, sites: Iterable[str]) -> pd.DataFrame:
    """The columns `site`, `fold` (as text) and, if the file has it, `year`; only for `sites`, in their spelling."""
    if not path.is_file():
        raise UserError(f"split.table: {path} does not exist. Check the path.")
    table = tables.open_table(path)
    site = table and columns.first_of(columns.SITE, table.headings)
    if not table or not site or "FOLD" not in table.headings:
        raise UserError(f"split.table: {path} needs the columns SITE_ID and FOLD.")
    has_years = "YEAR" in table.headings
    rows = table.read([site, "FOLD", *["YEAR"] * has_years])
    spelling = {name.upper(): name for name in sites}
    folds = rows.text("FOLD").str.replace(r"^(-?\d+)[.,]0+$", r"\1", regex=True)  # as in a site table
    found = pd.DataFrame(
        {
            "site": [spelling.get(name.upper()) for name in rows.text(site)],
            **({"year": rows.numbers("YEAR")} if has_years else {}),
            "fold": folds.to_numpy(),
        }
    )
    found = found[found["site"].notna() & ~found["fold"].isin(("", "-9999"))].drop_duplicates()
    if has_years:
        if not found["year"].isin(range(1900, 2101)).all():
            raise UserError(f"split.table: YEAR in {path} must be a year such as 2010 in every row.")
        found = found.astype({"year": int})
    twice = found[found.drop(columns="fold").duplicated()]
    if len(twice):
        raise UserError(f"split.table: {path} puts {twice['site'].iloc[0]} in two folds at once. Keep one row.")
    return found

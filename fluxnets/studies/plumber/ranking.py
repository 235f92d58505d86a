"""Normalised metric values, and the models' ranking on the sites that they share."""

from collections.abc import Collection

import pandas as pd

from fluxnets.evaluation.plumber import dependent_nmv, independent_nmv
from fluxnets.studies.plumber.hierarchy import REFERENCES
from fluxnets.studies.plumber.options import FLUXES

INDICATORS = ("dNMV", "iNMV")


def normalised(metrics: pd.DataFrame) -> pd.DataFrame:
    """The rows that have all references, with the indicators of the model and, as `iNMV_1lin` etc., of those."""
    rows = metrics.dropna()
    model, references = rows["value"].to_numpy(float), rows[list(REFERENCES)].to_numpy(float).T
    columns = {}
    for suffix, values in zip(("", *(f"_{name}" for name in REFERENCES)), (model, *references), strict=True):
        columns[f"dNMV{suffix}"] = dependent_nmv(values, references, model)
        columns[f"iNMV{suffix}"] = independent_nmv(values, references)
    return rows.assign(**columns)


def on_common_sites(rows: pd.DataFrame, models: Collection[str]) -> pd.DataFrame:
    """The rows of these models, at the sites where every one of them that gives a flux has it."""
    rows = rows[rows["model"].isin(models)]
    count = rows.groupby(["flux", "site"])["model"].transform("nunique")
    return rows[count == rows.groupby("flux")["model"].transform("nunique")]


def shared_fluxes(rows: pd.DataFrame) -> list[str]:
    return [flux for flux in FLUXES if rows.loc[rows["flux"] == flux, "model"].nunique() == rows["model"].nunique()]


def ranking(rows: pd.DataFrame) -> pd.DataFrame:
    """Each model's mean indicators over sites and metrics: over the fluxes that all give, and by flux. Best first."""
    by_flux = rows.groupby(["model", "flux"])["iNMV"].mean().unstack()
    by_flux = by_flux.reindex(columns=[flux for flux in FLUXES if flux in by_flux]).add_prefix("iNMV_")
    shared = rows[rows["flux"].isin(shared_fluxes(rows))]
    overall = shared.groupby(["model", "flux"])[list(INDICATORS)].mean().groupby("model").mean()
    table = overall.join(by_flux, how="right").assign(sites=shared.groupby("model")["site"].nunique())
    return table.sort_values("iNMV").reset_index()

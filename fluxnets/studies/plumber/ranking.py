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


def ranking(rows: pd.DataFrame) -> pd.DataFrame:
    """Each model's mean indicators over sites and metrics, by flux and then over fluxes; the best first."""
    by_flux = rows.groupby(["model", "flux"])[list(INDICATORS)].mean()
    table = by_flux["iNMV"].unstack().reindex(columns=[f for f in FLUXES if f in set(rows["flux"])]).add_prefix("iNMV_")
    table = by_flux.groupby("model").mean().join(table).assign(sites=rows.groupby("model")["site"].nunique())
    return table.sort_values("iNMV").reset_index()

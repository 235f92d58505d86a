"""`fluxnets evaluate`: score tables for one run or several."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from fluxnets import storage
from fluxnets.errors import UserError
from fluxnets.evaluation.scores import medians
from fluxnets.runs.folder import Run
from fluxnets.runs.scoring import score


def evaluate(
    runs: Sequence[str | Path] | str | Path, out: str | Path | None = None, *, day_share: float | None = None
) -> pd.DataFrame:
    """Score the out-of-fold predictions of `runs` at every scale, and return the medians over sites.

    `site_scores.csv` and `medians.csv` go to `out`: by default `evaluation/` in a single run, or in the working
    folder for several. `day_share` is the share of a day's steps that must be valid; by default each run's own.
    """
    paths = [runs] if isinstance(runs, str | Path) else runs
    opened = [run for path in paths for run in Run.all_finished(path)]
    if not opened:
        raise UserError("Give at least one run folder to evaluate.")
    if day_share is not None and not 0 < day_share <= 1:
        raise UserError(f"The day share must be above 0 and at most 1, not {day_share}.")
    folder = Path(out or Path(paths[0] if len(paths) == 1 else ".") / "evaluation")
    per_site: list[pd.DataFrame] = []
    summary: list[pd.DataFrame] = []
    for run in opened:
        scores = score(run, day_share)
        label = {"run": str(run.path), **({"data": "simulated"} if run.simulated else {})}
        for tables, table in ((per_site, scores), (summary, medians(scores))):
            tables.append(pd.concat([pd.DataFrame(label, index=table.index), table], axis=1))
    result = pd.concat(summary, ignore_index=True)
    storage.write_table(folder / "site_scores.csv", pd.concat(per_site))
    storage.write_table(folder / "medians.csv", result)
    return result

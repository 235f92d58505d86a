"""Whether a folder holds the very run that is asked for, so that work can go on in it."""

from collections.abc import Mapping
from typing import Any

from fluxnets import settings
from fluxnets.errors import UserError, listing
from fluxnets.models.estimator import with_defaults
from fluxnets.runs.folder import Run
from fluxnets.training.config import DEFAULT_MODEL, TrainSettings

_FORMER_DEFAULT_MODEL = "lstm"
_ADVICE = "Choose another run folder, or delete this one."


def check_folder(run: Run, config: TrainSettings, data: Mapping[str, str]) -> None:
    """Refuse a folder that holds another run, or other files. `data` has a checksum for each site."""
    run.files.restore_manifest()
    if not run.manifest_file.exists():
        # The manifest is written first, so look again in case another process has just begun.
        if run.path.is_file() or (any(run.path.glob("[!.]*")) and not run.manifest_file.exists()):
            raise UserError(f"run: {run.path} exists and is not a run folder. Choose a new or empty folder.")
        return
    _check_settings(run, config)
    before = run.manifest["data"]
    kinds = {
        "added": [site for site in data if site not in before],
        "gone": [site for site in before if site not in data],
        "changed": [site for site in data if before.get(site, data[site]) != data[site]],
    }
    if found := [f"sites {kind}: {listing(sites)}" for kind, sites in kinds.items() if sites]:
        raise UserError(f"{run.path} holds a run on another tower store or other folds ({'; '.join(found)}). {_ADVICE}")


def _check_settings(run: Run, config: TrainSettings) -> None:
    before, now = _with_new_defaults(run.manifest["identity"]), config.identity
    names = [identity.get("model", {}).get("name") for identity in (before, now)]
    if names == [_FORMER_DEFAULT_MODEL, DEFAULT_MODEL]:
        raise UserError(
            f"{run.path} holds a run of {_FORMER_DEFAULT_MODEL}, which used to be the default model; the default is "
            f"now {DEFAULT_MODEL}. To go on with this run, add model.name={_FORMER_DEFAULT_MODEL}. To train "
            f"{DEFAULT_MODEL}, choose another run folder."
        )
    if changed := settings.differences(before, now):
        raise UserError(f"{run.path} holds a run with other settings: {listing(changed)}. {_ADVICE}")


def _with_new_defaults(identity: Mapping[str, Any]) -> Mapping[str, Any]:
    """A stored identity, with any setting that has been added to fluxnets since then at its default."""
    try:
        filled = {**identity, "towers": "any", "run": "any"}
        if "model" in identity:
            filled["model"] = with_defaults(identity["model"])
        filled["sweep"] = {**identity["sweep"], "models": list(map(with_defaults, identity["sweep"]["models"]))}
        if identity["split"].get("method") == "table":
            filled["split"] = {**identity["split"], "table": "any"}
        return settings.validate(TrainSettings, filled).identity
    except UserError:  # such as a model that cannot be imported here, and so is not the one asked for
        return identity

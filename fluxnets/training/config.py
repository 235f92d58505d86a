"""The settings of `fluxnets train`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from fluxnets import settings
from fluxnets.models.estimator import find
from fluxnets.settings import Settings, Source

DEFAULT_MODEL = "lstm"
# One name, or several with commas between, may stand without brackets.
Names = Annotated[
    tuple[str, ...],
    BeforeValidator(lambda given: [n.strip() for n in given.split(",")] if isinstance(given, str) else given),
]
PathText = Annotated[
    str, BeforeValidator(lambda given: str(given) if isinstance(given, Path) else given), Field(min_length=1)
]


class SiteSettings(Settings):
    include: Names = ()
    """Use only these sites, even if they failed a check."""
    exclude: Names = ()
    """Leave these sites out."""


class SplitSettings(Settings):
    folds: int | None = Field(None, ge=3)
    """Make this many folds. By default the site table's FOLD column is used, and without one there are 8."""
    distance: float = Field(0.05, ge=0)
    """Towers within this many degrees of each other share a fold."""
    seed: NonNegativeInt = 0
    """Chooses the folds. It is apart from the models' seed, so that all runs on a store share their folds."""


class TrainSettings(Settings):
    towers: PathText
    """The tower store."""
    run: PathText
    """The folder to write."""
    model: dict[str, Any] = Field(default_factory=dict)
    """`name`, and that model's own settings."""
    features: Names = Field(("met",), min_length=1)
    """Groups (met, prec, rs, pft) and single variables."""
    targets: Names = Field(("ET",), min_length=1)
    """ET, LE, H, NEE, GPP or any other variable of the store."""
    max_flag: int = Field(1, ge=0, le=5)
    """A target counts where its quality flag is at most this."""
    day_share: float = Field(0.5, gt=0, le=1)
    """The share of a day's steps that must be valid for the day to be scored."""
    sites: SiteSettings = SiteSettings()
    split: SplitSettings = SplitSettings()
    seed: NonNegativeInt = 0
    """Seeds initial weights, batches and sampling."""
    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""
    workers: PositiveInt | None = None
    """Fits run at once. By default one per core, or one per GPU."""
    cache_gb: PositiveFloat = 2.0
    """Memory for prepared sites, in each worker."""

    @property
    def identity(self) -> dict[str, Any]:
        """The settings that affect results. The store counts by its content, not by its path."""
        return self.model_dump(mode="json", exclude={"towers", "run", "device", "workers", "cache_gb"})

    @property
    def model_settings(self) -> Settings:
        own = {key: value for key, value in self.model.items() if key != "name"}
        return settings.validate(find(self.model["name"]).settings_class, own, under="model")


def read_settings(sources: Iterable[Source]) -> TrainSettings:
    """Validated settings, with the model's defaults filled in."""
    given = settings.merge(sources)
    if isinstance(given.get("model"), str):
        given["model"] = {"name": given["model"]}
    config = settings.validate(TrainSettings, given)
    name = str(config.model.get("name", DEFAULT_MODEL))
    own = config.model_copy(update={"model": {**config.model, "name": name}}).model_settings
    return config.model_copy(update={"model": {"name": name, **own.model_dump(mode="json")}})

"""The command that the Slurm scripts run in each array task."""

from typing import Annotated

from cyclopts import Parameter

from fluxnets.cli.shared import app
from fluxnets.slurm import bundles


@app.command(name="array-task", show=False)
def array_task(
    *words: Annotated[str, Parameter(allow_leading_hyphen=True)],
    among: str | None = None,
    bundle: int = 1,
    together: bool = False,
) -> None:
    """Do this array task's share of a command. The arguments are those of `bundles.commands_of_array_task`."""
    commands = bundles.commands_of_array_task(words, among, bundle, together)
    if len(commands) == 1:
        app(commands[0])
    else:
        bundles.run_in_turn(commands)

"""The command line: arguments in, one function called, errors shown."""

import logging
import sys
from collections.abc import Sequence

from fluxnets.cli import download, jobs, maps, runs, stores, studies  # noqa: F401 (importing registers the commands)
from fluxnets.cli.shared import app
from fluxnets.errors import UserError
from fluxnets.runtime import imports
from fluxnets.runtime.workers import tune_own_process


def main(arguments: Sequence[str] | None = None) -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("fluxnets").setLevel(logging.INFO)
    tune_own_process()
    try:
        imports.check_working_folder()
        app(arguments)
    except BrokenPipeError:  # the output went to a reader that had seen enough, such as `head`
        sys.stdout = None
        sys.exit(141)  # as for SIGPIPE
    except (UserError, OSError) as error:
        sys.exit(f"Error: {error}")

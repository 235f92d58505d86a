"""Several tasks in one array task: how many it takes to stay within the site's limits, and doing them in the job."""

import logging
import math
import os
import subprocess
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fluxnets.errors import UserError
from fluxnets.runtime.tasks import parse_task_numbers

log = logging.getLogger(__name__)


class Demand(NamedTuple):
    """An array's number of `tasks`, the `step` of which its bundles are a multiple, and whether it needs GPUs."""

    tasks: int
    step: int
    on_gpu: bool


def bundle_sizes(demands: Sequence[Demand], room: Mapping[bool, int]) -> list[int]:
    """For each array of a chain, the tasks in one array task. The widest arrays are narrowed until the chain fits.

    Args:
        demands: The arrays.
        room: How many more jobs the cluster takes with a GPU (True) and without (False). A limit that the two share
            is at least the greater of these, so that is what both may have together.
    """
    sizes = [demand.step for demand in demands]

    def jobs(array: int) -> int:
        return math.ceil(demands[array].tasks / sizes[array])

    limits = [([n for n, demand in enumerate(demands) if demand.on_gpu == on_gpu], room[on_gpu]) for on_gpu in room]
    for arrays, most in [*limits, (list(range(len(demands))), max(room.values()))]:
        if len(arrays) > most:
            raise UserError(
                f"This needs at least {len(arrays)} jobs, but the cluster's limits leave you room for {most}. "
                "Submit it once some of your jobs have ended, or run the command without `submit` inside one job."
            )
        while sum(map(jobs, arrays)) > most:
            widest = max(arrays, key=jobs)
            sizes[widest] += demands[widest].step
    return sizes


def commands_of_array_task(words: Sequence[str], among: str | None, bundle: int, together: bool) -> list[list[str]]:
    """The fluxnets commands that the array task in which this runs is to do.

    Args:
        words: A command, whose last word has `{}` in the place of the task or the shard.
        among: The tasks of the whole array, such as '0-7,12'. By default the array task's index is its one task.
        bundle: How many of those each array task takes, in their order.
        together: Give them all to one command, rather than each to its own.
    """
    if "SLURM_ARRAY_TASK_ID" not in os.environ:
        raise UserError("This script is one task of a job array. Give it to sbatch with --array.")
    index = int(os.environ["SLURM_ARRAY_TASK_ID"])
    tasks = [index] if among is None else parse_task_numbers(among)[index * bundle : (index + 1) * bundle]
    texts = [as_ranges(tasks)] if together and tasks else map(str, tasks)
    return [[*words[:-1], words[-1].replace("{}", text)] for text in texts]


def run_in_turn(commands: Sequence[Sequence[str]]) -> None:
    """Run each fluxnets command in a process of its own, so that not even one that is killed stops the rest."""
    failures = 0
    for words in commands:
        status = subprocess.run(["fluxnets", *words], check=False).returncode
        if status:
            failures += 1
            log.warning("`%s` ended with the status %d", " ".join(words[-2:]), status)
    if failures:
        raise UserError(f"{failures} of the {len(commands)} tasks of this bundle failed.")


def as_ranges(numbers: Sequence[int]) -> str:
    """[0, 1, 2, 5] as '0-2,5'."""
    runs: list[list[int]] = []
    for number in numbers:
        if not runs or number != runs[-1][-1] + 1:
            runs.append([])
        runs[-1].append(number)
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)

"""Stages of tasks as job arrays, each waiting for the one before."""

import logging
import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from fluxnets.errors import UserError
from fluxnets.slurm import commands
from fluxnets.slurm.commands import Job

log = logging.getLogger(__name__)
_STAGES = ("search", "folds", "scoring", "upscale", "benchmark")
_OWN_OPTIONS = ("--array", "-a", "--output", "-o", "--wait", "-W", "--wrap", "--clusters", "-M", "--dependency", "-d")


@dataclass(frozen=True)
class Array:
    """An array of the script named `stage`. Each index stands for some numbered tasks of a list."""

    stage: str
    arguments: list[str]
    tasks: dict[int, list[int]]


def submit_chain(
    folder: Path,
    arrays: Sequence[Array],
    waiting: Sequence[Job],
    sbatch: Sequence[str],
    at_once: int | None,
    dry_run: bool,
) -> list[str]:
    """Submit `arrays`, whose stages are in order, with logs in `folder`; return the commands, quoted for a shell.

    `waiting` are jobs of an earlier submission that are still in the queue; later stages wait for them too.
    """
    options = _options(sbatch)
    if arrays and not dry_run:
        folder.mkdir(exist_ok=True)
    chain, lines = list(waiting), []
    for array in arrays:
        earlier = [job.id for job in chain if _STAGES.index(job.stage) < _STAGES.index(array.stage)]
        command = [
            "sbatch",
            "--parsable",
            f"--array={_ranges(sorted(array.tasks))}{f'%{at_once}' if at_once else ''}",
            f"--output={str(folder).replace('%', '%%')}/{array.stage}-%A_%a.log",
            "--export=ALL",
            *options,
            *([f"--dependency=afterok:{':'.join(earlier)}", "--kill-on-invalid-dep=yes"] if earlier else []),
            str(Path(__file__).with_name(f"{array.stage}.sbatch")),
            *array.arguments,
        ]
        lines.append(shlex.join(command))
        identifier = f"JOB{len(lines)}" if dry_run else commands.call(command).strip().partition(";")[0]
        chain.append(Job(identifier, array.stage, {str(index): tasks for index, tasks in array.tasks.items()}))
        if not dry_run:
            commands.note_submitted(folder, chain[-1])
            log.info("Submitted job %s: %s, an array of %d", identifier, array.stage, len(array.tasks))
    return lines


def still_queued(folder: Path) -> tuple[list[Job], set[int]]:
    """The jobs submitted from `folder` that are in the queue, and the tasks that they have yet to do."""
    jobs = commands.submitted(folder)
    queue = commands.in_queue(jobs)
    live = [(job, tasks) for job in jobs for index, tasks in job.tasks.items() if f"{job.id}_{index}" in queue]
    return list({job.id: job for job, _ in live}.values()), {number for _, tasks in live for number in tasks}


def wait_for(folder: Path) -> None:
    pause = 1.0
    while commands.in_queue(commands.submitted(folder)):
        time.sleep(pause)
        pause = min(1.1 * pause, 60)  # spare the controller during long jobs


def _options(sbatch: Sequence[str]) -> list[str]:
    try:
        options = [word for text in ([sbatch] if isinstance(sbatch, str) else sbatch) for word in shlex.split(text)]
    except ValueError as error:
        raise UserError(f"Cannot read the sbatch options: {error}.") from error
    for option in options:
        if option.partition("=")[0] in _OWN_OPTIONS or option[:2] in _OWN_OPTIONS:
            raise UserError(f"The sbatch option {option} cannot be passed on, since fluxnets relies on its own.")
    return options


def _ranges(indices: Sequence[int]) -> str:
    """[0, 1, 2, 5] as '0-2,5'."""
    runs = ([index for _, index in run] for _, run in groupby(enumerate(indices), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)

"""What earlier submissions have left in the queue, and which jobs a stage must wait for."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from fluxnets.errors import UserError
from fluxnets.runtime.tasks import TaskList
from fluxnets.slurm import commands
from fluxnets.slurm.commands import QueueEntry, SlurmJob

log = logging.getLogger(__name__)


class Link(NamedTuple):
    """An array of a chain that Slurm has not finished with.

    Attributes:
        is_whole: None of its tasks has ended or failed, so the array can still succeed.
        is_waiting: None of its tasks is running.
    """

    job: SlurmJob
    is_whole: bool = True
    is_waiting: bool = True


class QueuedWork(NamedTuple):
    """The arrays that are still in the queue, and the numbers of the tasks that they have yet to do."""

    links: list[Link]
    tasks: set[int]


def queued_work(root: Path, folder: Path) -> QueuedWork:
    """What is still in the queue of the jobs that are noted in `folder`, and that work on the output `root`."""
    jobs = commands.submitted(folder)
    queue = commands.in_queue(jobs)
    queued, task_list = QueuedWork(links=[], tasks=set()), TaskList(root)
    for job in jobs:
        states = {index: queue[f"{job.id}_{index}"].state for index in job.tasks if f"{job.id}_{index}" in queue}
        if states:
            tasks = {number for index in states for number in job.tasks[index]}
            if task_list.file.exists():
                tasks -= failed_in_bundles(task_list, job, queue)
            is_whole = len(tasks) == sum(map(len, job.tasks.values()))
            queued.links.append(Link(job, is_whole, is_waiting=set(states.values()) == {"PENDING"}))
            queued.tasks.update(tasks)
    return queued


def dependency_on(links: Sequence[Link]) -> str:
    """Slurm's --dependency for a job that needs the work of `links`.

    An array in which one task has failed never succeeds, even if another array has done that task since. So of an
    array that is no longer whole, only the end is awaited. A task that then lacks an input says so, and fails.
    """
    jobs_by_kind = defaultdict(list)
    for link in links:
        jobs_by_kind["afterok" if link.is_whole else "afterany"].append(link.job.id)
    return ",".join(":".join([kind, *ids]) for kind, ids in jobs_by_kind.items())


def mend(waiting: SlurmJob, links: Sequence[Link]) -> None:
    """Have an array that is `waiting` in the queue wait for `links`, in the place of whatever it waited for."""
    try:
        commands.call(["scontrol", "update", f"JobId={waiting.id}", f"Dependency={dependency_on(links)}"])
    except UserError as error:
        raise UserError(
            f"Job {waiting.id} ({waiting.stage}) started or ended while its chain was being mended. "
            f"Give the same command again. ({error})"
        ) from error
    log.info("Job %s (%s) waits for %s", waiting.id, waiting.stage, ", ".join(link.job.id for link in links))


def failed_in_bundles(task_list: TaskList, job: SlurmJob, queue: Mapping[str, QueueEntry]) -> set[int]:
    """The tasks of a `job` that have failed, though their array task is still running the rest of its bundle."""
    failed = set()
    goes_in_order = job.stage != "upscale"  # tiles go in sweeps of neighbours, whatever their numbers
    for index, numbers in job.tasks.items():
        name = f"{job.id}_{index}"
        if name in queue and queue[name].state == "RUNNING" and max(numbers, default=0) < len(task_list.tasks):
            has_moved_on = False
            for number in reversed(numbers):
                progress = task_list.progress(number)
                # One that was killed at the time limit is taken up again, unless a later one is running by now.
                is_given_up = has_moved_on or not progress.why.startswith("killed")
                if progress.job == name and progress.state == "failed" and is_given_up:
                    failed.add(number)
                has_moved_on |= goes_in_order and progress.job == name and progress.state == "running"
    return failed

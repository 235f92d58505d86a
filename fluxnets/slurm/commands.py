"""Slurm's own commands, and the record of what has been submitted."""

import getpass
import os
import shutil
import subprocess
import sysconfig
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fluxnets.errors import UserError
from fluxnets.runtime import storage
from fluxnets.slurm.options import VARIABLES

# These environment variables would hide jobs or nodes from us, or send jobs where squeue does not look.
_MISLEADING = ("SQUEUE_", "SINFO_", "SBATCH_WAIT", "SBATCH_CLUSTERS", "SLURM_CLUSTERS")
_LONGEST_PAUSE_SECONDS = 60


class SlurmJob(NamedTuple):
    """A submitted array. For each of its indices, `tasks` has the numbers of the listed tasks that it does."""

    id: str
    stage: str
    tasks: dict[str, list[int]]

    def log(self, folder: Path, index: str) -> Path:
        """The log of one `index` of the array, in the `folder` of the jobs."""
        return folder / f"{self.stage}-{self.id}_{index}.log"


class QueueEntry(NamedTuple):
    """What squeue says of one index of an array, such as PENDING because of a Dependency."""

    state: str
    reason: str


def call(command: Sequence[str]) -> str:
    """Run a Slurm `command` and return what it prints. Jobs inherit a PATH that finds this installation first."""
    if not is_installed(command[0]):
        raise UserError(f"{command[0]} was not found. Run this on a Slurm login node, or without `submit`.")
    hidden = (*_MISLEADING, *VARIABLES)  # the latter come as options, to the jobs that they suit
    environment = {key: value for key, value in os.environ.items() if not key.startswith(hidden)}
    environment["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    result = subprocess.run(command, capture_output=True, text=True, check=False, env=environment)
    if result.returncode:
        raise UserError(f"{command[0]} failed: {' '.join(result.stderr.split())}")
    return result.stdout


def is_installed(command: str) -> bool:
    """Whether this machine has one of Slurm's commands."""
    return bool(shutil.which(command))


def in_queue(jobs: Sequence[SlurmJob], *, any_user: bool = False) -> dict[str, QueueEntry]:
    """The indices of `jobs` that Slurm has not finished with, by `<job>_<index>`.

    Only this user's part of the queue is fetched, unless the jobs may be those of `any_user`.
    """
    if not jobs or not is_installed("squeue"):
        return {}
    command = ["squeue", "--all", "--noheader", "--array", "--format=%i|%T|%r"]
    if not any_user:
        command.append(f"--user={getpass.getuser()}")
    ids, queue = {job.id for job in jobs}, {}
    for line in call(command).splitlines():
        name, state, reason = line.strip().split("|", 2)
        if name.partition("_")[0] in ids:
            queue[name] = QueueEntry(state, reason)
    return queue


def wait_for(folder: Path) -> None:
    """Return once every job that is noted in `folder` has left the queue."""
    pause = 1.0
    while in_queue(submitted(folder)):
        time.sleep(pause)
        pause = min(1.1 * pause, _LONGEST_PAUSE_SECONDS)  # spare the controller during long jobs


def submitted(folder: Path) -> list[SlurmJob]:
    """The jobs that are noted in `folder`, oldest first."""
    file = folder / "jobs.json"
    return [SlurmJob(*entry) for entry in storage.read_json(file)] if file.exists() else []


def note_submitted(folder: Path, job: SlurmJob) -> None:
    """Add a `job` to those that are noted in `folder`."""
    storage.write_json(folder / "jobs.json", [*submitted(folder), job])


def jobs_folder(root: Path) -> Path:
    """Where the jobs of the output `root` are noted, and keep their logs."""
    return root.absolute() / "slurm"

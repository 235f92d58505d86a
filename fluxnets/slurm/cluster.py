"""What a cluster has and what it allows, as its login node tells. Without Slurm, as in a dry run, nothing is known."""

import getpass
import math
import re
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from fluxnets.errors import UserError
from fluxnets.slurm import commands

_DEFAULT_ARRAY_SIZE = 1001
# How sbatch refuses for the limits on submitted jobs of an association or a QOS, and for MaxJobCount.
_TOO_MANY_JOBS = re.compile("SubmitJob|MaxJobCount|temporarily unavailable")


class NodeKind(NamedTuple):
    """The nodes of a partition that are alike. `most_minutes` is the partition's time limit, which may be infinite."""

    partition: str
    is_default: bool
    gpus: int
    cores: int
    megabytes: int
    most_minutes: float


def node_kinds() -> list[NodeKind]:
    """Each kind of node of each partition."""
    kinds = []
    for line in _ask(["sinfo", "--all", "--exact", "--noheader", "--format=%P|%G|%c|%m|%l"]).splitlines():
        partition, gres, cores, megabytes, limit = line.strip().split("|")
        if cores.isdigit() and megabytes.isdigit():  # a partition may have no nodes
            name, is_default = partition.removesuffix("*"), partition.endswith("*")
            kinds.append(NodeKind(name, is_default, _count_gpus(gres), int(cores), int(megabytes), minutes_in(limit)))
    return kinds


def minutes_in(limit: str) -> float:
    """A time limit that Slurm has written as [days-][hours:]minutes:seconds, or as a word if there is none."""
    match = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):\d+", limit)
    if not match:
        return math.inf
    days, hours, minutes = map(int, match.groups(default="0"))
    return (24 * days + hours) * 60 + minutes


def accounting_time_limits() -> list[int]:
    """The MaxWall, in minutes, of each QOS and of each of the user's associations that has one."""
    try:
        records = _ask(["scontrol", "show", "assoc_mgr", "flags=assoc,qos", f"users={getpass.getuser()}"])
    except UserError:  # a site may keep them private
        return []
    return [int(minutes) for minutes in re.findall(r"MaxWallPJ=(\d+)", records)]


def array_limit() -> int:
    """The most tasks that one array may have on this cluster; Slurm's default where there is none."""
    config = _ask(["scontrol", "show", "config"])
    limits = re.findall(r"(?:^MaxArraySize\s*= |max_array_tasks=)(\d+)", config, re.MULTILINE)
    limit = min(map(int, limits), default=_DEFAULT_ARRAY_SIZE)
    if not limit:
        raise UserError("This cluster allows no job arrays. Run the command without `submit` inside one job.")
    return limit


def room_for_jobs(request: Sequence[str], wanted: int) -> int:
    """How many of `wanted` more jobs the cluster would take now.

    Slurm itself is asked, with `sbatch --test-only`, since only it knows which association and which QOS a job falls
    under, and what counts against their limits already.

    Args:
        request: The jobs' options for sbatch, and their script.
        wanted: No more than `array_limit`.
    """

    def is_too_many(count: int) -> bool:
        try:
            _ask(["sbatch", "--test-only", f"--array=0-{count - 1}", *request])
        except UserError as error:  # any other objection is left to the submission, which may not meet it
            return bool(_TOO_MANY_JOBS.search(str(error)))
        return False

    return bisect_left(range(1, wanted), True, key=is_too_many) if is_too_many(wanted) else wanted


def _ask(command: Sequence[str]) -> str:
    return commands.call(command) if commands.is_installed(command[0]) else ""


def _count_gpus(gres: str) -> int:
    """The cards in a node's resources, such as 6 in 'gpu:a100:4(S:0-1),gpu:2,tmpfs:100G'."""
    entries = [entry.split(":") for entry in re.sub(r"\(.*?\)", "", gres).split(",")]
    return sum(int(entry[-1]) if entry[-1].isdigit() else 1 for entry in entries if entry[0] == "gpu")

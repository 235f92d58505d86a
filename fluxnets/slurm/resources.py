"""What each job asks Slurm for: a GPU or none, and its partition, cores, memory and time."""

import logging
import re
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path

from fluxnets.errors import UserError, listing
from fluxnets.models.devices import choose_devices
from fluxnets.models.estimator import Estimator
from fluxnets.slurm import cluster
from fluxnets.slurm.cluster import NodeKind
from fluxnets.slurm.options import GPU_COUNTS, GPU_GRES, Option, as_words, last_of, options_in_environment, read_options

log = logging.getLogger(__name__)
_SCRIPTS = Path(__file__).parent
# A card is fed by threads that decode forcing, or that make the batches of eight fits.
_CORES_FOR_A_GPU = 8
_MEGABYTES_FOR_A_GPU = 32 * 1024
_SHARE_OF_MEMORY_FOR_JOBS = 0.9  # a node may keep some for its system
_MEMORY_ON_A_CPU = "8G"
_MEMORY_TO_UPSCALE_ON_A_CPU = "4G"


def script_file(name: str) -> Path:
    """The .sbatch script of this `name`."""
    return _SCRIPTS / f"{name}.sbatch"


class Resources:
    """Deals a user's options for sbatch to the jobs with a GPU and those without, and adds what they leave open.

    Args:
        sbatch: Options for all jobs. Those about GPUs, and a partition of GPU nodes, go only to jobs with one.
        gpu_sbatch: Options for the jobs with a GPU, which win.
        cpu_sbatch: Options for the others, which win.
    """

    def __init__(self, sbatch: Sequence[str], gpu_sbatch: Sequence[str], cpu_sbatch: Sequence[str]) -> None:
        self._shared: list[Option] = []
        for options in (options_in_environment(), read_options(sbatch)):
            # Given both, a job with a GPU takes --mem-per-gpu and any other --mem, in whichever order they came.
            self._shared += sorted(options, key=lambda option: option.is_for_gpus)
        self._gpu_only, self._cpu_only = read_options(gpu_sbatch), read_options(cpu_sbatch)

    @property
    def mentions_gpus(self) -> bool:
        """Whether the user has given any option that is meant for jobs with a GPU."""
        return bool(self._gpu_only) or any(option.is_for_gpus for option in self._shared)

    @property
    def cores_without_gpu(self) -> int:
        """The cores of each job that has no GPU."""
        cores = last_of(self._cpu_options, "cpus-per-task")
        return int(cores) if cores.isdigit() else 1

    def device_for(self, wanted: str, kind: type[Estimator]) -> str:
        """`cuda` or `cpu`: where the jobs of a model will compute. No card is looked for, as the login node has none.

        Args:
            wanted: The setting `device`. `auto` takes a card if the options mention GPUs, or else if the jobs'
                partition has some and torch is built to use them.
            kind: The model's class.
        """
        if not (kind.uses_gpu and re.fullmatch(r"auto|cuda(:\d+)?", wanted)):
            return choose_devices(wanted, kind)[0]  # the CPU, with the usual warning, or the usual refusal
        if wanted == "auto" and not self.mentions_gpus:
            nodes = self._nodes_for(self._shared)
            return "cuda" if any(node.gpus for node in nodes) and _is_torch_built_for_gpus() else "cpu"
        self._partition_with_gpus()  # so that a refusal comes before anything is written
        if not _is_torch_built_for_gpus():
            _warn_once_of_torch()
        return "cuda"

    def request(self, script: str, *, on_gpu: bool, rounds: int = 1) -> list[str]:
        """The options for a job of a `script`, which is to have time for this many `rounds` of its work."""
        given = self._gpu_options() if on_gpu else self._cpu_options
        nodes = self._nodes_for(given)
        if on_gpu:
            defaults = _to_feed_gpus(given, nodes)
        else:
            memory = _MEMORY_TO_UPSCALE_ON_A_CPU if script == "upscale" else _MEMORY_ON_A_CPU
            defaults = [Option("cpus-per-task", "1"), Option("mem", memory)]
        return as_words([*defaults, Option("time", self._time_limit(script, rounds, nodes)), *given])

    def _gpu_options(self) -> list[Option]:
        partition = self._partition_with_gpus()
        return [*self._shared, *self._gpu_only, *([Option("partition", partition)] if partition else [])]

    def _partition_with_gpus(self) -> str:
        """Those of the named partitions that have GPUs. With none named: '' for the default, or else the only one."""
        options = [*self._shared, *self._gpu_only]
        named = last_of(options, "partition")
        if not self._node_kinds:
            return named
        available = _partitions([node for node in self._node_kinds if node.gpus])
        suitable = _partitions([node for node in self._nodes_for(options) if node.gpus])
        if suitable:
            return ",".join(suitable) if named else ""
        if not available:
            raise UserError("A GPU was asked for, but this cluster has none. Use the device cpu.")
        if named or len(available) > 1:
            raise UserError(
                f"A GPU was asked for, but {f'the partition {named}' if named else 'the default partition'} has none. "
                f"Use the device cpu, or --gpu-sbatch='--partition=NAME' with one of: {listing(available)}."
            )
        return available[0]

    @cached_property
    def _cpu_options(self) -> list[Option]:
        options = [option for option in self._shared if not option.is_for_gpus]
        named = last_of(options, "partition").split(",")
        plain_nodes = [node for node in self._node_kinds if not node.gpus]
        gpu_partitions = set(_partitions(self._node_kinds)) - set(_partitions(plain_nodes))
        if gpu_partitions.intersection(named):
            others = [name for name in named if name not in gpu_partitions]
            if others:
                options.append(Option("partition", ",".join(others)))
            elif any(node.is_default for node in plain_nodes):
                options = [option for option in options if option.name != "partition"]
                if not last_of(self._cpu_only, "partition"):
                    log.info("Jobs without a GPU go to the default partition, unless --cpu-sbatch names another")
        return [*options, *self._cpu_only]

    @cached_property
    def _node_kinds(self) -> list[NodeKind]:
        return cluster.node_kinds()

    @cached_property
    def _accounting_time_limits(self) -> list[int]:
        return cluster.accounting_time_limits()

    def _nodes_for(self, options: Sequence[Option]) -> list[NodeKind]:
        """The nodes of the partitions that `options` name, or else of the default one."""
        named = last_of(options, "partition")
        return [node for node in self._node_kinds if (node.partition in named.split(",") if named else node.is_default)]

    def _time_limit(self, script: str, rounds: int, nodes: Sequence[NodeKind]) -> str:
        """The script's own limit for each round, but never so much that the job would wait for ever."""
        own = cluster.minutes_in(re.findall(r"--time=(\S+)", script_file(script).read_text())[0])
        limits = [own * rounds, *(node.most_minutes for node in nodes)]
        if rounds > 1:  # Slurm does not tell which of these applies, so any is heeded that allows one round
            limits += [minutes for minutes in self._accounting_time_limits if minutes >= own]
        hours, minutes = divmod(int(min(limits)), 60)
        return f"{hours}:{minutes:02}:00"


def _to_feed_gpus(given: Sequence[Option], nodes: Sequence[NodeKind]) -> list[Option]:
    """One card, and cores and memory for as many as are `given`, within a card's share of any of the `nodes`."""
    count = last_of(given, *GPU_COUNTS).rpartition(":")[2]
    is_part_of_a_card = re.search("mps|shard", last_of(given, GPU_GRES))
    cards = int(count) if count.isdigit() and not is_part_of_a_card else 1
    cores, megabytes = _CORES_FOR_A_GPU, _MEGABYTES_FOR_A_GPU
    for node in nodes:
        if node.gpus:
            cores = min(cores, max(1, node.cores // node.gpus))
            megabytes = min(megabytes, int(_SHARE_OF_MEMORY_FOR_JOBS * node.megabytes / node.gpus))
    return [
        Option(GPU_GRES, "gpu:1"),
        Option("cpus-per-task", str(cards * cores)),
        Option("mem", f"{cards * megabytes}M"),
    ]


def _partitions(nodes: Sequence[NodeKind]) -> list[str]:
    return list(dict.fromkeys(node.partition for node in nodes))


@cache
def _warn_once_of_torch() -> None:
    log.warning("This torch is not built for GPUs, so the jobs that get one will fail. Install torch for CUDA.")


def _is_torch_built_for_gpus() -> bool:
    import torch

    return torch.backends.cuda.is_built()

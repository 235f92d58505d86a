"""Work as a list of idempotent tasks, run over local processes."""

import ctypes
import logging
import os
import platform
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def cpu_count() -> int:
    """The cores that this process may use, within any limit set by Slurm, a container or an affinity mask."""
    import joblib

    cores = joblib.cpu_count()
    return min(cores, int(os.environ.get("SLURM_CPUS_PER_TASK", cores)))


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks in this process. Mapping each one afresh costs a fit a third of its time."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        for option in (trim_threshold, mmap_threshold):
            ctypes.CDLL(None).mallopt(option, 2**28)


def in_processes(work: Callable[[Item], Result], items: Sequence[Item], workers: int) -> Iterator[Result]:
    """Yield `work(item)` for each item, in order, from up to `workers` processes that share the cores."""
    workers = min(workers, len(items))
    if workers <= 1:
        yield from map(work, items)
        return
    import joblib

    setup = (os.getpid(), logging.getLogger("fluxnets").getEffectiveLevel())
    with joblib.parallel_config("loky", inner_max_num_threads=max(1, cpu_count() // workers)):
        pool = joblib.Parallel(workers, return_as="generator", batch_size=1, initializer=_start_worker, initargs=setup)
        yield from pool(joblib.delayed(work)(item) for item in items)


def _start_worker(parent: int, log_level: int) -> None:
    def exit_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    # A worker that outlived a killed command would keep its cores and its locks.
    threading.Thread(target=exit_with_parent, daemon=True).start()
    keep_freed_memory()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("fluxnets").setLevel(log_level)

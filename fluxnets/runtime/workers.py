"""Work shared over local processes."""

import atexit
import ctypes
import gc
import itertools
import logging
import multiprocessing
import os
import platform
import re
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from fluxnets.errors import UserError
from fluxnets.runtime import imports

ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
_YOUNG_COLLECTIONS_PER_FULL = 300  # importing torch and Lightning sets off some 150; Python's default is 10
_MODEST_MEMORY = 8 * 2**30  # bytes, assumed of a machine that does not tell
_worker_number = 0  # of this process


def parse_shard(text: str) -> tuple[int, int]:
    """The index and the number of shards in a `text` such as '0/8'."""
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or int(match[1]) >= int(match[2]):
        raise UserError(f"'{text}' is not a shard. Write I/N with I from 0 to N - 1, such as 0/8.")
    return int(match[1]), int(match[2])


def cpu_count() -> int:
    """The cores that this process may use, within any limit set by Slurm, a container or an affinity mask."""
    import joblib

    cores = joblib.cpu_count()
    allotted = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE") or cores
    return min(cores, int(allotted))


def memory_limit() -> int:
    """The bytes that this process and its workers may use together: the machine's, or Slurm's allotment."""
    counts = {"NODE": 1, "CPU": cpu_count(), "GPU": int(os.environ.get("SLURM_GPUS_ON_NODE", 1))}
    megabytes = [count * int(os.environ.get(f"SLURM_MEM_PER_{unit}", 0)) for unit, count in counts.items()]
    if any(megabytes):  # a job may have inherited another of these from the one that submitted it
        return min(filter(None, megabytes)) * 2**20
    if not hasattr(os, "sysconf"):  # on Windows
        return _MODEST_MEMORY
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):  # outside a container the file is absent, or says "max"
        return min(installed, int(Path("/sys/fs/cgroup/memory.max").read_bytes()))
    return installed


def keep_freed_memory() -> None:
    """Have glibc reuse blocks of up to 256 MiB in this process. Mapping each afresh costs a fit a third of its time."""
    if platform.libc_ver()[0] == "glibc":
        for option in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, 2**28)


def tune_own_process() -> None:
    """Set up the memory of a command or a worker. A notebook's process is not ours, and is left as it is.

    Searching all of torch's objects for garbage, during imports and again at the exit, would take nearly a second.
    """
    keep_freed_memory()
    gc.set_threshold(*gc.get_threshold()[:2], _YOUNG_COLLECTIONS_PER_FULL)
    atexit.register(gc.freeze)


def in_processes(work: Callable[[ItemT], ResultT], items: Sequence[ItemT], workers: int) -> Iterator[ResultT]:
    """Yield `work(item)` for each item, in order.

    Args:
        work: A function that can be pickled, as must its arguments and results.
        items: Its arguments.
        workers: The most processes to use. They share the cores. With one, the work is done in this process.
    """
    workers = min(workers, len(items))
    if workers <= 1:
        yield from map(work, items)
        return
    import joblib

    setup = (_WORKER_NUMBERS, os.getpid(), Path.cwd(), logging.getLogger("fluxnets").getEffectiveLevel())
    threads = max(1, cpu_count() // workers)
    with _safe_path_for_children(), joblib.parallel_config("loky", inner_max_num_threads=threads):
        pool = joblib.Parallel(workers, return_as="generator", batch_size=1, initializer=_start_worker, initargs=setup)
        with _explaining_kills():
            yield from pool(joblib.delayed(work)(item) for item in items)


def can_fork() -> bool:
    """Whether this process may be copied. Another thread, as a notebook has, might hold a lock that the copy needs."""
    others = set(threading.enumerate()) - {threading.main_thread()}
    are_zarrs = all(thread.name.startswith(("zarr_", "asyncio_")) for thread in others)  # Zarr starts these anew
    return sys.platform == "linux" and are_zarrs and not multiprocessing.current_process().daemon


@contextmanager
def in_forks(work: Callable[[ItemT], ResultT], items: Sequence[ItemT], workers: int) -> Iterator[Iterator[ResultT]]:
    """Give the results of `in_processes` from copies of this process, which have no imports to repeat.

    It needs `can_fork`. A copy can use no GPU, and computes on one thread, since OpenMP's others are not copied.
    """
    earlier_children = set(multiprocessing.active_children())
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_fork, (os.getpid(),)) as pool:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".* is multi-threaded, use of fork")
                results = pool.map(work, items)
            with _explaining_kills():
                yield results
        except BaseException:
            for child in set(multiprocessing.active_children()) - earlier_children:
                child.kill()  # the pool would wait for its work
            raise


def _start_fork(parent: int) -> None:
    from threadpoolctl import threadpool_limits

    threadpool_limits(1)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends it
    threading.Thread(target=_exit_with, args=[parent], daemon=True).start()
    tune_own_process()


@contextmanager
def _explaining_kills() -> Iterator[None]:
    try:
        yield
    except BrokenExecutor as error:
        raise UserError(
            "A worker process was killed, most likely for lack of memory. Run again with fewer workers."
        ) from error


def device_of_worker(devices: Sequence[str]) -> str:
    """The one of `devices` that this process is to use. Workers are dealt them in turn."""
    return devices[_worker_number % len(devices)]


class _WorkerNumbers:
    """An argument that arrives in each new worker as that worker's number.

    joblib takes one set of arguments for all its workers, but pickles it anew for each one that it starts.
    """

    _numbers = itertools.count()

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (next(self._numbers),)


_WORKER_NUMBERS = _WorkerNumbers()  # joblib keeps its workers between calls only if their arguments are the same


def _start_worker(number: int, parent: int, working_folder: Path, log_level: int) -> None:
    global _worker_number
    _worker_number = number
    os.chdir(working_folder)  # as an argument, it also ends the workers that were started in another folder
    threading.Thread(target=_exit_with, args=[parent], daemon=True).start()
    tune_own_process()
    imports.allow_working_folder()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("fluxnets").setLevel(log_level)


def _exit_with(parent: int) -> None:
    """A worker that outlived a killed command would keep its cores and its locks."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


@contextmanager
def _safe_path_for_children() -> Iterator[None]:
    """A worker starts as `python -m`, which would otherwise look for its libraries in the working folder first."""
    was_set = os.environ.get("PYTHONSAFEPATH")
    os.environ["PYTHONSAFEPATH"] = was_set or "1"
    try:
        yield
    finally:
        if not was_set:
            os.environ.pop("PYTHONSAFEPATH", None)

"""A list of idempotent tasks kept in a folder: what each must leave behind, and how it is getting on."""

import os
import re
import socket
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from operator import call
from pathlib import Path
from typing import Any, Literal, NamedTuple

from fluxnets.errors import UserError
from fluxnets.runtime import locks, progress, storage
from fluxnets.runtime.workers import in_processes

State = Literal["done", "running", "queued", "failed", "to do"]


@dataclass(frozen=True)
class Task:
    """A unit of work that may be killed and done again.

    Attributes:
        stage: A task may need any task of a stage that comes earlier in its list.
        label: What `fluxnets status` calls it.
        outputs: The task is done once all these paths exist. They are relative to the list's root.
        keys: Whatever else tells it from the other tasks. It is stored as JSON.
    """

    stage: str
    label: str
    outputs: Sequence[str]
    keys: dict[str, Any] = field(default_factory=dict)

    def is_done(self, root: Path) -> bool:
        """Whether all its outputs exist under `root`."""
        return all((root / output).exists() for output in self.outputs)


class TaskProgress(NamedTuple):
    """The state of a task, the reason for it, and the Slurm array task that last started it, if any."""

    state: State
    why: str = ""
    job: str = ""


@dataclass(frozen=True)
class TaskList:
    """The tasks of the folder `root`, numbered from 0.

    The list lies in `root/tasks`, beside a note for each task that has been started and has not succeeded.
    """

    root: Path

    @property
    def file(self) -> Path:
        return self.root / "tasks" / "list.json"

    @cached_property
    def tasks(self) -> list[Task]:
        return [Task(**entry) for entry in storage.read_json(self.file)]

    def write(self, listed: Sequence[Task], draft: Path | None = None) -> None:
        """Write the `listed` tasks to the list's file, or to a `draft` of that file."""
        storage.write_json(draft or self.file, [asdict(task) for task in listed])

    def lock(self, number: int) -> AbstractContextManager[None]:
        """The lock that is held while task `number` is being done."""
        return locks.lock(self.lock_path(number))

    def lock_path(self, number: int) -> Path:
        """The path that stands for task `number` in its lock."""
        return self._note(number)

    def is_finished(self, task: Task) -> bool:
        """Whether a `task` of the list has no more to do."""
        return task.is_done(self.root)

    def is_done(self, number: int) -> bool:
        """Whether task `number` has left all its outputs."""
        return self.is_finished(self.tasks[number])

    def progress(self, number: int) -> TaskProgress:
        """What the folder tells of task `number`. A killed task has left a note, and nobody holds its lock."""
        # The task may finish at any moment, so each conclusion is preceded by another look at its outputs.
        if self.is_done(number):
            return TaskProgress("done")
        try:
            note = storage.read_json(self._note(number))
        except FileNotFoundError:
            return TaskProgress("done" if self.is_done(number) else "to do")
        if locks.is_locked(self.lock_path(number)):
            return TaskProgress("running", f"on {note['host']}", note["job"])
        if self.is_done(number):
            return TaskProgress("done")
        return TaskProgress("failed", note.get("error") or f"killed on {note['host']}", note["job"])

    def attempt(self, number: int, work: Callable[[], None]) -> None:
        """Call `work` unless task `number` is done. A second process given the same task waits, then finds it done."""
        self._attempt(number, self.tasks[number], work, keep_going=False)

    def attempt_all(
        self, work: Mapping[int, Callable[[], None]], workers: int, what: str, *, keep_going: bool = True
    ) -> None:
        """Do tasks over local processes.

        Args:
            work: For each task's number, a function that does it and that can be pickled.
            workers: The most processes to use.
            what: The title of the progress bar.
            keep_going: Do the other tasks after one has failed, and then raise one error for all. If false, the first
                failure is raised as it is.
        """
        unread = replace(self)  # a copy that has not read the list, which each worker would otherwise be sent
        attempts = [partial(unread._attempt, number, self.tasks[number], work[number], keep_going) for number in work]
        causes = progress.track(in_processes(call, attempts, workers), what, len(work))
        self.raise_failures(dict(zip(work, causes, strict=True)))

    def raise_failures(self, causes: Mapping[int, str]) -> None:
        """Raise one error for all attempts that failed. `causes` has each one's number, with no text for a success."""
        if failed := [number for number, cause in causes.items() if cause]:
            first = failed[0]
            raise UserError(
                f"Task {first} ({self.tasks[first].label}) failed: {causes[first]}\n"
                f"{len(failed)} of {len(causes)} tasks failed. The details are in {self.file.parent}. "
                "The same command repeats only what is unfinished."
            )

    def wait_for_locks(self, numbers: Iterable[int]) -> None:
        """Return once each of these tasks that was started before has had its lock free.

        The lock of a process that was killed on another node must be watched for minutes, so all are watched at once.
        """

        def wait(number: int) -> None:
            with suppress(OSError, UserError), self.lock(number):  # the task's own attempt will report any error
                pass

        started = [number for number in numbers if self._note(number).exists()]
        threads = [threading.Thread(target=wait, args=[number], daemon=True) for number in started]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    @contextmanager
    def attempting(self, number: int, task: Task) -> Iterator[bool]:
        """Hold the lock of the `task` of this `number`, and yield whether it is still to do. A failure is noted.

        Take several in the order of their numbers, or two processes may wait for each other.
        """
        with self.lock(number):
            is_to_do = not self.is_finished(task)
            with _noting(self._note(number)) if is_to_do else nullcontext():
                yield is_to_do
            self._note(number).unlink(missing_ok=True)

    def _attempt(self, number: int, task: Task, work: Callable[[], None], keep_going: bool) -> str:
        """Return the cause of a failure if told to `keep_going`, and else raise it."""
        try:
            with self.attempting(number, task) as is_to_do:
                if is_to_do:
                    work()
        except Exception as error:
            if not keep_going:
                raise
            return cause_of(error)
        return ""

    def _note(self, number: int) -> Path:
        return self.root / "tasks" / f"{number}.json"


def parse_task_numbers(text: str) -> list[int]:
    """The numbers in a `text` such as '3', '0-7' or '0,3,5-7'. A span includes its last."""
    numbers: list[int] = []
    for span in text.split(","):
        match = re.fullmatch(r"(\d{1,6})(?:-(\d{1,6}))?", span.strip())
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise UserError(f"'{text}' names no tasks. Write a number from 0, or several such as 0-7 or 0,3,5-7.")
        numbers += range(int(match[1]), int(match[2] or match[1]) + 1)
    return numbers


@contextmanager
def _noting(path: Path) -> Iterator[None]:
    """Note at `path` where the work runs and, if it fails, why."""
    slurm_ids = [os.environ.get(name) for name in ("SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID")]
    note = {"host": socket.gethostname(), "job": "_".join(filter(None, slurm_ids))}
    storage.write_json(path, note)
    try:
        yield
    except Exception as error:
        with suppress(OSError):  # a full disk must not hide the error that it caused
            storage.write_json(path, {**note, "error": cause_of(error), "traceback": traceback.format_exc()})
        raise


def cause_of(error: Exception) -> str:
    """What to tell a user of the `error` that ended a task."""
    return str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"

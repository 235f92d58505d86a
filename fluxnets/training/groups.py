"""A group is tasks that are done in one process, so that their networks train together. Each card has one group.

A task is written as a generator, a `fits.Work`. It runs up to where its network is ready to train, yields that fit, and
is resumed once the fit has ended. It holds its lock and its log all the while, and fails on its own.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

from fluxnets.runtime.tasks import Task, TaskList, cause_of
from fluxnets.runtime.workers import device_of_worker
from fluxnets.training import fits, scoring
from fluxnets.training.setups import Setup


@dataclass(frozen=True)
class TaskGroup:
    """Some tasks of one stage.

    Attributes:
        task_list: The list that they are from.
        tasks: By number, each task with its setup.
        devices: Those of all workers. The process that does the group takes its own.
        at_once: The most fits that train together. When one ends, the next task begins.
    """

    task_list: TaskList
    tasks: Mapping[int, tuple[Task, Setup]]
    devices: Sequence[str]
    at_once: int = 1

    def attempt(self) -> dict[int, str]:
        """Do the tasks that are not done. Returns, by number, why each has failed; for a success, no text."""
        errors = self.errors_of_attempt()
        return {number: cause_of(errors[number]) if number in errors else "" for number in self.tasks}

    def errors_of_attempt(self) -> dict[int, Exception]:
        """As `attempt`, with the errors themselves, which may not survive the way to another process."""
        waiting = deque(sorted(self.tasks))  # with locks taken in order, two groups cannot wait for each other
        training: dict[int, Any] = {}
        errors = {}
        self.task_list.wait_for_locks(waiting)
        with ExitStack() as stack:  # an interruption closes each task, which gives back its lock
            works = {number: stack.enter_context(closing(self._work(number))) for number in waiting}
            while waiting or training:
                ended = [number for number, fit in training.items() if fit.has_ended]
                if not ended and not (waiting and len(training) < self.at_once):
                    _train_until_one_ends(list(training.values()))
                    continue
                number = ended[0] if ended else waiting.popleft()
                training.pop(number, None)
                try:
                    training[number] = next(works[number])
                except StopIteration:
                    pass
                except Exception as error:
                    errors[number] = error
        return errors

    def _work(self, number: int) -> fits.Work[None]:
        (task, setup), device = self.tasks[number], device_of_worker(self.devices)
        with self.task_list.attempting(number, task) as is_to_do:
            if not is_to_do:
                return
            if task.stage == "search":
                yield from fits.run_trial(setup, device, task.keys["trial"], task.keys["fold"])
            elif task.stage == "folds":
                yield from fits.run_fold(setup, device, task.keys["rank"], task.keys["fold"])
            else:
                scoring.score_run(setup, device)


def _train_until_one_ends(network_fits: Sequence[Any]) -> None:
    """An error that is no single fit's, such as that of a card which has failed, ends them all."""
    from fluxnets.models.neural import fitting  # Lightning takes seconds to import, and only networks need it

    try:
        fitting.train_until_one_ends(network_fits)
    except Exception as error:
        for fit in network_fits:
            fit.error = error

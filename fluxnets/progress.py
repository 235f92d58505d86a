"""Progress: a bar on a terminal, plain periodic lines in a batch log."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

log = logging.getLogger(__name__)
Item = TypeVar("Item")
_SECONDS_BETWEEN_LINES = 30


def track(items: Iterable[Item], what: str, total: int) -> Iterator[Item]:
    """Yield `items`, showing how many of `total` are done."""
    if sys.stderr.isatty():
        from rich import console, progress

        yield from progress.track(items, what, total, console=console.Console(stderr=True), transient=True)
        return
    started = shown = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if time.monotonic() - shown > _SECONDS_BETWEEN_LINES:
            shown = time.monotonic()
            log.info("%s: %d of %d after %.0f s", what, done, total, shown - started)

"""The longer product. It is made in a hidden folder of the earlier one, and takes its place only once it is whole."""

import logging
import os
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fluxnets.errors import UserError, name_taken
from fluxnets.grids.store import ForcingStore
from fluxnets.runtime import contents, storage
from fluxnets.runtime.contents import Checksum
from fluxnets.runtime.locks import is_locked, lock
from fluxnets.runtime.tasks import TaskList
from fluxnets.upscaling.extending.checkpoint import CannotGoOn
from fluxnets.upscaling.folder import ProductFolder
from fluxnets.upscaling.grid import Tile
from fluxnets.upscaling.settings import LONGER_PRODUCT
from fluxnets.upscaling.writer import TileMarker

log = logging.getLogger(__name__)


def can_extend(earlier: Mapping[str, Any], made_from: Mapping[str, Any], forcing: ForcingStore) -> bool:
    """Whether `made_from` differs from that of an `earlier` product only by grown `forcing`, a later end, or both."""
    if made_from == earlier or made_from != {**earlier, "forcing": forcing.fingerprint, "period": made_from["period"]}:
        return False
    (earlier_start, earlier_end), (start, end) = (each["period"].split(" to ") for each in (earlier, made_from))
    is_same_store = earlier["forcing"] == forcing.fingerprint or forcing.grew_from(earlier["forcing"])
    return is_same_store and start == earlier_start and end >= earlier_end  # ISO times sort as text


def end_killed_replacement(path: Path) -> None:
    """Put the product `path` in order, if a kill came just as a longer one took its place."""
    if any(storage.beside(path.resolve(), role).exists() for role in ("old", "trash")):
        with lock(path):
            storage.recover(path)


@dataclass(frozen=True)
class ProductExtension:
    """The work of replacing a finished product with a longer one.

    Attributes:
        earlier: The finished product, with the longer one's repair command.
        earlier_made_from: All that its values depend on.
        made_from: And those of the longer one.
    """

    earlier: ProductFolder
    earlier_made_from: dict[str, Any]
    made_from: dict[str, Any]

    @property
    def longer(self) -> ProductFolder:
        """Where the longer product is made. An attempt at any other has another folder, so they never mix."""
        within = LONGER_PRODUCT.format(attempt=storage.fingerprint(self.made_from))
        return replace(self.earlier, path=self.earlier.path / within)

    @property
    def is_done(self) -> bool:
        """Whether the longer product has taken the earlier one's place. Another shard may do that at any moment."""
        return self.earlier.is_made_from(self.made_from)

    @contextmanager
    def beginning(self) -> Iterator[None]:
        """Hold the product's lock while the longer one is laid out. Any outgrown attempt is dropped."""
        with lock(self.earlier.path):
            if not self.is_done:
                if not self.earlier.is_made_from(self.earlier_made_from):
                    raise UserError(f"Another command has just changed {self.earlier.path}. Run this one again.")
                self._attempt.mkdir(parents=True, exist_ok=True)
                for outgrown in set(self._attempt.parent.iterdir()) - {self._attempt}:
                    shutil.rmtree(outgrown, ignore_errors=True)
            yield

    def earlier_files(self, tile: Tile) -> dict[str, Checksum]:
        """The files of `tile` in the earlier product, all read and found whole; or else `CannotGoOn`."""
        record, marker = contents.read(self.earlier.path), self.earlier.marker(tile)
        marker_name = marker.relative_to(self.earlier.path).as_posix()
        if record is None or marker_name not in record:
            raise CannotGoOn("the forcing has gained land")
        needed = [marker_name, ".zattrs", ".zgroup", ".zmetadata"]
        done = TileMarker.load(marker)
        if done is None or record.damaged(needed) or not self.earlier.has_tile(tile):
            raise CannotGoOn("the earlier product was damaged")
        return done.chunks

    def note(self, tile: Tile, outcome: str) -> None:
        """Keep the `outcome` of `tile` for the log of whichever process finishes the product."""
        storage.write_text(self._attempt / "notes" / tile.name, outcome)

    def note_fresh_start(self, tile: Tile, reason: CannotGoOn) -> None:
        """Note the `reason` why `tile` does not go on from its saved state."""
        self.note(tile, f"were computed from the start, since {reason}")

    def finish(self, groups: Sequence[str], tiles: Sequence[Tile]) -> bool:
        """Put the longer product in the earlier one's place if all its `tiles` are there, and return whether it is."""
        with lock(self.earlier.path):
            if self.is_done:
                shutil.rmtree(self._attempt, ignore_errors=True)  # a shard that came late may have left a note there
                return True
            if not self.longer.finish(groups, tiles):
                return False
            outcomes = Counter(note.read_text(encoding="utf-8") for note in self._attempt.glob("notes/[0-9]*"))
            self._wait_for_tasks(len(tiles))
            self._replace_earlier()
        log.info("Extended %s, which now runs from %s", self.earlier.path, self.made_from["period"])
        for outcome, count in outcomes.most_common():
            log.info("  %d of %d tiles %s", count, len(tiles), outcome)
        return True

    @property
    def _attempt(self) -> Path:
        return self.longer.path.parent

    def _wait_for_tasks(self, count: int) -> None:
        """A shard that has just marked its last tile may still hold that task's lock, which must not be moved."""
        tasks = TaskList(self.longer.path)
        for number in range(count):
            if is_locked(tasks.lock_path(number)):
                with tasks.lock(number):
                    pass

    def _replace_earlier(self) -> None:
        """As `storage.atomic` does. That would delete the longer product if it were interrupted."""
        path = self.earlier.path.resolve()
        old, within = storage.beside(path, "old"), self.longer.path.relative_to(self.earlier.path)
        self.earlier.shards_file.unlink(missing_ok=True)  # it is ours, but is not recorded
        for name in contents.foreign_files(path):
            if os.path.lexists(path / within / name):
                raise name_taken(path / name)
        try:
            path.rename(old)
            (old / within).rename(path)
        finally:
            storage.recover(path)

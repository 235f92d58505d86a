"""Decoded chunks of a forcing store, kept so that the next block of time and the neighbouring tiles find them."""

import math
import threading
from collections import OrderedDict
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
import zarr

from fluxnets.runtime.contents import CheckedStore, Checksum

_LEAST_KEPT_VALUES = 2**19  # over each area: a year of days then stays whole, for its spin-up and for itself
Index = np.ndarray | slice


class _AxisPart(NamedTuple):
    chunk: int  # its number along the axis
    within: Index  # the positions there
    target: slice  # and among those that are read


class ChunkCache:
    """Reads an `array` `(time, lat, lon)` for any number of threads, which move through time together.

    Over each chunk's area it keeps the chunks last used: as many as two of the longest reads so far could touch, since
    some tiles read the next block while others still read this one.
    """

    def __init__(self, array: zarr.Array) -> None:
        self.array, self._chunk_shape = array, array.chunks
        self._depth = max(1, _LEAST_KEPT_VALUES // math.prod(array.chunks))
        self._areas: dict[tuple[int, int], tuple[threading.Lock, OrderedDict[int, np.ndarray]]] = {}

    def read(self, first: int, stop: int, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Float32 `(time, rows, columns)` at the positions `first` to `stop - 1` in time."""
        length, height, width = self._chunk_shape
        self._depth = max(self._depth, math.ceil(2 * (stop - first) / length) + 1)
        values = np.empty((stop - first, len(rows), len(columns)), np.float32)
        times = _by_chunk(np.arange(first, stop), length)
        for time, row, column in product(times, _by_chunk(rows, height), _by_chunk(columns, width)):
            chunk = self._chunk(time.chunk, row.chunk, column.chunk)
            values[time.target, row.target, column.target] = chunk[time.within, row.within][:, :, column.within]
        return values

    def _chunk(self, time: int, row: int, column: int) -> np.ndarray:
        lock, kept = self._areas.setdefault((row, column), (threading.Lock(), OrderedDict()))
        with lock:
            if time not in kept:
                if len(kept) >= self._depth:
                    kept.popitem(last=False)
                kept[time] = decode_chunk(self.array, (time, row, column))
            kept.move_to_end(time)
            return kept[time]


def _by_chunk(positions: np.ndarray, size: int) -> list[_AxisPart]:
    """The `positions` along an axis, in parts that each lie in one chunk of this `size`."""
    numbers, within = np.divmod(positions, size)
    bounds = [0, *(np.flatnonzero(numbers[1:] != numbers[:-1]) + 1), len(positions)]
    return [_AxisPart(int(numbers[low]), as_slice(within[low:end]), slice(low, end)) for low, end in pairwise(bounds)]


def as_slice(index: np.ndarray) -> Index:
    """Consecutive positions as a slice, which is read faster."""
    return slice(index[0], index[-1] + 1) if (index[1:] - index[:-1] == 1).all() else index


def decode_chunk(array: zarr.Array, numbers: tuple[int, ...]) -> np.ndarray:
    """`array.blocks[numbers]`, perhaps with padding at the far ends.

    Zarr passes every read through one thread of its own, and copies it once more. So a chunk that is stored the usual
    way, and is as the store's record has it, is decoded here. Zarr deals with any other, and names the damage.
    """
    store, metadata = array.store, array.metadata
    if metadata.zarr_format == 2 and metadata.compressor and not metadata.filters and isinstance(store, CheckedStore):
        key = f"{array.path}/{metadata.encode_chunk_key(numbers)}"
        file = store.root / key
        if file.is_file():
            content = file.read_bytes()
            if store.contents is None or store.contents.get(key) == Checksum.from_bytes(content):
                values = np.frombuffer(metadata.compressor.decode(content), array.dtype)
                return values.reshape(array.chunks, order=metadata.order)
        elif store.contents is not None and key not in store.contents:  # it never had a value, as at sea
            return np.broadcast_to(np.float32(array.fill_value or 0), array.chunks)
    return np.asarray(array.blocks[numbers])

"""A model's state as JSON and plain arrays, so that reading it back runs no code, as unpickling would.

A state may nest numbers, text, None, slices, arrays and tensors in lists, tuples, dictionaries, named tuples and
objects that have only attributes, such as dataclasses. The file names such classes, but never causes one to be imported
or called: the reader must bring them.
"""

import json
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fluxnets.runtime import storage

_SEQUENCES = {"list": list, "tuple": tuple}
_NUMBER_KINDS = "biufcmM"  # of numpy's types: those that are not text, records or objects


class UnpackableState(Exception):
    """A state holds something that cannot be saved, or a class that its reader did not bring."""


@dataclass
class PackedState:
    """A copy of a state.

    Attributes:
        outline: Its nesting, as JSON can hold it. Each part is a plain value, or a list of its kind and its content.
        arrays: Its arrays, named by their content. Equal ones, such as the members' moving averages, are kept once.
        classes: Those that were met in packing it, by name.
    """

    outline: Any = None
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    classes: dict[str, type] = field(default_factory=dict)

    @classmethod
    def pack(cls, state: Any) -> "PackedState":
        """A copy of `state`, or `UnpackableState` if it holds anything but what this module's docstring lists."""
        packed = cls()
        packed.outline = packed._pack(state)
        return packed

    def unpack(self, classes: Mapping[str, type], device: str) -> Any:
        """The state again, with instances of no other `classes`. Tensors that lay on a GPU go to `device`."""
        return self._unpack(self.outline, classes, device)

    def save(self, path: Path, header: Mapping[str, Any]) -> None:
        """Write it as an .npz file, together with a `header` that JSON can hold."""
        text = json.dumps({"header": header, "outline": self.outline})
        with storage.atomic(path) as draft, draft.open("wb") as file:
            np.savez(file, allow_pickle=False, description=np.frombuffer(text.encode(), np.uint8), **self.arrays)

    @classmethod
    def load(cls, path: Path) -> tuple["PackedState", dict[str, Any]]:
        """The state that `save` wrote at `path`, and its header."""
        with np.load(path, allow_pickle=False) as file:
            arrays = dict(file)
        description = json.loads(arrays.pop("description").tobytes())
        return cls(description["outline"], arrays), description["header"]

    def _pack(self, part: Any) -> Any:
        kind, torch = type(part), sys.modules.get("torch")  # a state without tensors need not wait for its import
        if part is None or kind in (bool, int, float, str):
            return part
        if kind is np.ndarray:
            return ["array", self._keep(part)]
        if isinstance(part, np.generic):
            return ["scalar", self._keep(np.asarray(part))]
        if torch and isinstance(part, torch.Tensor) and part.dtype != torch.bfloat16:  # a type that numpy lacks
            return ["tensor", self._keep(part.detach().cpu().numpy()), part.device.type != "cpu"]
        if kind in _SEQUENCES.values():
            return [kind.__name__, *map(self._pack, part)]
        if kind is dict:
            return ["dict", *map(self._pack, part.items())]
        if kind is slice:
            return ["slice", *map(self._pack, (part.start, part.stop, part.step))]
        name = f"{kind.__module__}.{kind.__qualname__}"
        self.classes[name] = kind
        if isinstance(part, tuple) and hasattr(part, "_fields"):
            return ["named tuple", name, self._pack(list(part))]
        has_slots = any(getattr(base, "__slots__", ()) for base in kind.__mro__)
        if kind.__new__ is object.__new__ and hasattr(part, "__dict__") and not has_slots:
            return ["object", name, self._pack(vars(part))]
        raise UnpackableState(name)

    def _keep(self, values: np.ndarray) -> str:
        if values.dtype.kind not in _NUMBER_KINDS:
            raise UnpackableState(f"numpy array of {values.dtype}")
        name = storage.fingerprint(values, values.shape, values.dtype.str)
        self.arrays[name] = values.copy()
        return name

    def _unpack(self, outline: Any, classes: Mapping[str, type], device: str) -> Any:
        if not isinstance(outline, list):
            return outline
        kind, *content = outline
        if kind == "array":
            return self.arrays[content[0]].copy()
        if kind == "scalar":
            return self.arrays[content[0]][()]
        if kind == "tensor":
            name, was_on_gpu = content
            return sys.modules["torch"].tensor(self.arrays[name], device=device if was_on_gpu else "cpu")
        parts = [self._unpack(part, classes, device) for part in content]
        if kind in _SEQUENCES:
            return _SEQUENCES[kind](parts)
        if kind == "dict":
            return dict(parts)
        if kind == "slice":
            return slice(*parts)
        name, values = parts
        if name not in classes:
            raise UnpackableState(name)
        if kind == "named tuple":
            return tuple.__new__(classes[name], values)
        instance: Any = object.__new__(classes[name])
        vars(instance).update(values)
        return instance

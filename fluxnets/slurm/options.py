"""A user's options for sbatch, read as sbatch reads them, so that each can go to the jobs that it suits."""

import os
import re
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from fluxnets.errors import UserError

GPU_GRES = "gres for GPUs"  # not a name of sbatch's: the part of --gres that is not for disks and the like
GPU_COUNTS = (GPU_GRES, "gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task")
_FOR_GPUS = (*GPU_COUNTS, "cpus-per-gpu", "mem-per-gpu", "ntasks-per-gpu", "gpu-bind", "gpu-freq", "gres-flags")
_RESERVED = ("array", "output", "wait", "wrap", "clusters", "dependency", "test-only")
# A job takes one option of each set. sbatch refuses two for memory or for cores.
_ALTERNATIVES = (
    ("mem", "mem-per-cpu", "mem-per-gpu"),
    ("cpus-per-task", "cpus-per-gpu"),
    GPU_COUNTS,
    ("gres",),
    ("partition",),
    ("time",),
)
_KNOWN = {*_FOR_GPUS, *_RESERVED, *(name for names in _ALTERNATIVES for name in names)}
_LETTERS = {
    "a": "array",
    "c": "cpus-per-task",
    "d": "dependency",
    "G": "gpus",
    "M": "clusters",
    "o": "output",
    "p": "partition",
    "t": "time",
    "W": "wait",
}
#: The environment variables that are read here, in the place of sbatch, and the option that each stands for.
VARIABLES = {
    "SBATCH_CPUS_PER_GPU": "cpus-per-gpu",
    "SBATCH_GPU_BIND": "gpu-bind",
    "SBATCH_GPU_FREQ": "gpu-freq",
    "SBATCH_GPUS": "gpus",
    "SBATCH_GPUS_PER_NODE": "gpus-per-node",
    "SBATCH_GPUS_PER_SOCKET": "gpus-per-socket",
    "SBATCH_GPUS_PER_TASK": "gpus-per-task",
    "SBATCH_GRES": "gres",
    "SBATCH_GRES_FLAGS": "gres-flags",
    "SBATCH_MEM_PER_CPU": "mem-per-cpu",
    "SBATCH_MEM_PER_GPU": "mem-per-gpu",
    "SBATCH_MEM_PER_NODE": "mem",
    "SBATCH_PARTITION": "partition",
    "SBATCH_TIMELIMIT": "time",
}


class Option(NamedTuple):
    """An option by its long `name`. One that fluxnets need not understand has no name, and its `value` is its word."""

    name: str
    value: str

    @property
    def is_for_gpus(self) -> bool:
        return self.name in _FOR_GPUS


def read_options(texts: Sequence[str]) -> list[Option]:
    """The options in `texts`, such as `["--account=lab -c 4"]`."""
    try:
        words = [word for text in ([texts] if isinstance(texts, str) else texts) for word in shlex.split(text)]
    except ValueError as error:
        raise UserError(f"Cannot read the sbatch options: {error}.") from error
    options = []
    while words:
        word = words.pop(0)
        name, value = _name_and_value(word)
        if name in _RESERVED:
            raise UserError(f"The sbatch option {word} cannot be passed on, since fluxnets relies on its own.")
        if not name:
            options.append(Option("", word))
            continue
        if not value and (not words or words[0].startswith("-")):
            raise UserError(f"The sbatch option {word} needs a value.")
        value = value or words.pop(0)
        options += _split_gres(value) if name == "gres" else [Option(name, value)]
    return options


def options_in_environment() -> list[Option]:
    """The options that the user has set through `VARIABLES`."""
    given = {name: os.environ.get(variable) for variable, name in VARIABLES.items()}
    return read_options([shlex.quote(f"--{name}={value}") for name, value in given.items() if value])


def last_of(options: Sequence[Option], *names: str) -> str:
    """The value of the last of the `options` that has one of these `names`, or ''."""
    return next((option.value for option in reversed(options) if option.name in names), "")


def as_words(options: Sequence[Option]) -> list[str]:
    """The `options` for sbatch's command line. Of those that are alternatives, the last wins."""
    kept: list[Option] = []
    for option in options:
        replaced = next((names for names in _ALTERNATIVES if option.name in names), ())
        kept = [*(earlier for earlier in kept if earlier.name not in replaced), option]
    gres = ",".join(value for name, value in kept if name in ("gres", GPU_GRES))
    words = [f"--{name}={value}" if name else value for name, value in kept if name not in ("gres", GPU_GRES)]
    return [f"--gres={gres}", *words] if gres else words


def _name_and_value(word: str) -> tuple[str, str]:
    """The long name of the option in `word`, if it is a known one, and any value that is joined to it."""
    if word.startswith("--"):
        start, _, value = word[2:].partition("=")
        # sbatch takes a name in full, or any beginning that only one name has.
        names = [start] if start in _KNOWN else [name for name in _KNOWN if name.startswith(start)]
        return (names[0], value) if len(names) == 1 else ("", "")
    if word.startswith("-"):
        return _LETTERS.get(word[1:2], ""), word[2:]
    return "", ""


def _split_gres(value: str) -> list[Option]:
    entries = [entry for entry in value.split(",") if entry.lower() != "none"]
    cards = [entry for entry in entries if re.match(r"(gres[:/])?(gpu|mps|shard)(:|$)", entry)]
    others = [entry for entry in entries if entry not in cards]
    return [Option(name, ",".join(part)) for name, part in ((GPU_GRES, cards), ("gres", others)) if part]

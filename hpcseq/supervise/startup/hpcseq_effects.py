"""Detecting the side effects of an import that a fork would not reproduce.

A fork shares its parent's open files and temporary folders with every other fork, and gets new
seeds for the global random generators. So a library that touches these must be imported cold.
"""

import gc
import os
import pickle
import random
import stat
import sys
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import hpcseq_internals as internals

_MAX_DRAWS = 500
_unseeded: "weakref.WeakSet[random.Random]" = weakref.WeakSet()


class SideEffectCheck:
    """Watches one import. Create it before the import, and call `end` after it.

    Once the program has run it may have set a seed, and then drawing a number is an effect too.
    """

    def __init__(self, module: str, has_program_run: bool) -> None:
        self._may_draw = not has_program_run
        # What torch keeps open, such as a driver's files, is made to be forked.
        self._watches_files = module.partition(".")[0] != "torch"
        self._states, self._files = _random_states(), _open_files()
        self._temporary_names: list[str] = []
        internals.set_temporary_names(_RecordedNames(self._temporary_names))

    def end(self) -> bool:
        """Stop watching, and return whether the import had such a side effect."""
        internals.set_temporary_names(None)
        states = _random_states()
        if self._may_draw and _follows_from(self._states["random"], states["random"]):
            del states["random"]  # Lightning draws, for one
        for name, state in states.items():
            if name in self._states:
                if state != self._states[name]:
                    return True
            elif _was_seeded(name):
                return True
        return self._watches_files and (
            bool(_open_files() - self._files) or _is_any_left(self._temporary_names)
        )


@contextmanager
def noting_unseeded_generators() -> Iterator[None]:
    """Note each `random.Random()` that is made meanwhile, for `reseed`."""
    seed = random.Random.seed

    def noting(self: random.Random, a: Any = None, version: int = 2) -> None:
        with suppress(TypeError):  # a subclass may be unhashable
            if a is None:
                _unseeded.add(self)
            else:
                _unseeded.discard(self)
        seed(self, a, version)

    random.Random.seed = noting  # type: ignore[method-assign]
    try:
        yield
    finally:
        random.Random.seed = seed  # type: ignore[method-assign]


def has_made_unseeded_numpy_generator() -> bool:
    """Return whether one was made since the last `gc.freeze`. A fork could not reseed it."""
    if not (numpy_random := sys.modules.get("numpy.random")):
        return False
    kind, global_one = numpy_random.SeedSequence, internals.global_seed_sequence()
    return any(
        isinstance(each.entropy, int) and each.entropy >= 2**64  # the system gives 128 bits
        for each in gc.get_objects()
        if type(each) is kind and each is not global_one
    )


def reseed() -> None:
    """In a fork, give new seeds to the generators that a cold start would seed from the system."""
    for generator in _unseeded:  # Python reseeds its global one by itself
        random.Random.seed(generator)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def _random_states() -> dict[str, object]:
    states: dict[str, object] = {"random": random.getstate()}
    with suppress(KeyError, AttributeError):  # not imported, or still being imported
        state = sys.modules["numpy.random"].get_state(legacy=False)
        states["numpy"] = pickle.dumps(state)
    with suppress(KeyError, AttributeError):
        # Read from memory, since a tracer of torch's may be recording operations on tensors.
        state = sys.modules["torch"].default_generator.get_state()
        states["torch"] = sys.modules["ctypes"].string_at(state.data_ptr(), state.numel())
    return states


def _follows_from(before: Any, after: Any) -> bool:
    """Return whether a few hundred draws lead from one state of Python's generator to the other."""
    replay = random.Random(0)
    replay.setstate(before)
    for _ in range(_MAX_DRAWS):
        if replay.getstate() == after:
            return True
        replay.getrandbits(32)
    return False


def _was_seeded(library: str) -> bool:
    """Return whether the import seeded a global generator that did not exist before it."""
    if library == "torch":
        return bool(sys.modules["torch"].initial_seed() < 2**32)  # the system gives 53 bits or more
    return internals.global_seed_sequence() is None


def _open_files() -> set[tuple[int, int]]:
    """Return the descriptor and inode of each open file, socket and pipe.

    A device such as /dev/null has no offset to share, and is left out.
    """
    found = set()
    for descriptor in (int(path.name) for path in Path("/proc/self/fd").iterdir()):
        with suppress(OSError):  # the listing's own is closed by now
            if not stat.S_ISCHR((status := os.fstat(descriptor)).st_mode):
                found.add((descriptor, status.st_ino))
    return found


class _RecordedNames:
    """Replaces `tempfile`'s source of random names, and lists those that it gives out."""

    def __init__(self, names: list[str]) -> None:
        self._names = names

    def __iter__(self) -> "_RecordedNames":
        return self

    def __next__(self) -> str:
        self._names.append(name := os.urandom(4).hex())
        return name


def _is_any_left(temporary_names: list[str]) -> bool:
    return any(any(Path(tempfile.gettempdir()).glob(f"*{name}*")) for name in temporary_names)

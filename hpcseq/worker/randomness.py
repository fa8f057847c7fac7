"""A rank's random generators as plain values, which are quick to take and load without pickles."""

import random
from typing import Any

import numpy as np
import torch

State = dict[str, Any]  # by the generator's name


def capture() -> State:
    numpy_state: Any = np.random.get_state()
    name, keys, *rest = numpy_state
    state = {
        "python": random.getstate(),
        "numpy": (name, keys.tobytes(), *rest),
        "torch": as_bytes(torch.get_rng_state()),
    }
    if torch.cuda.is_initialized():
        state["cuda"] = as_bytes(torch.cuda.get_rng_state())
    return state


def restore(state: State) -> None:
    """Set the generators that `state` holds."""
    if "python" in state:
        version, words, gauss = state["python"]
        random.setstate((version, tuple(words), gauss))
    if "numpy" in state:
        name, keys, *rest = state["numpy"]
        numpy_state: Any = (name, np.frombuffer(keys, np.uint32), *rest)
        np.random.set_state(numpy_state)
    if "torch" in state:
        torch.set_rng_state(as_tensor(state["torch"]))
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state(as_tensor(state["cuda"]))


def changes(before: State, after: State) -> State:
    """Return the states in `after` that differ from those in `before`."""
    return {name: state for name, state in after.items() if before.get(name) != state}


def as_bytes(state: torch.Tensor) -> bytes:
    return state.numpy().tobytes()


def as_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)

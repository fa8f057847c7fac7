"""What can be known of a loader from outside."""

from contextlib import suppress
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset


def parts(loader: object) -> list[Any]:
    """The loader, its dataset and its samplers. Any of them may be None."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    wrapped = getattr(batch_sampler, "batch_sampler", None)  # by accelerate
    samplers = [getattr(owner, "sampler", None) for owner in (loader, batch_sampler, wrapped)]
    return [loader, getattr(loader, "dataset", None), batch_sampler, *samplers]


def generators(loader: object) -> list[torch.Generator]:
    """The generators of the loader's own. Checkpoints depend on their order."""
    found = (getattr(part, "generator", None) for part in parts(loader))
    return [generator for generator in found if isinstance(generator, torch.Generator)]


def length(loader: Any) -> int | None:
    with suppress(TypeError):
        return len(loader)
    return None


def is_stateful(loader: object) -> bool:
    """Whether the loader can save its own place. accelerate's has the methods in any case."""
    return hasattr(loader, "load_state_dict") and getattr(loader, "use_stateful_dataloader", True)


def may_remember_draws(loader: Any) -> bool:
    """Whether a random number drawn for one batch may decide a later one, as in a shuffle buffer.

    torch's own samplers draw all that they need for the first batch.
    """
    if type(loader) is not DataLoader:
        return type(loader) not in (list, tuple, range, torch.Tensor)
    if isinstance(loader.dataset, IterableDataset):
        return not loader.num_workers
    samplers = (part for part in parts(loader)[2:] if part is not None)
    return not all(type(each).__module__.startswith("torch.") for each in samplers)

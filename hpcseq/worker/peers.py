"""The small collectives by which the ranks agree with each other."""

import atexit
import copy
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

Value = TypeVar("Value")
# Longer than the keepers' limits, since they can say which rank is stuck and torch cannot.
COLLECTIVE_TIMEOUT = timedelta(hours=2)


class Peers:
    """All the ranks, in a gloo group of their own, so that a collective never waits for a GPU.

    Making one is a collective, and so is every method: all ranks must call them in the same order.
    With one rank, or with no process group, the methods return at once.
    """

    def __init__(self) -> None:
        has_joined = dist.is_initialized()
        self.rank = dist.get_rank() if has_joined else 0
        self.size = dist.get_world_size() if has_joined else 1
        self.group = None
        self._background: Peers | None = None
        if self.size > 1:
            self.group = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
        atexit.register(self._destroy_group)

    @property
    def in_background(self) -> "Peers":
        """The same ranks, for collectives in another thread. The first use is a collective."""
        # One rank gets a group too. Given none, torch would take the training's, maybe NCCL's.
        has_joined = dist.is_initialized() and dist.get_world_size() == self.size
        if has_joined and not self._background:
            self._background = copy.copy(self)
            self._background.group = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
        return self._background or self

    def any(self, flag: bool) -> bool:
        """Return whether the flag is set on some rank."""
        return bool(self.all_reduce_max(flag)[0])

    def all_reduce_max(self, *values: int) -> list[int]:
        """Return, for each value, the highest that any rank has."""
        if self.size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.int64, device="cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self.group)
        return tensor.tolist()

    def broadcast_flag(self, flag: bool) -> bool:
        """Return rank 0's flag. It sends one byte, at a fraction of the cost of an all-reduce."""
        if self.size == 1:
            return flag
        tensor = torch.tensor([flag], dtype=torch.uint8, device="cpu")
        dist.broadcast(tensor, src=0, group=self.group)
        return bool(tensor)

    def broadcast(self, value: Value) -> Value:
        """Return rank 0's value."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, src=0, group=self.group)
        return values[0]

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's value on rank 0, and a list of None on the other ranks."""
        if self.size == 1:
            return [value]
        values = [None] * self.size
        dist.gather_object(value, values if self.rank == 0 else None, dst=0, group=self.group)
        return values

    def all_gather(self, value: Value) -> list[Value]:
        """Return every rank's value."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def _destroy_group(self) -> None:
        if self._background:
            self._background._destroy_group()  # noqa: SLF001 - of the same class
        # gloo's threads abort the process if they still hold a tensor when the interpreter ends.
        if self.group is not None and dist.is_initialized():
            with suppress(ValueError):  # it was destroyed with an earlier default group
                # Never NCCL's group, which would wait for peers that may be dead.
                dist.destroy_process_group(None if dist.get_backend() == "gloo" else self.group)
        self.group = None

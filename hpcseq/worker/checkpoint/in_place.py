"""Notices a write to tensors that a step snapshot has left in place."""

from operator import attrgetter
from typing import NamedTuple

from torch import Tensor

from hpcseq.worker import torch_internals
from hpcseq.worker.checkpoint import checksums, state
from hpcseq.worker.checkpoint.checksums import Checksum


class Addresses(NamedTuple):
    """Where each of some tensors starts, and its size in bytes."""

    starts: list[int]
    sizes: list[int]

    @classmethod
    def of(cls, tensors: list[Tensor]) -> "Addresses":
        try:
            starts = list(map(Tensor.data_ptr, tensors))
            return cls(starts, list(map(attrgetter("nbytes"), tensors)))
        except RuntimeError:  # some tensor has no storage, as when it is sparse
            sizes = [each.nbytes if checksums.is_plain(each) else 0 for each in tensors]
            return cls(list(map(state.address, tensors)), sizes)

    def select(self, indices: list[int]) -> "Addresses":
        return Addresses([self.starts[i] for i in indices], [self.sizes[i] for i in indices])


class InPlace:
    """Some tensors, with their checksum at one moment. Making it waits for the GPU."""

    def __init__(self, tensors: list[Tensor], addresses: Addresses, last: "InPlace | None") -> None:
        """`last` lends its checksum's views, if no tensor has moved."""
        self.tensors, self.addresses = tensors, addresses
        self._write_counts = torch_internals.write_counts(tensors)
        if last and last.addresses != addresses:
            last = None
        self.views: Checksum = last.views if last else Checksum(tensors)
        self.checksum = self.views.compute()

    def is_unchanged(self) -> bool:
        # A write through `.data` is not counted, which is what the checksum is for.
        return (
            Addresses.of(self.tensors) == self.addresses
            and torch_internals.write_counts(self.tensors) == self._write_counts
            and self.views.compute() == self.checksum
        )

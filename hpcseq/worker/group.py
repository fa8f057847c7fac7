"""Meeting the other ranks, and agreeing with them."""

import atexit
import os
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from hpcseq.ipc import variables
from hpcseq.ipc.heartbeat import Phase
from hpcseq.worker import context, flight_recorder, loader_workers, waiting

Value = TypeVar("Value")
_PATIENCE = timedelta(hours=2)  # longer than the keepers', who can say which rank is stuck


def join() -> torch.device:
    """Join the default process group and return this rank's device."""
    heartbeat = context.heartbeat()
    heartbeat.enter(Phase.JOINING)
    flight_recorder.listen()  # the first collective may hang before there is a Loop
    loader_workers.shield()  # and a fork server may start before then
    # A keeper says how many GPUs the run was given. With none, stay off other people's.
    gpus = os.environ.get(variables.GPUS)
    device = torch.device("cpu")
    if int(gpus) if gpus else torch.cuda.is_available():
        if not torch.cuda.is_available():
            raise RuntimeError(f"the run asked for GPUs, but torch {torch.__version__} sees none")
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        options: dict[str, Any] = {}
        if device.type == "cuda":  # NCCL's own ten minutes would cut a long validation short
            options = {"device_id": device, "timeout": _PATIENCE}
        if "RANK" not in os.environ:  # plain `python`
            store = dist.HashStore()  # type: ignore[attr-defined]
            options |= {"store": store, "rank": 0, "world_size": 1}
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", **options)
    heartbeat.enter(Phase.PREPARING)
    if context.shared_memory_folder() and dist.get_world_size() > 1:
        waiting.watch(heartbeat)
    return device


class Peers:
    """Small agreements between the ranks, on the CPU so that they never wait for a GPU."""

    def __init__(self) -> None:
        joined = dist.is_initialized()
        self.rank = dist.get_rank() if joined else 0
        self.size = dist.get_world_size() if joined else 1
        self.group = dist.new_group(backend="gloo", timeout=_PATIENCE) if self.size > 1 else None
        atexit.register(self._leave)

    def any(self, flag: bool) -> bool:
        return bool(self.all_reduce_max(flag)[0])

    def all_reduce_max(self, *values: int) -> list[int]:
        """For each value, the highest that any rank has."""
        if self.size == 1:
            return list(values)
        votes = torch.tensor(values, dtype=torch.int64, device="cpu")
        dist.all_reduce(votes, dist.ReduceOp.MAX, self.group)
        return votes.tolist()

    def broadcast_flag(self, flag: bool) -> bool:
        """Rank 0's flag, by one broadcast, which costs a fraction of a vote."""
        if self.size == 1:
            return flag
        box = torch.tensor([flag], dtype=torch.uint8, device="cpu")
        dist.broadcast(box, src=0, group=self.group)
        return bool(box)

    def broadcast(self, value: Value) -> Value:
        """Rank 0's value."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, src=0, group=self.group)
        return box[0]

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, on rank 0."""
        if self.size == 1:
            return [value]
        values = [None] * self.size
        dist.gather_object(value, values if self.rank == 0 else None, dst=0, group=self.group)
        return values

    def _leave(self) -> None:
        # gloo's threads abort the process if they still hold a tensor when the interpreter ends.
        if self.group is not None and dist.is_initialized():
            with suppress(ValueError):  # it went with an earlier default group
                # Not NCCL's group, which would wait for peers that may be dead.
                dist.destroy_process_group(None if dist.get_backend() == "gloo" else self.group)
        self.group = None

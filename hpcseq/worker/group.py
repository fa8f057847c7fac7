"""`hpcseq.join()`: the rendezvous with the other ranks, and the choice of a device."""

import os
from typing import Any

import torch
import torch.distributed as dist

from hpcseq.ipc import variables
from hpcseq.ipc.heartbeat import Phase
from hpcseq.worker import collective_timer, context, flight_recorder, loader_workers
from hpcseq.worker.peers import COLLECTIVE_TIMEOUT


def join() -> torch.device:
    """Initialise torch's default process group, and return this rank's device.

    Call it on every rank, before making the model and the data loaders. It takes no arguments,
    since it reads torchrun's variables (`RANK`, `LOCAL_RANK`, `MASTER_ADDR` and so on). So it works
    under hpcseq, under torchrun, and under plain `python`, where the group has one rank.

    The backend is NCCL on GPUs and gloo on the CPU. For other options, call `init_process_group`
    yourself first: an existing group is kept.

    Returns:
        The GPU numbered `LOCAL_RANK`, which is also made the current device, or else the CPU. A
        run that asked for no GPUs gets the CPU, even on a machine that has some.

    Raises:
        RuntimeError: The run asked for GPUs, and torch sees none.
    """
    heartbeat = context.heartbeat()
    heartbeat.enter(Phase.JOINING)
    flight_recorder.listen()  # the first collective may hang before there is a Loop
    loader_workers.shield()  # and multiprocessing may start its fork server before then
    device = _choose_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        _init_process_group(device)
    heartbeat.enter(Phase.PREPARING)
    if context.shared_memory_folder() and dist.get_world_size() > 1:
        collective_timer.start(heartbeat)
    return device


def _choose_device() -> torch.device:
    # A keeper says how many GPUs the run was given. With none, stay off other people's.
    given = os.environ.get(variables.GPUS)
    uses_gpu = int(given) > 0 if given else torch.cuda.is_available()
    if not uses_gpu:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise RuntimeError(f"the run asked for GPUs, but torch {torch.__version__} sees none")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))


def _init_process_group(device: torch.device) -> None:
    options: dict[str, Any] = {}
    if device.type == "cuda":  # NCCL's own ten minutes would cut a long validation short
        options = {"device_id": device, "timeout": COLLECTIVE_TIMEOUT}
    if "RANK" not in os.environ:  # plain `python`
        store = dist.HashStore()  # type: ignore[attr-defined]
        options |= {"store": store, "rank": 0, "world_size": 1}
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", **options)

"""Keeping the result of an aborted NCCL collective out of checkpoints."""

import os
from typing import Any

import torch
import torch.distributed as dist

_MODE_NAMES = ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "NCCL_ASYNC_ERROR_HANDLING")  # the first wins
_ABORTING_MODES = ("1", "2")


def check_not_aborted() -> None:
    """Raise if the state may hold an unreduced gradient. Call it before state is kept or saved.

    In two of its modes torch's watchdog aborts a failed collective, which then returns as if it had
    finished. Only in those does this do anything, and it then waits for the GPU.
    """
    name = next((name for name in _MODE_NAMES if name in os.environ), None)
    if not (name and os.environ[name] in _ABORTING_MODES and (backends := _nccl_backends())):
        return
    torch.cuda.current_stream().synchronize()
    # The watchdog records the error before it aborts.
    if errors := {backend.get_error().name for backend in backends} - {"SUCCESS"}:
        raise dist.DistBackendError(
            f"an NCCL communicator was aborted ({', '.join(sorted(errors))}), so this step may "
            f"have used an unreduced gradient and is not saved; unset {name}={os.environ[name]}"
        )


def _nccl_backends() -> list[Any]:
    if not (torch.cuda.is_initialized() and dist.is_nccl_available()):
        return []
    gpu, groups = torch.device("cuda"), dist.distributed_c10d._world.pg_map
    backends = [group._get_backend(gpu) for group in groups if gpu in group._device_types]
    nccl = torch._C._distributed_c10d.ProcessGroupNCCL
    return [backend for backend in backends if isinstance(backend, nccl)]

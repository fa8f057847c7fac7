"""Keeping the result of an aborted NCCL collective out of checkpoints."""

import os

import torch
import torch.distributed as dist

from hpcseq.worker import torch_internals

_MODE_NAMES = ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "NCCL_ASYNC_ERROR_HANDLING")  # the first wins
_ABORTING_MODES = ("1", "2")


def check_not_aborted() -> None:
    """Raise if the state may hold an unreduced gradient. Call it before state is kept or saved.

    In two of its modes torch's watchdog aborts a failed collective, which then returns as if it had
    finished. Only in those does this do anything, and it then waits for the GPU.
    """
    name = next((name for name in _MODE_NAMES if name in os.environ), None)
    if name is None or os.environ[name] not in _ABORTING_MODES:
        return
    backends = torch_internals.nccl_backends()
    if not backends:
        return
    torch.cuda.current_stream().synchronize()
    # The watchdog records the error before it aborts.
    if errors := {backend.get_error().name for backend in backends} - {"SUCCESS"}:
        raise dist.DistBackendError(
            f"an NCCL communicator was aborted ({', '.join(sorted(errors))}), so this step may "
            f"have used an unreduced gradient and is not saved; unset {name}={os.environ[name]}"
        )

"""NCCL's part is played by a stand-in here. `tests/gpu` has the real one."""

from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import ErrorType

from hpcseq.worker import torch_internals
from hpcseq.worker.checkpoint.step_snapshot import StepSnapshot

MODE, OLDER = "TORCH_NCCL_ASYNC_ERROR_HANDLING", "NCCL_ASYNC_ERROR_HANDLING"


@pytest.mark.parametrize(
    ("variables", "error", "is_refused"),
    [
        ({MODE: "1"}, ErrorType.COMM_ERROR, True),
        ({MODE: "2"}, ErrorType.TIMEOUT, True),
        ({OLDER: "1"}, ErrorType.COMM_ERROR, True),
        ({MODE: "1"}, ErrorType.SUCCESS, False),
        ({MODE: "3", OLDER: "1"}, ErrorType.COMM_ERROR, False),
        ({}, ErrorType.COMM_ERROR, False),
    ],
)
def test_a_step_that_ends_after_an_abort_is_not_kept(monkeypatch, variables, error, is_refused):
    backend = Mock(get_error=lambda: ErrorType.SUCCESS)
    # The CPU runs ahead, so the error may come only while it waits for the GPU.
    stream = Mock(synchronize=lambda: backend.configure_mock(get_error=lambda: error))
    monkeypatch.setattr(torch_internals, "nccl_backends", lambda: [backend])
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    for name in (MODE, OLDER):
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    refusal = pytest.raises(dist.DistBackendError, match="unreduced gradient")
    with refusal if is_refused else nullcontext():
        StepSnapshot({})

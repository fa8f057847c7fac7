"""Each rank's device, also where two ranks have to share one GPU."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

IS_CUDA = os.environ["TEST_DEVICE"] == "cuda"

if IS_CUDA and os.environ["HPCSEQ_GPUS"] == "0":
    # NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
    os.environ["NCCL_HOSTID"] = f"host-of-rank-{os.environ['RANK']}"
    os.environ |= {"HPCSEQ_GPUS": "1", "LOCAL_RANK": "0", "NCCL_IB_DISABLE": "1"}
os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # or cuBLAS does not repeat its results


def join_by_hand():
    """As a torchrun program does, with a timeout that a test can wait for."""
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if IS_CUDA else "cpu")
    if IS_CUDA:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if IS_CUDA else "gloo", timeout=timedelta(seconds=15))
    return device


def contexts():
    """The GPUs on which this process has a CUDA context."""
    indices = range(torch.cuda.device_count()) if IS_CUDA else ()
    return [index for index in indices if torch._C._cuda_hasPrimaryContext(index)]

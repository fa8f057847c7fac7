"""The model, the step and the trace, which both training scripts share.

The benchmark sets the `BENCH_*` variables. A script's folder is on the local disk, and holds the
trace and the benchmark's orders.
"""

import math
import os
import time
from pathlib import Path

import torch
from torch import nn

WAIT_S, PRODUCTS = 0.1, 225
BLOCKS = 24
BYTES_PER_WEIGHT = 12  # with AdamW's two moments

RANK = int(os.environ["RANK"])
SIZE_MB = int(os.environ["BENCH_SIZE_MB"])  # 0 for the small model
LOAD = os.environ["BENCH_LOAD"]
IS_SHARDED = os.environ["BENCH_PARALLEL"] == "fsdp"
IS_CUDA = os.environ["BENCH_DEVICE"] == "cuda"
WIDTH = round(math.sqrt(SIZE_MB * 1e6 / BYTES_PER_WEIGHT / BLOCKS)) if SIZE_MB else 64

_trace = os.open("trace", os.O_WRONLY | os.O_APPEND)


def mark(event, step=0, moment=None):
    os.write(_trace, f"{RANK} {os.getpid()} {event} {step} {moment or time.time()}\n".encode())


def is_save_ordered(step):
    return Path(f"save-{step}").exists()


def share_a_single_gpu():
    """Let NCCL accept two ranks on one GPU, by having it take them for two hosts."""
    if IS_CUDA and torch.cuda.device_count() == 1:
        os.environ |= {"NCCL_HOSTID": f"host-of-rank-{RANK}", "LOCAL_RANK": "0"}
        os.environ |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


class Block(nn.Linear):
    def forward(self, inputs):
        return inputs + super().forward(inputs).tanh() / BLOCKS


def build(device):
    """Return the model and its optimiser."""
    torch.manual_seed(0)
    with device:
        if SIZE_MB:
            model = nn.Sequential(*(Block(WIDTH, WIDTH) for _ in range(BLOCKS)))
        else:
            model = nn.Sequential(
                nn.Linear(WIDTH, 256), nn.ReLU(), nn.Dropout(0.1), nn.Linear(256, WIDTH)
            )
    if IS_SHARDED:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(device.type, (2,))
        for module in (*model, model):
            fully_shard(module, mesh=mesh, reshard_after_forward=False)
    else:
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    torch.manual_seed(RANK)
    return model, torch.optim.AdamW(model.parameters(), fused=True)


def train(model, optimizer, device, step):
    """Take a step. An idle one also waits, as for a GPU. A busy one computes for about as long."""
    mark("began", step)
    inputs = torch.randn(4 if SIZE_MB else 32, WIDTH, device=device)
    loss = nn.functional.mse_loss(model(inputs), inputs.flip(1))
    if LOAD == "idle":
        time.sleep(WAIT_S)
    else:
        square = torch.ones(256, 256, device=device)
        for _ in range(PRODUCTS):
            square @ square
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if IS_CUDA:
        torch.cuda.synchronize()
    mark("ended", step)

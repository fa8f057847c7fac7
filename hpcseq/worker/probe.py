"""`python -m hpcseq.worker.probe`: the program that `hpcseq doctor` runs on every rank."""

import os
import sys

import torch
import torch.distributed as dist

from hpcseq.worker import limits
from hpcseq.worker.group import Peers, join

device = join()
rank, size = dist.get_rank(), dist.get_world_size()
values = torch.full((1 << 20,), rank + 1, dtype=torch.int64, device=device)
dist.all_reduce(values)
if not (values == size * (size + 1) // 2).all():
    sys.exit(f"the all-reduce gave a wrong sum on {device}")
Peers().any(False)  # a Loop needs gloo too, which may choose another network than NCCL
name = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
backend = dist.get_backend()
dist.destroy_process_group()
usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
print(
    f"{limits.cpus(os.environ, usable)}, {limits.memory(os.environ)}; "
    f"torch {torch.__version__} on {name}: a {backend} all-reduce of {size} gave the right sum"
)

"""A torchrun program that knows nothing of hpcseq, with planned faults."""

import devices
import faults
import torch
import torch.distributed as dist

device = devices.join_by_hand()
for step in range(1, 6):
    faults.strike(step)
    dist.all_reduce(total := torch.ones(1, device=device))
    print(float(total))
dist.destroy_process_group()

"""A `Loop` over DDP, or with SHARDED over FSDP2, with planned faults."""

import hashlib
import os

import devices
import faults
import torch
import torch.distributed as dist
from torch import nn

import hpcseq

if "SHORT_TIMEOUT" in os.environ:
    devices.join_by_hand()
device = hpcseq.join()
is_sharded = "SHARDED" in os.environ
torch.manual_seed(0)
# Large enough to be saved in the background, and to be resumed from a memory map.
model = nn.Sequential(nn.Linear(512, 1024), nn.ReLU(), nn.Dropout(), nn.Linear(1024, 512))
model.to(device)
if is_sharded:
    from torch.distributed.fsdp import fully_shard

    fully_shard(model, mesh=dist.init_device_mesh(device.type, (dist.get_world_size(),)))
else:
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters())
torch.manual_seed(dist.get_rank())

loop = hpcseq.Loop(model=model, optimizer=optimizer, replicated=not is_sharded)
for step in loop.steps(20):
    faults.strike(step)
    inputs = torch.randn(32, 512, device=device)
    loss = nn.functional.mse_loss(model(inputs), inputs)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    loop.log(loss=loss)

whole = [each.full_tensor() if is_sharded else each for each in model.parameters()]
weights = nn.utils.parameters_to_vector(whole).detach().cpu().numpy()
print("weights", hashlib.sha256(weights).hexdigest())
print("contexts", devices.contexts())
dist.destroy_process_group()

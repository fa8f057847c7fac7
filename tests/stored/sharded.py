"""A program with a sharded model, whose checkpoint is kept here: python sharded.py STEPS"""

import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import hpcseq

hpcseq.join()
torch.manual_seed(0)
model = torch.nn.Linear(2, 4)
fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
loop = hpcseq.Loop(model=model, optimizer=optimizer)
for step in loop.steps(int(sys.argv[1])):
    loss = (model(torch.tensor([1.0, step])) - 3).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    loop.log(loss=loss)
dist.destroy_process_group()

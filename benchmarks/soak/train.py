"""The soak's Loop program: a textbook loop that draws random numbers in each epoch and step."""

import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

import hpcseq

STEP_S = 0.02  # stands for a real model's work, so that faults find steps to fall in

hpcseq.join()
torch.manual_seed(0)
layers = nn.Sequential(
    nn.Linear(16, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 1)
)
# With an argument, so many megabytes that change in every step and cost no all-reduce.
if ballast_mb := int(sys.argv[1]) if sys.argv[1:] else 0:
    layers.ballast = nn.Parameter(torch.randn(ballast_mb << 18), requires_grad=False)
model = DistributedDataParallel(layers)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
torch.manual_seed(1 + dist.get_rank())
points = torch.randn(512, 16)
values = points.sin().sum(1, keepdim=True)
loader = DataLoader(TensorDataset(points, values), batch_size=32, shuffle=True)

loop = hpcseq.Loop(model=model, optimizer=optimizer, scheduler=scheduler, replicated=True)
for _ in loop.epochs(20):
    held_out = torch.randn(64, 16)
    for inputs, targets in loop.batches(loader):
        loss = nn.functional.mse_loss(model(inputs), targets)
        optimizer.zero_grad()
        loss.backward()
        time.sleep(STEP_S)
        optimizer.step()
        if ballast_mb:
            layers.ballast.add_(layers[0].bias.detach()[0])
        loop.log(loss=loss)
    scheduler.step()
    with torch.no_grad():
        loop.score(nn.functional.mse_loss(layers.eval()(held_out), held_out.sin().sum(1, True)))
    layers.train()

if dist.get_rank() == 0:
    with loop.publish("model.pt") as path:
        torch.save(layers.state_dict(), path)
dist.destroy_process_group()

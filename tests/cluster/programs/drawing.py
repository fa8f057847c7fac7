"""A replicated training whose ranks draw random numbers. Its second attempt ends at once."""

import os
import time
from pathlib import Path

import torch

import hpcseq

hpcseq.join()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
optimizer = torch.optim.Adam(model.parameters())
loop = hpcseq.Loop(model=model, optimizer=optimizer, replicated=True)
for step in loop.steps(10**6):
    if os.environ["HPCSEQ_ATTEMPT"] != "1":
        break
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
    time.sleep(0.05)
    if step == 25:
        Path(os.environ["HPCSEQ_RUN_DIR"], "paused-1").touch()

"""A small program on the worker API. In attempt 1, rank 1 dies of SIGSEGV in step 5."""

import os
import signal

import torch

import hpcseq

hpcseq.join()
attempt = int(os.environ["HPCSEQ_ATTEMPT"])
model = torch.nn.Linear(1, 1, bias=False)
torch.nn.init.zeros_(model.weight)
optimizer = torch.optim.SGD(model.parameters(), lr=1)
parallel = torch.nn.parallel.DistributedDataParallel(model)
loop = hpcseq.Loop(model=model, optimizer=optimizer, replicated=True, randomness=False)
for step in loop.steps(8):
    if (attempt, os.environ["RANK"], step) == (1, "1", 5):
        signal.raise_signal(signal.SIGSEGV)
    optimizer.zero_grad()
    parallel(-torch.ones(1)).sum().backward()
    optimizer.step()  # adds 1 to the weight
    loop.log(weight=model.weight.item())

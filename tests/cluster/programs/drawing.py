"""A replicated training whose ranks draw random numbers. It pauses, and then ends at once."""

import os
import time
from pathlib import Path

import torch

import hpcseq
from hpcseq.worker.checkpoint import just_in_time

just_in_time._RECORDS_WAIT_S = 3600  # so only the coordinator can end that wait
hpcseq.join()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
optimizer = torch.optim.Adam(model.parameters())
loop = hpcseq.Loop(model=model, optimizer=optimizer, replicated=True)
for step in loop.steps(10**6):
    if os.environ["HPCSEQ_ATTEMPT"] != "1":
        break
    if step == 5:  # a cut in mid-collective could leave the ranks at different steps
        torch.distributed.barrier()
        Path(os.environ["HPCSEQ_RUN_DIR"], "paused-1").touch()
        time.sleep(3600)
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()

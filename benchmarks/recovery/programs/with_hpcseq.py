"""The training script that hpcseq runs."""

# ruff: noqa: E402  # the imports are timed
import time

STARTED = time.time()

import os
import sys

if os.path.exists("stop"):  # noqa: PTH110
    sys.exit()

import torch  # the fork server looks for libraries here
import workload

import hpcseq
from hpcseq import Loop

workload.mark("started", moment=STARTED)
workload.mark("imported")
workload.share_a_single_gpu()
os.environ["HPCSEQ_GPUS"] = str(int(workload.IS_CUDA))  # both ranks may be on one GPU
device = hpcseq.join()
workload.mark("joined")
model, optimizer = workload.build(device)
workload.mark("built")

loop = Loop(model=model, optimizer=optimizer, replicated=not workload.IS_SHARDED)
for step in loop.steps(10**6):
    workload.train(model, optimizer, device, step)
    if workload.is_save_ordered(step):
        loop.save()
torch.distributed.destroy_process_group()

"""The program that each rank runs when a run has no command of its own."""

import torch.distributed as dist

from hpcseq import worker
from hpcseq.seq.train import train

if __name__ == "__main__":
    train(worker.config(), worker.join())
    dist.destroy_process_group()

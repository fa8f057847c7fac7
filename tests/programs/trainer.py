"""The built-in trainer, with planned faults. `step=save-N` is the middle of a checkpoint."""

import faults

from hpcseq import worker
from hpcseq.seq import train
from hpcseq.worker.checkpoint import state

take_step, write_state = train.Trainer.step, state.write


def faulty_step(trainer, step):
    metrics = take_step(trainer, step)
    faults.strike(step)
    return metrics


def faulty_write(values, path):
    path.write_bytes(b"the first half")
    faults.strike(f"save-{int(path.parent.name)}")
    return write_state(values, path)


train.Trainer.step, state.write = faulty_step, faulty_write
faults.strike("start")
train.train(worker.config(), worker.join())

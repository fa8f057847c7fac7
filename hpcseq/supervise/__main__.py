"""One keeper, as a task of a submitit job. Keeper 0 also coordinates the gang.

python -m hpcseq.supervise BATCH                                   under Slurm
python -m hpcseq.supervise RUN SUBMISSION ALLOCATION GPUS CPUS     under the local queue
"""

import asyncio
import signal
import subprocess
import sys
from pathlib import Path

from hpcseq.runs.batch import Batch
from hpcseq.runs.run import Run
from hpcseq.supervise.coordinator import coordinate
from hpcseq.supervise.keeper import Keeper
from hpcseq.supervise.post import KEEPER_SIGNALS, Post


async def main(post: Post) -> None:
    config = post.run.config()  # nobody counts on the event loop yet
    duties = [Keeper(post, config).serve()]
    if post.rank == 0:
        duties.append(coordinate(post, config))
    await asyncio.gather(*duties)


# Before Python 3.11.5, vfork stops every thread until an exec that may wait for a file server.
subprocess._USE_VFORK = False  # type: ignore[misc]
signal.pthread_sigmask(signal.SIG_SETMASK, KEEPER_SIGNALS)
match sys.argv[1:]:
    case [batch]:
        asyncio.run(main(Post.in_slurm(Batch(Path(batch)))))
    case [folder, submission, allocation, gpus, cpus]:
        run = Run(Path(folder))
        asyncio.run(main(Post.in_queue(run, int(submission), allocation, int(gpus), int(cpus))))

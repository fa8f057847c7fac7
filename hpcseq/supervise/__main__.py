"""One keeper, as a task of a submitit job. Keeper 0 also coordinates the gang.

python -m hpcseq.supervise BATCH                                         under Slurm
python -m hpcseq.supervise RUN SUBMISSION ALLOCATION GPUS CPUS BATCH     under the local queue
"""

import asyncio
import signal
import subprocess
import sys

from hpcseq.backends import task_of
from hpcseq.runs.folder import Superseded
from hpcseq.runs.unwritable import Unwritable
from hpcseq.supervise.coordinator.restart_loop import coordinate
from hpcseq.supervise.keeper.keeper import Keeper
from hpcseq.supervise.placement import KEEPER_SIGNALS, Placement


async def main(placement: Placement) -> None:
    config = placement.run.config()  # nobody counts on the event loop yet
    duties = [Keeper(placement, config).serve()]
    if placement.rank == 0:
        duties.append(coordinate(placement, config))
    try:
        await asyncio.gather(*duties)
    except Unwritable as error:
        sys.exit(f"hpcseq: {error.complaint(placement.run.dir.parent)}")


# Before Python 3.11.5, vfork stops every thread until an exec that may wait for a file server.
subprocess._USE_VFORK = False  # type: ignore[misc]
signal.pthread_sigmask(signal.SIG_SETMASK, KEEPER_SIGNALS)
try:
    asyncio.run(main(Placement(*task_of(sys.argv[1:]))))
except Superseded as error:
    sys.exit(f"hpcseq: {error}")

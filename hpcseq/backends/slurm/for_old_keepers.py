"""`python -m hpcseq.backends.slurm.for_old_keepers BATCH CWD`: submit a batch for an old keeper 0.

`hpcseq.supervise.slurm_jobs` runs this, with sbatch's options as JSON on the standard input. The
last line of output is JSON too, and holds the `job` or an `error`.
"""

import json
import sys
from pathlib import Path

from hpcseq.backends.slurm import jobs
from hpcseq.backends.slurm.commands import SlurmError
from hpcseq.runs.batch import JobBatch

if __name__ == "__main__":
    batch, cwd = JobBatch(Path(sys.argv[1])), sys.argv[2]
    members = batch.members()
    run, _ = members[0]
    try:
        handover = jobs.submit(run.config(), json.load(sys.stdin), batch, len(members), cwd)
    except (OSError, SlurmError) as error:
        print(json.dumps({"error": str(error)}))
    else:
        print(json.dumps({"job": handover.job}))

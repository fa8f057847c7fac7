"""What a running keeper 0 of release 0.1 imports when it has to submit a successor job.

Its process is full of that release's modules, which today's cannot work with. So importing this
needs only the standard library, and `submit` has a fresh interpreter do the work. The module's
path and `submit`'s signature must stay.
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple


class Handover(NamedTuple):
    job: str | None


def submit(config: object, options: dict[str, Any], batch: Any, size: int) -> Handover:
    """Submit the batch from the current folder, or raise OSError with Slurm's complaint."""
    # The child inherits a blocked SIGTERM, which it needs: Slurm may be ending this job.
    done = subprocess.run(
        [sys.executable, "-m", "hpcseq.backends.slurm.for_old_keepers", batch.dir, Path.cwd()],
        cwd=batch.dir,  # `-m` would let the user's modules shadow Python's own
        input=json.dumps(options),
        capture_output=True,
        text=True,
        errors="replace",
    )
    try:
        answer = json.loads(done.stdout.splitlines()[-1])  # a sitecustomize may print too
    except (IndexError, ValueError):
        raise OSError(f"cannot submit after hpcseq's upgrade: {done.stderr[-500:]}") from None
    if "error" in answer:
        raise OSError(answer["error"])
    return Handover(answer["job"])

"""Attempt 1 of the run in the given folder, on a node that has not heard of attempt 2.

It commits step 10, and keeps writing step 20 until a line comes in. Then it commits that too.
"""

import itertools
import select
import sys
from contextlib import suppress
from pathlib import Path

from hpcseq.runs.folder import RunFolder

run = RunFolder(Path(sys.argv[1]))
run.begin_attempt(1, 1, "old")
staging = run.staging_dir(1)
run.checkpoints.draft(10, staging).mkdir()
run.checkpoints.commit(10, staging)

draft = run.checkpoints.draft(20, staging)
draft.mkdir()
print("writing", flush=True)
for part in itertools.count():  # new files can defeat the folder's removal
    with suppress(OSError):
        (draft / f"part-{part}").touch()
        (staging / f"part-{part}").touch()
    if select.select([sys.stdin], [], [], 0)[0]:
        break
try:
    draft.mkdir(exist_ok=True)
    run.checkpoints.commit(20, staging)
    print("committed")
except OSError:
    print("refused")

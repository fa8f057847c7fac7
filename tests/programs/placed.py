"""A program without torch that records each start with its place, and runs until it is released."""

import json
import os
import sys
import time
from pathlib import Path

import faults

run, rank = Path(os.environ["HPCSEQ_RUN_DIR"]), os.environ["RANK"]
was_preloaded = "decimal" in sys.modules
import decimal  # noqa: E402, F401  # a lazy import, of which only a running rank can tell

place = {name: os.environ[name] for name in os.environ if name.startswith(("SLURM", "WORLD"))}
with (run / "starts").open("a") as file:
    start = {"attempt": int(os.environ["HPCSEQ_ATTEMPT"]), "rank": int(rank)}
    print(json.dumps(start | place | {"was_preloaded": was_preloaded}), file=file)
faults.strike(1)
faults.mark("paused").touch()
while not faults.mark("go").exists():
    print("busy")
    time.sleep(0.2)

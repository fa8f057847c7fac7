"""The check that `cluster.prefix` passes a rank's variables on. `enroot start`, for one, does not.

Without them each rank would train alone, and save nothing.
"""

import shlex
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from hpcseq.runs.records import CheckResult

NEEDED = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
NEEDED_TO_SAVE = ("HPCSEQ_RUN_DIR", "HPCSEQ_ATTEMPT", "HPCSEQ_CONFIG")
_MARK = "HPCSEQ_PROBE"
_PROBE_S = 120


def check(prefix: Sequence[str], variables: Mapping[str, str], folder: str) -> list[CheckResult]:
    """Run `env` under the prefix. One that cannot run `env` at all gets no verdict."""
    if not prefix:
        return []
    program = Path(folder, prefix[0]) if "/" in prefix[0] else prefix[0]
    if not shutil.which(program, path=variables.get("PATH")):
        text = f"cluster.prefix starts with {prefix[0]}, which is no program on this node"
        return [
            CheckResult(
                "error", f"{text}; correct it, or load it in cluster.setup", "cluster.prefix"
            )
        ]
    try:
        printed = subprocess.run(
            [*prefix, "env", f"{_MARK}=1", "env"],
            env=variables,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PROBE_S,
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    seen = {line.partition("=")[0] for line in printed.splitlines()}
    if _MARK not in seen:
        return []
    if missing := [name for name in (*NEEDED, *NEEDED_TO_SAVE) if name not in seen]:
        text = f"cluster.prefix ({shlex.join(prefix)}) hides {', '.join(missing)} from the rank"
        fix = "have it pass the environment on, as enroot does with `--env NAME` for each"
        return [CheckResult("error", f"{text}; {fix}", "cluster.prefix")]
    return [CheckResult("ok", "cluster.prefix passes the rank's variables on")]

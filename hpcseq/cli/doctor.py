"""`hpcseq doctor`"""

import shutil
import sys
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace

from hpcseq.api import prepare
from hpcseq.cli.following import cancelling_on_interrupt
from hpcseq.config import sweep
from hpcseq.config.compose import Composer
from hpcseq.config.request import Request
from hpcseq.config.schema import Restart
from hpcseq.console import notice
from hpcseq.diagnosis import log_parser
from hpcseq.display import explain, output
from hpcseq.launch import control, submit
from hpcseq.monitor.status import Observer, Status
from hpcseq.runs import files
from hpcseq.runs.folder import RunFolder
from hpcseq.runs.root import Root
from hpcseq.supervise.keeper import gpu_check

_PROBE = [sys.executable, *gpu_check.DOCTOR_ARGUMENTS]
_MAX_MINUTES = 15


def main(args: Namespace) -> int:
    asked = sweep.one_request(args.overrides, _PROBE, Composer(args.config_dir))
    prepare([asked])
    scratch = Root.of(asked.config).new_scratch_root("doctor")
    minutes = min(asked.config.resources.time_min or _MAX_MINUTES, _MAX_MINUTES)
    config = replace(
        asked.config,
        name="doctor",
        snapshot=False,
        root=str(scratch.dir),
        resources=replace(asked.config.resources, time=f"{minutes}m"),
        restart=Restart(max_without_progress=1, hang_after="2m", healthy_after="1d"),
    )
    # Away from the user's folder, whose modules could shadow those that torch imports.
    request = replace(Request.of(config, _PROBE), cwd="/")
    run = RunFolder.of(request)
    with cancelling_on_interrupt([run]):
        submit.submit([request])
        if job_id := Observer().look([run])[0].job_id:
            notice(f"waiting for job {job_id}")
        [status] = control.wait([run])
        if rows := list(_report(status)):
            output.print_table(rows)
        if status.state != "completed":
            if not any(level == "FAILED" for _, level, _ in rows):
                print(f"\n{explain.explanation(status, with_advice=False)}")
            print(f"\nThe all-reduce did not finish. The logs are in {run.dir}")
            return 1
        shutil.rmtree(scratch.dir, ignore_errors=True)
        return 0
    return 1


def _report(status: Status) -> Iterator[tuple[str, str, str]]:
    if not (attempt := status.attempt):
        return
    for host in dict.fromkeys(rank.host for rank in attempt.ranks):
        for found in attempt.findings.get(host, []):
            yield host, found.level if found.level in ("ok", "warning") else "FAILED", found.text
        for rank in (rank.rank for rank in attempt.ranks if rank.host == host):
            if status.state == "completed":
                files.refresh(log := status.run.log_file(attempt.number, rank))
                printed = log_parser.read(log).output
                yield host, "ok", f"rank {rank}: {printed.splitlines()[-1]}"

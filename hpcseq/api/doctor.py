"""Checking a config's nodes with a short job that does one all-reduce."""

import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

from hpcseq.api import launching
from hpcseq.config.early_stop import EarlyStop
from hpcseq.config.request import Request
from hpcseq.config.schema import Restart
from hpcseq.console import notice
from hpcseq.diagnosis import log_parser
from hpcseq.monitor.status import Status
from hpcseq.runs import files
from hpcseq.runs.root import Root
from hpcseq.supervise.keeper import gpu_check

_PROBE = [sys.executable, *gpu_check.DOCTOR_ARGUMENTS]
_MAX_MINUTES = 15


class Check(NamedTuple):
    host: str
    level: Literal["ok", "warning", "failed"]
    text: str


class Checkup(NamedTuple):
    status: Status  # of the job's run, whose folder is kept only if it did not complete
    checks: list[Check]


def check_nodes(overrides: Sequence[str], config_dir: Path | None) -> Checkup:
    """Run the probe with the config's cluster and resources, and return what each node found.

    Raises Interrupted after Ctrl-C.
    """
    asked = launching.single_request(overrides, _PROBE, config_dir)
    launching.prepare([asked])
    scratch = Root.of(asked.config).new_scratch_root("doctor")
    has_named_job = False

    def name_job(statuses: Sequence[Status]) -> None:
        nonlocal has_named_job
        if statuses and statuses[0].job_id and not statuses[0].queue and not has_named_job:
            notice(f"waiting for job {statuses[0].job_id}")
            has_named_job = True

    [status] = launching.Launch([_probe_request(asked, scratch)]).submit_and_wait(act=name_job)
    checks = list(_checks(status))
    if status.state == "completed":
        shutil.rmtree(scratch.dir, ignore_errors=True)
    return Checkup(status, checks)


def _probe_request(asked: Request, scratch: Root) -> Request:
    """Return the request as a short job that gives up at once, out of sight of the user's runs."""
    minutes = min(asked.config.resources.time_limit_min or _MAX_MINUTES, _MAX_MINUTES)
    resources = replace(asked.config.resources, time=f"{minutes}m", min_time=None, spare_nodes=0)
    if asked.config.cluster.kind == "slurm":  # the spares get ranks too, and so are checked
        resources.nodes += asked.config.resources.spare_nodes
    config = replace(
        asked.config,
        name="doctor",
        snapshot=False,
        root=str(scratch.dir),
        resources=resources,
        restart=Restart(max_without_progress=1, hang_after="2m", healthy_after="1d"),
        early_stop=EarlyStop(),
    )
    # Away from the user's folder, whose modules could shadow those that torch imports.
    return replace(Request.of(config, _PROBE), cwd="/")


def _checks(status: Status) -> Iterator[Check]:
    """Yield, for each host, its keeper's checks and then the last line of each of its ranks."""
    attempt = status.attempt
    if not attempt:
        return
    for host in dict.fromkeys(rank.host for rank in attempt.ranks):
        for found in attempt.findings.get(host, []):
            if found.level == "ok" or found.level == "warning":
                yield Check(host, found.level, found.text)
            else:
                yield Check(host, "failed", found.text)
        if status.state != "completed":
            continue
        for rank in (each.rank for each in attempt.ranks if each.host == host):
            log = status.run.log_file(attempt.number, rank)
            files.refresh(log)
            last_line = log_parser.read(log).output.splitlines()[-1]
            yield Check(host, "ok", f"rank {rank}: {last_line}")

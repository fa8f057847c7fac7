"""Running a drill: one request undisturbed, then again under faults, and a comparison of both."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from hpcseq.api import launching
from hpcseq.api.waiting import Watch, WatchFactory
from hpcseq.config.request import Request
from hpcseq.drill import report, schedule
from hpcseq.errors import UsageError
from hpcseq.monitor.status import Status
from hpcseq.runs.folder import RunFolder
from hpcseq.runs.root import Root

_MAX_FAULTS = 1000
_PAUSE_S = 0.1  # between looks, so that a fault comes near the step that it is meant for


class Outcome(NamedTuple):
    status: Status  # of the last of the two runs that was started
    report: report.Report | None  # None if the undisturbed run did not complete


def drill(
    overrides: Sequence[str],
    command: Sequence[str],
    config_dir: Path | None,
    *,
    fault_count: int,
    seed: int,
    progress_of: WatchFactory,
) -> Outcome:
    """Rehearse faults on a run. Both runs are removed if it survives them unchanged.

    Raises Interrupted after Ctrl-C.
    """
    if not 1 <= fault_count <= _MAX_FAULTS:
        raise UsageError(f"--faults {fault_count} is out of range; use 1 to {_MAX_FAULTS}")
    asked = launching.single_request(overrides, command, config_dir)
    launching.prepare([asked])
    root = Root.of(asked.config)
    scratch = root.new_scratch_root("drill")
    scratch.share_cache_of(root)
    undisturbed, disturbed = schedule.requests_for(asked, scratch, fault_count)

    def run(request: Request, act: Watch) -> Status:
        launch = launching.Launch([request])
        return launch.submit_and_wait(progress_of(launch.runs), act, _PAUSE_S)[0]

    baseline = schedule.Baseline(RunFolder.of(undisturbed))
    status = run(undisturbed, baseline.watch)
    if status.state != "completed":
        return Outcome(status, None)
    injector = schedule.FaultInjector(RunFolder.of(disturbed), baseline, fault_count, seed)
    status = run(disturbed, injector.watch)
    result = report.of(injector, has_completed=status.state == "completed")
    if result.survived:
        shutil.rmtree(scratch.dir, ignore_errors=True)
    return Outcome(status, result)

"""One batch of a Hydra sweep as hpcseq runs."""

import logging
import pickle
import secrets
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import cast

from hydra.core.utils import JobReturn, JobStatus, configure_log, filter_overrides
from hydra.errors import CompactHydraException
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf, open_dict

from hpcseq import api
from hpcseq.cli.following import cancelling_on_interrupt
from hpcseq.config.request import Request
from hpcseq.display import explain
from hpcseq.display.progress import Progress
from hpcseq.errors import UsageError
from hpcseq.launch import control, submit
from hpcseq.launch.snapshot import Snapshots
from hpcseq.monitor.status import Status
from hpcseq.runs import files
from hpcseq.runs.folder import RunFolder
from hydra_plugins.hpcseq_launcher import _job, _keys
from hydra_plugins.hpcseq_launcher.launcher import LauncherConfig

log = logging.getLogger(__package__)


def launch(
    context: HydraContext,
    task: TaskFunction,
    config: DictConfig,
    job_overrides: Sequence[Sequence[str]],
    first_index: int,
    snapshots: Snapshots,
) -> list[JobReturn]:
    configure_log(config.hydra.hydra_logging, config.hydra.verbose)
    # New for each launch: to run a Hydra app again is to ask for new jobs.
    folder = Path(config.hydra.sweep.dir, ".hpcseq", secrets.token_hex(4)).absolute()
    folder.mkdir(parents=True)
    requests = []
    try:
        for index, overrides in enumerate(job_overrides, first_index):
            job_config = context.config_loader.load_sweep_config(config, list(overrides))
            with open_dict(job_config):
                job_config.hydra.job.id = job_config.hydra.job.num = index
            _job.freeze(folder / f"{index}.pkl", context, task, job_config)
            keys = cast(LauncherConfig, OmegaConf.to_object(job_config.hydra.launcher))
            command = [sys.executable, "-m", _job.__name__, str(folder / f"{index}.pkl")]
            requests.append(Request.of(_keys.as_config(keys), command))
            log.info(f"#{index} is {requests[-1].id}: {' '.join(filter_overrides(overrides))}")
        api.prepare(requests)
        return [
            _result(*pair) for pair in zip(_run(requests, snapshots), job_overrides, strict=True)
        ]
    except UsageError as error:
        raise CompactHydraException(f"hpcseq: {error}") from None


def _run(requests: Sequence[Request], snapshots: Snapshots) -> list[Status]:
    runs = [RunFolder.of(request) for request in requests]
    progress = Progress(runs, sys.stderr, with_output=False)
    with cancelling_on_interrupt(runs), progress:
        submit.submit(requests, snapshots=snapshots)
        return control.wait(runs, progress.show)
    control.wait([run for run in runs if run.exists])
    raise KeyboardInterrupt


def _result(status: Status, overrides: Sequence[str]) -> JobReturn:
    attempt, is_complete = status.attempt, status.state == "completed"
    problem = None if is_complete else f"{status.run.id} {status.state}"
    if not is_complete and status.submission:  # which a deleted run lacks
        log.error(explain.explanation(status))
    if attempt and not status.vanished:
        rank = attempt.failure.rank if attempt.failure else 0
        file = _job.result_file(status.run.dir, attempt.number, rank or 0)
        try:
            result: JobReturn = pickle.loads(files.read_bytes(file))
            if (result.status == JobStatus.COMPLETED) == is_complete:
                return result
        except FileNotFoundError:  # it died by a signal, or called sys.exit
            pass
        except Exception as error:  # as for a CUDA tensor on a login node
            problem = problem or f"cannot load the result in {file}: {error}"
    result = JobReturn(overrides=overrides)
    result.status = JobStatus.FAILED if problem else JobStatus.COMPLETED
    result.return_value = CompactHydraException(problem) if problem else None
    return result

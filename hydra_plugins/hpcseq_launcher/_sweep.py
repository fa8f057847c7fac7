"""Submitting a Hydra sweep's jobs as runs, and handing their results back to the sweeper."""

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

from hpcseq.api import launching
from hpcseq.api.errors import Interrupted
from hpcseq.config.request import Request
from hpcseq.display import explain
from hpcseq.display.progress import Progress
from hpcseq.errors import UsageError
from hpcseq.monitor.status import Status
from hpcseq.runs import files
from hydra_plugins.hpcseq_launcher import _job
from hydra_plugins.hpcseq_launcher._config import as_config
from hydra_plugins.hpcseq_launcher._keys import LauncherKeys

log = logging.getLogger(__package__)


class Sweep:
    """One app's sweep. A sweeper such as Optuna's launches its jobs in several rounds."""

    def __init__(self, context: HydraContext, task: TaskFunction, config: DictConfig) -> None:
        self._context, self._task, self._config = context, task, config
        self._snapshots = launching.Snapshots()  # every round runs the code that the first did

    def launch(self, job_overrides: Sequence[Sequence[str]], first_index: int) -> list[JobReturn]:
        """Submit a run for each job, wait for all of them, and return their results in order."""
        hydra = self._config.hydra
        configure_log(hydra.hydra_logging, hydra.verbose)
        # A new folder gives new ids: whoever runs a Hydra app again expects new jobs.
        folder = Path(hydra.sweep.dir, ".hpcseq", secrets.token_hex(4)).absolute()
        folder.mkdir(parents=True)
        try:
            requests = [
                self._freeze(index, overrides, folder / f"{index}.pkl")
                for index, overrides in enumerate(job_overrides, first_index)
            ]
            launch = launching.prepare(requests, snapshots=self._snapshots)
            with Progress(sys.stderr, with_output=False) as progress:
                statuses = launch.submit_and_wait(progress.watching(launch.runs))
            return [_result(*pair) for pair in zip(statuses, job_overrides, strict=True)]
        except UsageError as error:
            raise CompactHydraException(f"hpcseq: {error}") from None
        except Interrupted:
            raise KeyboardInterrupt from None  # Python exits by SIGINT only for this very class

    def _freeze(self, index: int, overrides: Sequence[str], file: Path) -> Request:
        """Pickle one job to the file, and return the request that runs it."""
        config = self._context.config_loader.load_sweep_config(self._config, list(overrides))
        with open_dict(config):
            config.hydra.job.id = config.hydra.job.num = index
        _job.freeze(file, self._context, self._task, config)
        keys = cast(LauncherKeys, OmegaConf.to_object(config.hydra.launcher))
        request = Request.of(as_config(keys), [sys.executable, "-m", _job.__name__, str(file)])
        log.info(f"#{index} is {request.id}: {' '.join(filter_overrides(overrides))}")
        return request


def _result(status: Status, overrides: Sequence[str]) -> JobReturn:
    """Return the `JobReturn` that a rank left, or else one made from the run's state."""
    attempt, is_complete = status.attempt, status.state == "completed"
    problem = None if is_complete else f"{status.run.id} {status.state}"
    if not is_complete and status.submission:  # a deleted run has no submission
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

"""`python -m hydra_plugins.hpcseq_launcher._job FILE`: one rank of one Hydra job.

Stored runs hold this command, so the module must keep its name.
"""

import io
import os
import pickle
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
from hydra.core.hydra_config import HydraConfig
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobStatus, run_job, setup_globals
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

from hpcseq.ipc import variables
from hpcseq.runs import files
from hpcseq.runs.records import refuse_newer

_FORMAT = 1


def freeze(path: Path, context: HydraContext, task: TaskFunction, config: DictConfig) -> None:
    """Pickle a job as it is now, for `main` to run later.

    The job is a pickle inside a pickle, since loading it needs `sys.path` to be restored first.
    """
    job = cloudpickle.dumps((context, task, config, Singleton.get_state()))
    files.write(path, pickle.dumps((_FORMAT, sys.path, sys.argv, job)))


def result_file(run_dir: Path, attempt: int, rank: int) -> Path:
    """Return where a rank leaves its `JobReturn`: rank 0 always, and any rank that failed."""
    return run_dir / f"hydra-result-{attempt}-{rank}.pkl"


class _JobUnpickler(pickle.Unpickler):
    """Loads a job whose pickle names modules that hpcseq has since moved.

    For a function that uses `hpcseq`, cloudpickle stores an import of each loaded submodule whose
    name the function mentions. So `cfg.scheduler` made release 0.1 store `hpcseq.scheduler`.
    """

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("cloudpickle") and name == "subimport":
            return _import_unless_moved
        return super().find_class(module, name)


def _import_unless_moved(name: str) -> ModuleType | None:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if (error.name or "").startswith("hpcseq."):
            return None
        raise


def main(path: Path) -> None:
    stored_format, *parts = pickle.loads(files.read_bytes(path))
    refuse_newer(path, stored_format, _FORMAT)
    sys.path[:], sys.argv[:], job = parts
    context, task, config, singletons = _JobUnpickler(io.BytesIO(job)).load()
    Singleton.set_state(singletons)
    setup_globals()
    HydraConfig.instance().set_config(config)
    result: JobReturn = run_job(task, config, "hydra.sweep.dir", "hydra.sweep.subdir", context)
    rank, attempt = int(os.environ["RANK"]), int(os.environ[variables.ATTEMPT])
    file = result_file(Path(os.environ[variables.RUN_DIR]), attempt, rank)
    if result.status == JobStatus.FAILED:
        with suppress(Exception):  # the task's exception must be raised even if it has no pickle
            files.write(file, cloudpickle.dumps(result))
        _ = result.return_value  # raises the task's exception
    elif rank == 0:
        files.write(file, cloudpickle.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

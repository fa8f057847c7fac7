"""A rank's command, folder and environment: torchrun's variables, and a few of our own."""

import json
import os
import re
import shlex
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from hpcseq.backends import device_masks
from hpcseq.config.request import SHELLS
from hpcseq.config.schema import Config
from hpcseq.ipc import variables
from hpcseq.ipc.flight_recorder import dump_prefix
from hpcseq.ipc.messages import Start
from hpcseq.runs import files
from hpcseq.runs.folder import RunFolder
from hpcseq.runs.root import Root
from hpcseq.supervise import network
from hpcseq.supervise.keeper import nccl, slurm_variables
from hpcseq.supervise.placement import Placement
from hpcseq.trackers import environment as tracker_environment

_STARTUP_DIR = str(Path(__file__).parents[1] / "startup")


def command(run: RunFolder, config: Config) -> list[str]:
    """Return the rank's command line, with `cluster.prefix` before it."""
    words = [run.filled(word) for word in run.identity.command] or [
        sys.executable,
        "-m",
        "hpcseq.seq",
    ]
    if code := _project_and_snapshot(run):
        words = _from_snapshot(words, Path(run.identity.cwd), *code)
    return [*config.cluster.prefix, *words]


def restart_args(run: RunFolder, config: Config, attempt: int) -> list[str]:
    """Return the words that this attempt adds to the command."""
    if config.restart.args and run.is_resumed_by(attempt):
        return [run.filled(word) for word in config.restart.args]
    return []


def _from_snapshot(words: list[str], cwd: Path, project: Path, snapshot: Path) -> list[str]:
    """Point a command that runs one of the project's scripts at the snapshot's copy.

    A script that is given to `python` is left alone: `startup/sitecustomize.py` redirects it.
    """

    def copy_of(word: str) -> Path | None:
        with suppress(ValueError, OSError):
            copy = snapshot / Path(os.path.normpath(cwd / word)).relative_to(project)
            return copy if copy.is_file() and copy.resolve() == copy else None
        return None

    shell_words = 1 if Path(words[0]).name in SHELLS else 0  # how many words name the shell
    if "/" in words[0] and (copy := copy_of(words[0])):
        shebang = copy.read_text(errors="replace").partition("\n")[0].removeprefix("#!").split()
        if not any(Path(word).name in SHELLS for word in shebang[:2]):
            return [str(copy), *words[1:]]
        words, shell_words = [*shebang, *words], len(shebang)
    if not shell_words:
        return words
    for index in range(shell_words, len(words)):
        if re.fullmatch(r"-[a-z]*c[a-z]*", words[index]):  # the script is on the command line
            break
        if copy := copy_of(words[index]):
            # Sourced, so that `cd "$(dirname "$0")"` still leads to the user's own folder.
            return [*words[:index], "-c", f". {shlex.quote(str(copy))}", *words[index:]]
    return words


def folder(run: RunFolder, config: Config) -> str:
    """Return the rank's working folder."""
    # The built-in trainer keeps away from the user's modules, which could shadow Python's own.
    return run.identity.cwd if run.identity.command or config.has_own_model else str(run.dir)


def for_rank(
    placement: Placement, config: Config, start: Start, own_address: str
) -> dict[str, str]:
    """Return the rank's environment. `own_address` is where its peers reach this node."""
    run, cluster = placement.run, config.cluster
    users = dict(os.environ) | network.interface_variables(cluster, placement.nodes)
    users |= slurm_variables.without_spares(start)
    users |= {name: run.filled(str(value)) for name, value in cluster.env.items()}
    users |= tracker_environment.for_rank(run, config, start.attempt, placement.rank, users)
    nccl_dumps = dump_prefix(run, start.attempt, "nccl")
    unless_set = {
        **network.default_variables(placement.nodes, own_address),
        "OMP_NUM_THREADS": placement.cpus,
        "PYTHONUNBUFFERED": 1,
        "PY_IGNORE_IMPORTMISMATCH": 1,  # or pytest refuses a test module from the snapshot
        **nccl.defaults(config.checkpoint.deadline_s, nccl_dumps, users),
    }
    always = {
        "RANK": placement.rank,
        "LOCAL_RANK": placement.local_rank,
        "WORLD_SIZE": placement.world_size,
        "LOCAL_WORLD_SIZE": placement.world_size // placement.nodes,
        "GROUP_RANK": placement.node,
        "GROUP_WORLD_SIZE": placement.nodes,
        "ROLE_NAME": "default",
        "ROLE_RANK": placement.rank,
        "ROLE_WORLD_SIZE": placement.world_size,
        "MASTER_ADDR": start.master_address,
        "MASTER_PORT": start.master_port,
        "TORCHELASTIC_RUN_ID": run.id,
        "TORCHELASTIC_RESTART_COUNT": start.attempt - 1,
        "TORCHELASTIC_MAX_RESTARTS": start.attempt - 1 + config.restart.max_without_progress,
        # Rank 0 opens a new store, where no dead rank's address lingers.
        "TORCHELASTIC_USE_AGENT_STORE": False,
        "TORCHELASTIC_ERROR_FILE": run.error_file(start.attempt, placement.rank),
        "TORCHELASTIC_SIGNALS_TO_HANDLE": "SIGTERM,SIGINT,SIGHUP,SIGQUIT",
        "PYTHONFAULTHANDLER": 1,
        "PYTHONPATH": os.pathsep.join(filter(None, (_STARTUP_DIR, users.get("PYTHONPATH")))),
        variables.RUN_DIR: run.dir,
        variables.ATTEMPT: start.attempt,
        variables.CONFIG: run.config_file,
        variables.GPUS: placement.gpus,
        variables.STARTUP_DIR: _STARTUP_DIR,
        variables.CODE: json.dumps(_project_and_snapshot(run), default=str),
        "PWD": folder(run, config),
    }
    if run.debug_rank not in (None, placement.rank):  # this rank has no input, so pdb would quit
        always["PYTHONBREAKPOINT"] = 0
    merged = unless_set | users | always
    return device_masks.reconciled({name: str(value) for name, value in merged.items()})


@cache
def _project_and_snapshot(run: RunFolder) -> tuple[Path, Path] | None:
    """Return the project's folder and its snapshot, or None if the run uses live code."""
    submission = run.submission()
    if not (submission and submission.code):
        return None
    snapshot = Root.holding(run).snapshot_dir(submission.code.snapshot)
    files.refresh(snapshot)
    # A missing snapshot must fail the rank, which would otherwise run the live code.
    return Path(submission.code.project), snapshot.resolve(strict=True)

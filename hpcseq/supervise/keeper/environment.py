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
from hpcseq.config.schema import Config
from hpcseq.ipc import variables
from hpcseq.ipc.flight_recorder import dump_prefix
from hpcseq.ipc.messages import Start
from hpcseq.runs import files
from hpcseq.runs.folder import RunFolder
from hpcseq.runs.root import Root
from hpcseq.supervise import network
from hpcseq.supervise.keeper import nccl
from hpcseq.supervise.placement import Placement

_STARTUP_DIR = str(Path(__file__).parents[1] / "startup")
_SHELLS = ("sh", "bash", "dash", "zsh")


def command(run: RunFolder, config: Config) -> list[str]:
    """Python finds the snapshot by itself. Any other script is named there."""
    words = list(run.identity.command) or [sys.executable, "-m", "hpcseq.seq"]
    if code := _code(run):
        words = _from_snapshot(words, Path(run.identity.cwd), *code)
    return [*config.cluster.prefix, *words]


def _from_snapshot(words: list[str], cwd: Path, project: Path, snapshot: Path) -> list[str]:
    def copy_of(word: str) -> Path | None:
        with suppress(ValueError, OSError):
            copy = snapshot / Path(os.path.normpath(cwd / word)).relative_to(project)
            return copy if copy.is_file() and copy.resolve() == copy else None
        return None

    shell_words = 1 if Path(words[0]).name in _SHELLS else 0
    if "/" in words[0] and (copy := copy_of(words[0])):
        shebang = copy.read_text(errors="replace").partition("\n")[0].removeprefix("#!").split()
        if not any(Path(word).name in _SHELLS for word in shebang[:2]):
            return [str(copy), *words[1:]]
        words, shell_words = [*shebang, *words], len(shebang)
    for index in range(shell_words, len(words)) if shell_words else ():
        if re.fullmatch(r"-[a-z]*c[a-z]*", words[index]):
            break
        if copy := copy_of(words[index]):
            # Sourced, so that `cd "$(dirname "$0")"` still leads to the user's own folder.
            return [*words[:index], "-c", f". {shlex.quote(str(copy))}", *words[index:]]
    return words


def folder(run: RunFolder, config: Config) -> str:
    # The built-in trainer keeps away from the user's modules, which could shadow Python's own.
    return run.identity.cwd if run.identity.command or config.has_own_model else str(run.dir)


def for_rank(
    placement: Placement, config: Config, start: Start, own_address: str
) -> dict[str, str]:
    run, cluster = placement.run, config.cluster
    own = dict(os.environ) | network.chosen_variables(cluster, placement.nodes) | cluster.env
    unless_set = {
        **network.found_variables(placement.nodes, own_address),
        "OMP_NUM_THREADS": placement.cpus,
        "PYTHONUNBUFFERED": 1,
        "PY_IGNORE_IMPORTMISMATCH": 1,  # or pytest refuses a test module from the snapshot
        **nccl.defaults(config.checkpoint.deadline_s, dump_prefix(run, start.attempt, "nccl"), own),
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
        "PYTHONPATH": os.pathsep.join(filter(None, (_STARTUP_DIR, own.get("PYTHONPATH")))),
        variables.RUN_DIR: run.dir,
        variables.ATTEMPT: start.attempt,
        variables.CONFIG: run.config_file,
        variables.GPUS: placement.gpus,
        variables.STARTUP_DIR: _STARTUP_DIR,
        variables.CODE: json.dumps(_code(run), default=str),
        "PWD": folder(run, config),
    }
    merged = unless_set | own | always
    return device_masks.reconciled({name: str(value) for name, value in merged.items()})


@cache
def _code(run: RunFolder) -> tuple[Path, Path] | None:
    """The project's folder, and its snapshot."""
    submission = run.submission()
    if not (submission and submission.code):
        return None
    snapshot = Root.holding(run).snapshot_dir(submission.code.snapshot)
    files.refresh(snapshot)
    return Path(submission.code.project), snapshot.resolve(strict=True)  # rather fail than go on

"""Runs a training script on two ranks under each launcher, and reads the trace that it leaves."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
from lifetime import detach

PROGRAMS = Path(__file__).with_name("programs")
ELASTIC = ["--nproc-per-node=2", "--max-restarts=1000", "--monitor-interval=0.01"]
ELASTIC += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
RANKS = "resources.procs_per_node=2"
HPCSEQ = [sys.executable, "-m", "hpcseq", "run", RANKS, "--", sys.executable]
COMMANDS = {
    "hpcseq": [*HPCSEQ, "with_hpcseq.py"],
    "torchrun": [sys.executable, "-m", "torch.distributed.run", *ELASTIC, "plain.py"],
    "ft_launcher": ["ft_launcher", *ELASTIC, "--ft-log-level=WARNING", "plain.py"],
}
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
LAUNCHERS = [name for name, words in COMMANDS.items() if shutil.which(words[0], path=PATH)]
POLL_S, PATIENCE_S, STOP_S = 0.03, 300, 60


class Workload(NamedTuple):
    size_mb: int = 0  # of weights and moments; 0 is the small model
    parallel: str = "ddp"
    load: str = "idle"
    device: str = "cpu"


class Mark(NamedTuple):
    """A line of the trace."""

    rank: int
    pid: int
    event: str  # started, imported, joined or built; or a step began or ended
    step: int
    time: float


class Job:
    """A launcher at work, in `folder`, with its checkpoints on `storage`.

    `every` is the plain script's interval between saves, in steps. hpcseq keeps its default.
    """

    def __init__(self, launcher, workload, folder, storage, every=0):
        self.launcher, self.storage, self._folder = launcher, storage, folder
        self.marks, self._half_line = [], ""
        self._ranks = {}  # the latest process of each
        self.saved_at = {}  # when each step's checkpoint was first seen on the storage
        shutil.copytree(PROGRAMS, folder, dirs_exist_ok=True)
        self._trace, self._log = (folder / "trace").open("w+"), folder / "log"
        variables = {f"BENCH_{key.upper()}": str(v) for key, v in workload._asdict().items()}
        variables |= {"PATH": PATH, "OMP_NUM_THREADS": "1"}
        if launcher == "hpcseq":
            variables["HPCSEQ_ROOT"] = str(storage.dir)
        else:
            checkpoints = storage.dir / "run/checkpoints"
            checkpoints.mkdir(parents=True)
            variables |= {"BENCH_CHECKPOINTS": str(checkpoints), "BENCH_EVERY": str(every)}
            variables["BENCH_STORAGE"] = "slow" if storage.server else "local"
        environment = os.environ | variables
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # it would slow every cold start
        self.launched = time.time()
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                COMMANDS[launcher],
                cwd=folder,
                env=environment,
                stdout=log,
                stderr=log,
                preexec_fn=lambda: detach(signal.SIGINT),
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        """End the job with no last save: the ranks are killed, and their successors exit."""
        (self._folder / "stop").touch()
        deadline = time.time() + STOP_S
        while self._process.poll() is None and time.time() < deadline:
            self._read()
            for process in self._ranks.values():
                with suppress(psutil.Error):
                    process.kill()
            time.sleep(POLL_S)
        self._process.send_signal(signal.SIGINT)
        self._process.wait()
        self._trace.close()

    def last(self, event, rank=0):
        """Return the rank's latest mark of this kind, or None."""
        return next((m for m in reversed(self.marks) if (m.event, m.rank) == (event, rank)), None)

    def ranks(self):
        return [self._ranks[rank] for rank in (0, 1)]

    def fork_servers(self):
        children = (child for rank in self.ranks() for child in rank.parent().children())
        return [child for child in children if child.name() == "hpcseq-forksrv"]

    def kill(self, rank):
        """Kill a rank, and return the time."""
        moment = time.time()
        self._ranks[rank].kill()
        return moment

    def order_save(self, step):
        (self._folder / f"save-{step}").touch()

    def saving_ended(self, kill):
        """Return when hpcseq began to kill the survivors of that kill, having let them save."""
        files = self.storage.server_dir.glob("*/attempts/*/events.jsonl")
        events = (json.loads(line) for file in files for line in file.read_text().splitlines())
        times = (each["time"] for each in events if each.get("stage", "").lower() == "killing")
        return min((moment for moment in times if moment > kill), default=kill)

    def await_steps(self, count, since=0):
        """Wait until ranks that started after `since` have both finished so many steps."""

        def have_finished():
            pids = {m.pid for m in self.marks if m.event == "started" and m.time > since}
            began = [m.rank for m in self.marks if m.event == "began" and m.pid in pids]
            return min(began.count(0), began.count(1)) > count

        self.wait_until(have_finished)

    def await_next_step(self):
        """Wait until rank 0 begins another step, and return that mark."""
        self._read()
        before = self.last("began")
        self.wait_until(lambda: self.last("began") != before)
        return self.last("began")

    def await_checkpoint(self, step):
        """Wait until this step or a later one is on the storage, and return since when it is."""
        self.wait_until(lambda: max(self.saved_at, default=0) >= step)
        return min(moment for saved, moment in self.saved_at.items() if saved >= step)

    def wait_until(self, condition):
        deadline = time.time() + PATIENCE_S
        self._read()
        while not condition():
            if self._process.poll() is not None or time.time() > deadline:
                sys.exit(f"{self.launcher} has ended or is stuck:\n{self._log.read_text()}")
            time.sleep(POLL_S)
            self._read()

    def _read(self):
        *lines, self._half_line = (self._half_line + self._trace.read()).split("\n")
        for line in lines:
            rank, pid, event, step, moment = line.split()
            self.marks.append(Mark(int(rank), int(pid), event, int(step), float(moment)))
            if event == "started":
                with suppress(psutil.NoSuchProcess):
                    self._ranks[int(rank)] = psutil.Process(int(pid))
        # Both scripts sync a checkpoint before they give it this name.
        for path in self.storage.server_dir.glob("*/checkpoints/" + "[0-9]" * 8):
            self.saved_at.setdefault(int(path.name), time.time())
